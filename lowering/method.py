"""One method on its way: repair, quantize, lower, execute and compare, recovering at each step."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxmend.diagnostics import Finding, Report, Target
from fxmend.diagnostics.report import OutputError
from fxmend.lowering.failure import Failure
from fxmend.lowering.losses import Run
from fxmend.lowering.recovery import findings
from fxmend.lowering.recovery.search import Clock, GaveUp, Search
from fxmend.lowering.trial import Calls, Lowering, Trial
from fxmend.lowering.unfit import explained
from fxmend.lowering.verify import FLOAT16_DB, QUANTIZED_DB, trial_calls
from fxmend.passes.base import Pass, repair_draft
from fxmend.passes.capture import capture
from fxmend.passes.draft import Draft
from fxmend.passes.engine import Engine
from fxmend.passes.evaluate import is_random
from fxmend.passes.fold_qdq import float_regions
from fxmend.passes.functional import open_draft
from fxmend.passes.marks import Mark
from fxmend.passes.ops import aten
from fxmend.passes.qdq import is_quantized
from fxmend.passes.rule import Rule
from fxmend.passes.tensors import is_channels_last, is_float_tensor, tensors_of
from fxmend.runtime.compare import ratios


@dataclass
class Method:
    """After `lower`, `result` is None where the method could not be saved."""

    draft: Draft
    trial: Trial
    rules: Sequence[Rule]
    passes: Sequence[Pass]
    clock: Clock
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    result: Lowering | None = None
    calls: Calls = ()
    not_executed: str | None = None
    """Why the program was not compared with the model."""
    node_db: dict[str, float] = field(default_factory=dict)
    """The q/dq graph against the float model, at each of the model's nodes."""

    @property
    def target(self) -> Target:
        return self.trial.target

    def lower(self, verify: bool, min_partition_operators: int) -> Report:
        """Do the work, and return the report of the repair that it began with."""
        self.not_executed = self._why_not_execute(verify)
        model = None if self.not_executed else Run.of(self.draft, self.draft.subject.inputs or ())
        self.clock.say("repairing")
        _copy_channels_last_inputs(self.draft, self.target)
        report = repair_draft(self.draft, self.target, self.rules, self.passes)
        self.findings += report.findings
        fatal = {rule.code for rule in self.rules if rule.stops_lowering}
        if any(finding.stands and finding.code in fatal for finding in self.findings):
            return report
        quantizes = self.target.quantized and not self.draft.analysis(is_quantized)
        if quantizes and not self._quantize():
            return report
        if self.draft.analysis(is_quantized) and self.target.backend == "qnn":
            for node in self.draft.analysis(float_regions):
                Mark.FLOAT.set(node, Mark.FLOAT.of(node) or "it was not quantized")
        self.calls = () if self.not_executed else trial_calls(self.draft)
        self.clock.say("lowering and executing" if self.calls else "lowering")
        self._compile(min_partition_operators)
        if self.result and model is not None:
            self._compare_graph_with(model, self.result, quantizes)
        return report

    def _why_not_execute(self, verify: bool) -> str | None:
        if not verify:
            return "verification was switched off"
        if self.target.backend == "vulkan":
            return "ExecuTorch's wheel has no Vulkan runtime"
        if self.draft.subject.inputs is None:
            return "there are no example inputs"
        if any(map(is_random, self.draft.calls)):
            return "the model draws random numbers, so its results cannot be compared"
        return None

    def _quantize(self) -> bool:
        self.clock.say("quantizing")
        if not self.draft.subject.calibration:
            self.notes.append("Calibrated on the example inputs alone. Give calibration data.")
        calls = self.draft.subject.samples[:1]
        search = Search(
            self.draft, calls, self.trial.quantize_faithfully, lambda _: 0, Mark.FLOAT,
            self.target, self.rules, self.clock,
        )  # fmt: skip
        try:
            _, self.draft = search.run(self._check_toolchain)
        except GaveUp as ending:
            self._give_up(search, ending)
            if ending.failure.kind != "precision":
                return False
            self.draft = self.trial.quantize(search.whole())
        else:
            self.findings += findings.cured(search.faults)
        # Some rules can tell only on the q/dq graph.
        known = {(f.code, node) for f in self.findings for node in f.nodes}
        later = Engine(self.rules, self.target).repair(self.draft)
        self.findings += [f for f in later if (f.code, f.nodes[0]) not in known]
        return True

    def _compile(self, min_partition_operators: int) -> None:
        search = Search(
            self.draft, self.calls, self.trial.lower, self._left, Mark.CPU,
            self.target, self.rules, self.clock,
        )  # fmt: skip
        try:
            draft, result = search.run(self._check_toolchain)
        except GaveUp as ending:
            self._give_up(search, ending)
            if ending.failure.kind == "precision" and self.trial.tolerance is None:
                # Rounding explains the loss, so the program is handed out with the finding.
                self.trial = dataclasses.replace(self.trial, tolerance=-99.0)
                self.draft = search.whole()
                self.result = self.trial.lower(self.draft, self.calls)
            return
        pinned = {node.name for node in self.draft.calls if Mark.CPU.of(node)}
        refused = {
            op.node: op.reason for op in result.survey.cpu_operators if op.node not in pinned
        }
        if refused and self.target.backend == "qnn":
            draft, result = search.win_back(draft, result, refused)
        self.findings += findings.cured(search.faults)
        self.draft, self.result = draft, result
        self._give_back(result, min_partition_operators)

    def _left(self, result: Lowering) -> int:
        return len(result.survey.cpu_operators) if self.target.backend != "portable" else 0

    def _give_back(self, result: Lowering, least: int) -> None:
        """Move partitions that are too small to pay for their boundaries to the CPU."""
        small = {i for i, part in enumerate(result.survey.partitions) if part.operators < least}
        if not small:
            return
        draft = self.draft.fork()
        for node in draft.calls:
            if result.survey.partition_of.get(Mark.NODE.of(node)) in small:
                Mark.CPU.set(node, f"its partition had fewer than {least} operators")
        try:
            self.draft, self.result = draft, self.trial.lower(draft, self.calls)
        except Failure as failure:
            self.notes.append(f"Small partitions stay delegated, since the CPU fails: {failure}")

    def _give_up(self, search: Search[Any], ending: GaveUp) -> None:
        suspects = [unit for unit in search.units if unit.name in ending.failure.suspects]
        self.findings += [*findings.cured(search.faults), findings.uncured(ending, suspects)]

    def _compare_graph_with(self, model: Run, result: Lowering, quantized_here: bool) -> None:
        """The program was held against the mended graph. This is that graph against the model."""
        mended = Run.of(self.draft, self.calls[0])
        losses = ratios(model.outputs, mended.outputs)
        self.node_db = mended.ratios_to(model) if quantized_here else {}
        quantized = self.draft.analysis(is_quantized)
        outputs: list[OutputError] = []
        for output, db in zip(result.outputs, losses, strict=True):
            update = {"quantization_db": db} if quantized else {"db": min(db, output.db)}
            outputs.append(output.model_copy(update={**update, "method": self.trial.method}))
        self.result = dataclasses.replace(result, outputs=outputs)
        worst = min((output.db for output in outputs), default=FLOAT16_DB[1])
        if not quantized and self.trial.tolerance is None and worst < FLOAT16_DB[1]:
            self.notes.append(f"Rounding alone leaves {worst:g} dB. Check that this is enough.")
        floats = [db for db, v in zip(losses, model.outputs, strict=True) if is_float_tensor(v)]
        least = (QUANTIZED_DB if quantized else FLOAT16_DB)[1]
        reported = any(finding.stands and finding.code == "RUN005" for finding in self.findings)
        if min(floats, default=least) < least and not reported:
            message = f"the mended graph is at {min(floats):.1f} dB against the model"
            ending = GaveUp(
                "no single operator is at fault", Failure("lower", "precision", message)
            )
            self.findings.append(findings.uncured(ending, []))

    def _check_toolchain(self, failure: Failure) -> None:
        """Where even one addition fails, no node of the model is to blame."""
        if failure.is_wrong_result:
            return
        inputs = (torch.linspace(-1, 1, 8),)
        trial = dataclasses.replace(self.trial, tolerance=None, timeout=None)
        try:
            trial.lower(open_draft(capture(_Addition(), inputs)), [inputs] if self.calls else [])
        except Failure as problem:
            what = f"Even one addition fails for {self.target.name}: {problem}"
            raise explained(what, problem.log) from None


def _copy_channels_last_inputs(draft: Draft, target: Target) -> None:
    """A delegate takes its inputs' memory for contiguous, so the CPU makes it so."""
    for node in draft.inputs if target.backend in ("qnn", "xnnpack") else ():
        if (readers := list(node.users)) and any(map(is_channels_last, tensors_of(node))):
            with draft.graph.inserting_before(min(readers)):
                copy = draft.add(
                    min(readers), aten.clone.default, node, memory_format=torch.contiguous_format
                )
            Mark.CPU.set(copy, "the input is in channels-last memory format")
            for reader in readers:
                if reader.target is not aten.copy_.default:
                    reader.replace_input_with(node, copy)
            draft.changed = True


class _Addition(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + x
