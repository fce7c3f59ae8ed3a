"""From a repaired or quantized draft to a program, recovering from what the backend does."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fxmend.diagnostics import Finding
from fxmend.diagnostics.recipe import Cure
from fxmend.lowering.attempt import Attempt, Result
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.failure import Failure
from fxmend.lowering.recovery import findings
from fxmend.lowering.recovery.clock import Clock, GaveUp
from fxmend.lowering.recovery.search import Search
from fxmend.lowering.toolchain.unfit import explained
from fxmend.lowering.verification.samples import Sample, Samples
from fxmend.passes.checking.rule import Rule
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.marks import Mark, origin_of


@dataclass
class Build:
    """`result` is None where no program could be made."""

    draft: Draft
    samples: Samples = ()
    """Those that were executed."""
    result: Result | None = None
    met: list[Finding] = field(default_factory=list)
    """The findings that no rule foresaw."""
    loss: Finding | None = None
    """Where rounding loses too much of the draft. It stands only if the model's check fails."""
    notes: list[str] = field(default_factory=list)
    cures: list[Cure] = field(default_factory=list)

    @property
    def left(self) -> set[str]:
        """The model's nodes that run on the CPU."""
        nodes = {op.node for op in self.result.survey.cpu_operators} if self.result else ()
        return {origin_of(node) for node in self.draft.operations if Mark.NODE.of(node) in nodes}

    @property
    def on_cpu(self) -> int:
        return len(self.result.survey.cpu_operators) if self.result else 0


@dataclass(frozen=True)
class Builder:
    attempt: Attempt
    rules: Sequence[Rule]
    clock: Clock
    least_operators: int
    """Of a partition."""
    cures: Sequence[Cure] = ()
    """Those that a recipe names."""

    def build(self, draft: Draft, samples: Samples, takes_loss: bool = False) -> Build:
        """With `takes_loss`, only a miscompile is searched for."""
        target, lower = self.attempt.target, self.attempt.lower
        attempt = functools.partial(lower, takes_loss=takes_loss)
        search = Search(
            draft, samples, attempt, self._left, Mark.CPU, target, self.rules, self.clock
        )
        search.adopt(self.cures)
        if (
            self.attempt.is_alone
            and samples
            and (inside := self._with_state_inside(search, takes_loss))
        ):
            return inside
        try:
            draft, result = search.run(functools.partial(self.check_toolchain, bool(samples)))
        except GaveUp as ending:
            made = Build(draft, samples, met=findings.fixed(search.recoveries), cures=search.cures)
            finding = findings.unfixed(ending, search.units)
            if ending.failure.kind == "precision":
                with contextlib.suppress(Failure):
                    made.result = lower(whole := search.whole(), samples, takes_loss=True)
                    made.draft, made.loss = whole, finding
            made.met += [] if made.result else [finding]
            return made
        draft, result = search.widen(draft, result, lambda made: made.verdict.margin)
        pinned = {node.name for node in search.draft.operations if Mark.CPU.of(node)}
        left = result.survey.cpu_operators
        refused = {op.node: op.reason for op in left if op.node not in pinned}
        if refused and target.capabilities.explains_refusals:
            draft, result = search.win_back(draft, result, refused)
        made = Build(draft, samples, result, findings.fixed(search.recoveries), cures=search.cures)
        self._pin_small_partitions(made, result)
        return made

    def _with_state_inside(self, search: Search[Result], takes_loss: bool) -> Build | None:
        """One attempt. Whatever fails in it is searched for with the state on the CPU."""
        draft, names = backend_of(self.attempt.target).with_state_inside(search.whole())
        options = dataclasses.replace(self.attempt.options, state_inside=names)
        with contextlib.suppress(Failure):
            if names:
                attempt = dataclasses.replace(self.attempt, options=options)
                result = attempt.lower(draft, search.samples, takes_loss)
                if result.survey.crossing.keys().isdisjoint(names):
                    met = findings.fixed(search.recoveries)
                    return Build(draft, search.samples, result, met, cures=search.cures)
        return None

    def check_toolchain(self, executes: bool, failure: Failure) -> None:
        """Where even one addition fails, no node of the model is to blame."""
        if failure.is_wrong_result:
            return
        inputs = (torch.linspace(-1, 1, 8),)
        attempt = dataclasses.replace(self.attempt, tolerance=None, timeout=None)
        try:
            attempt.lower(open_draft(capture(_Addition(), inputs)), [Sample(inputs)] * executes)
        except Failure as problem:
            what = f"Even one addition fails for {attempt.target.name}: {problem}"
            raise explained(what, problem.log) from None

    def _left(self, result: Result) -> int:
        return len(result.survey.cpu_operators) if self.attempt.target.capabilities.delegates else 0

    def _pin_small_partitions(self, made: Build, result: Result) -> None:
        """They do not pay for their boundaries."""
        least = self.least_operators
        small = {i for i, part in enumerate(result.survey.partitions) if part.operators < least}
        if not small:
            return
        draft = made.draft.fork()
        for node in draft.operations:
            if result.survey.partition_of.get(Mark.NODE.of(node)) in small:
                Mark.CPU.set(node, f"its partition had fewer than {least} operators")
        try:
            made.draft, made.result = draft, self.attempt.lower(draft, made.samples)
        except Failure as failure:
            made.notes.append(f"Small partitions stay delegated, since the CPU fails: {failure}")


class _Addition(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + x
