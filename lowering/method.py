"""One method on its way: repair, quantize, lower, execute and compare, recovering at each step."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from fxmend.diagnostics import Finding
from fxmend.diagnostics.report import OutputError
from fxmend.lowering.attempt import Attempt, Result
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.failure import Failure
from fxmend.lowering.quantization.losses import ratios_along
from fxmend.lowering.recovery import findings
from fxmend.lowering.recovery.clock import Clock, GaveUp
from fxmend.lowering.recovery.search import Search
from fxmend.lowering.settings import Settings
from fxmend.lowering.toolchain.unfit import explained
from fxmend.lowering.verification.comparison import Comparison, Limits
from fxmend.lowering.verification.made_up import made_up_samples
from fxmend.lowering.verification.samples import GraphSession, Sample, Samples, answers
from fxmend.passes.checking.engine import Engine
from fxmend.passes.checking.pipeline import Context
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import is_random
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten
from fxmend.passes.graph.qdq import is_quantized
from fxmend.passes.graph.tensors import is_channels_last, tensors_of


class MethodLowering:
    """After `run`, `result` is None where the method could not be saved."""

    def __init__(self, draft: Draft, attempt: Attempt, settings: Settings, clock: Clock) -> None:
        self.draft, self.attempt, self.settings, self.clock = draft, attempt, settings, clock
        self.target, self.backend = settings.target, backend_of(settings.target)
        self.original = open_draft(draft.model)
        self.original.drop_string_inputs()
        self.quantizes = self.target.quantized and not draft.analysis(is_quantized)
        self.not_executed = self._why_not_execute()
        self.context = Context(Engine(settings.pipeline.rules, self.target))
        self.met: list[Finding] = []
        """The findings that no rule foresaw."""
        self.notes: list[str] = []
        self.samples: Samples = ()
        self.result: Result | None = None
        self.outputs: list[OutputError] = []
        self.node_db: dict[str, float] = {}
        """The q/dq graph against the float model, at each of the model's nodes."""

    def run(self) -> None:
        pipeline = self.settings.pipeline
        self.clock.say("repairing")
        if not self.target.capabilities.takes_channels_last:
            _copy_channels_last_inputs(self.draft)
        self.report = pipeline.run(self.draft, self.context)
        fatal = {rule.code for rule in pipeline.rules if rule.stops_lowering}
        if any(finding.stands and finding.code in fatal for finding in self.report.findings):
            return
        if self.quantizes:
            if not self._quantize():
                return
            self.report = pipeline.run_again(self.draft, self.context, self.report)
        self.backend.prepare(self.draft)
        if not self.not_executed:
            made_up, notes = made_up_samples(self.original, self.draft.analysis(is_quantized))
            self.samples = [Sample(self.draft.model.inputs or ()), *made_up]
            self.notes += notes
        self.clock.say("lowering and executing" if self.samples else "lowering")
        self._compile()
        if self.result and self.samples:
            self.judge(self.result.answers)

    def judge(self, given: Any) -> None:
        """Hold the program's answers against the model's."""
        assert self.result
        limits = Limits.of(self.draft, self.target, self.settings.tolerance)
        comparison = Comparison(self.original, self.samples, limits)
        verdict = comparison.judge(given)
        self.outputs = verdict.outputs
        if self.quantizes:
            simulated = comparison.judge(answers(GraphSession(self.draft), self.samples))
            self.outputs = [
                output.model_copy(update={"quantization_db": alone.db})
                for output, alone in zip(self.outputs, simulated.outputs, strict=False)
            ]
            self.node_db = ratios_along(self.original, self.draft, self.samples[0].inputs)
        if verdict.failure and not any(finding.stands for finding in self.met):
            ending = GaveUp("no single operator is at fault", verdict.failure)
            self.met.append(findings.unfixed(ending, []))

    def _why_not_execute(self) -> str | None:
        if not self.settings.verify:
            return "verification was switched off"
        if self.draft.model.inputs is None:
            return "there are no example inputs"
        if any(map(is_random, self.draft.operations)):
            return "the model draws random numbers, so its results cannot be compared"
        return self.backend.executor.why_not

    def _search(
        self, samples: Samples, attempt: Callable[..., Any], left: Callable[[Any], int], mark: Mark
    ) -> Search[Any]:
        rules = self.settings.pipeline.rules
        return Search(self.draft, samples, attempt, left, mark, self.target, rules, self.clock)

    def _quantize(self) -> bool:
        self.clock.say("quantizing")
        if not self.draft.model.calibration:
            self.notes.append("Calibrated on the example inputs alone. Give calibration data.")
        samples = [Sample(self.draft.model.samples[0])]
        search = self._search(samples, self.attempt.quantize_faithfully, lambda _: 0, Mark.FLOAT)
        try:
            _, self.draft = search.run(self._check_toolchain)
        except GaveUp as ending:
            self._give_up(search, ending)
            if ending.failure.kind != "precision":
                return False
            self.draft = self.attempt.quantize(search.whole())
        else:
            self.met += findings.fixed(search.recoveries)
        return True

    def _compile(self) -> None:
        search = self._search(self.samples, self.attempt.lower, self._left, Mark.CPU)
        try:
            draft, result = search.run(self._check_toolchain)
        except GaveUp as ending:
            self._give_up(search, ending)
            if ending.failure.kind == "precision" and self.settings.tolerance is None:
                # Rounding explains the loss, so the program is handed out with the finding.
                self.draft = search.whole()
                with contextlib.suppress(Failure):
                    self.result = self.attempt.lower(self.draft, self.samples, takes_loss=True)
            return
        pinned = {node.name for node in self.draft.operations if Mark.CPU.of(node)}
        refused = {
            op.node: op.reason for op in result.survey.cpu_operators if op.node not in pinned
        }
        if refused and self.target.capabilities.explains_refusals:
            draft, result = search.win_back(draft, result, refused)
        self.met += findings.fixed(search.recoveries)
        self.draft, self.result = draft, result
        self._pin_small_partitions(result, self.settings.min_partition_operators)

    def _left(self, result: Result) -> int:
        return len(result.survey.cpu_operators) if self.target.capabilities.delegates else 0

    def _pin_small_partitions(self, result: Result, least: int) -> None:
        """They do not pay for their boundaries."""
        small = {i for i, part in enumerate(result.survey.partitions) if part.operators < least}
        if not small:
            return
        draft = self.draft.fork()
        for node in draft.operations:
            if result.survey.partition_of.get(Mark.NODE.of(node)) in small:
                Mark.CPU.set(node, f"its partition had fewer than {least} operators")
        try:
            self.draft, self.result = draft, self.attempt.lower(draft, self.samples)
        except Failure as failure:
            self.notes.append(f"Small partitions stay delegated, since the CPU fails: {failure}")

    def _give_up(self, search: Search[Any], ending: GaveUp) -> None:
        suspects = [unit for unit in search.units if unit.name in ending.failure.suspects]
        self.met += [*findings.fixed(search.recoveries), findings.unfixed(ending, suspects)]

    def _check_toolchain(self, failure: Failure) -> None:
        """Where even one addition fails, no node of the model is to blame."""
        if failure.is_wrong_result:
            return
        inputs = (torch.linspace(-1, 1, 8),)
        attempt = dataclasses.replace(self.attempt, tolerance=None, timeout=None)
        samples = [Sample(inputs)] if self.samples else []
        try:
            attempt.lower(open_draft(capture(_Addition(), inputs)), samples)
        except Failure as problem:
            what = f"Even one addition fails for {self.target.name}: {problem}"
            raise explained(what, problem.log) from None


def _copy_channels_last_inputs(draft: Draft) -> None:
    """A delegate takes its inputs' memory for contiguous, so the CPU makes it so."""
    for node in draft.inputs:
        if (readers := list(node.users)) and any(map(is_channels_last, tensors_of(node))):
            with draft.graph.inserting_before(min(readers)):
                copy = draft.add(
                    min(readers), aten.clone.default, node, memory_format=torch.contiguous_format
                )
            Mark.CPU.set(copy, "the input is in channels-last memory format")
            for reader in readers:
                if reader.target is not aten.copy_.default:
                    reader.replace_input_with(node, copy)
            draft.edits += 1


class _Addition(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + x
