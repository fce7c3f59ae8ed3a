"""Compare each graph and program of a method with the user's model, over the declared domain."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from fxmend.diagnostics import InputError
from fxmend.diagnostics.errors import summarize
from fxmend.lowering.scenarios.declared import Scenarios
from fxmend.lowering.scenarios.eager import ModelSession
from fxmend.lowering.scenarios.given import extremes
from fxmend.lowering.scenarios.samples import (
    Answers,
    GraphSession,
    Origin,
    Sample,
    Samples,
    has_state,
    scenarios,
    simulated,
    work_of,
)
from fxmend.lowering.verification.comparison import Comparison
from fxmend.lowering.verification.noise import rounding_to_fp16
from fxmend.lowering.verification.policy import Limits
from fxmend.lowering.verification.verdict import Readings, Verdict, verdict_of
from fxmend.lowering.worker.failure import Failure, Stage
from fxmend.passes.graph.draft import Draft

# An emulator does about so much work in a minute. Between the two counts, that sets the number.
_WORK = 1e9
_EXECUTED, _EXECUTED_IN_ORDER = (4, 16), (16, 256)


class Verifier:
    """Chooses the samples to check on, and judges answers to them by those of the eager `model`.

    `original` is the model's draft before any fix.
    """

    def __init__(
        self, original: Draft, model: ModelSession, declared: Scenarios, limits: Limits
    ) -> None:
        self.original, self.model, self.declared, self.limits = original, model, declared, limits
        self.with_state = has_state(original)
        self.notes = [*declared.coverage.notes, *filter(None, [model.note])]
        self.samples, self.long_runs = declared.samples, list(declared.coverage.long_runs)
        self.comparison = self._comparison()
        if (answered := self._answered(self.samples)) != self.samples:
            self.samples = answered
            self.comparison = self._comparison()

    def simulate(self, draft: Draft, session: GraphSession | None = None) -> Readings:
        """Run the draft in PyTorch on all samples, and compare its outputs with the model's."""
        given = simulated(session or GraphSession(draft), self.samples)
        return self.comparison.read(self.samples, given)

    def read(self, samples: Samples, given: Iterable[list[Any]]) -> Readings:
        """Compare outputs with the model's, except on made-up inputs, which no app may give."""
        known = {*self.samples, *self.long_runs}
        return {
            sample: self.comparison.read([sample], [got])[sample]
            for sample, got in zip(samples, given, strict=False)
            if sample in known
        }

    def verdict(self, readings: Readings, stage: Stage = "execute") -> Verdict:
        return verdict_of(readings, self.limits, stage)

    def failed_probes(self, execute: Callable[[Samples], Answers]) -> Iterator[Sample]:
        """Call each probe alone, and yield those that fail, one of a kind for each input."""
        limits = replace(self.limits, least=self.limits.least - self.limits.leeway)
        failed = set()
        for probe in self.declared.coverage.probes:
            if probe.name in failed:
                continue
            counted = replace(probe, typical=True)
            try:
                readings = self.comparison.read([counted], execute([probe]))
                is_right = not verdict_of(readings, limits).failure
            except Failure:
                is_right = False
            if not is_right:
                failed.add(probe.name)
                yield probe

    def chosen(self, draft: Draft, readings: Readings, half: bool) -> list[Sample]:
        """Choose the samples to execute: all of a few, else the worst and the extremes."""
        least, most = _EXECUTED_IN_ORDER if self.with_state else _EXECUTED
        count = min(most, max(least, int(_WORK // max(1, work_of(draft)))))
        reachable = [sample for sample in self.samples if sample.origin is not Origin.STREAM]
        if self.with_state:
            return [sample for each in scenarios(reachable, True) for sample in each[:count]]
        if len(reachable) <= count:
            return reachable
        if half:
            readings = self.simulate(draft, GraphSession(draft, rounding_to_fp16(draft)))
        typical = sorted((s for s in reachable if s.typical), key=lambda s: readings[s].db)
        own = [sample for sample in typical if sample.origin is Origin.USER]
        at_ends = [own[place] for place in extremes([sample.inputs for sample in own])]
        held_out = [sample for sample in own if sample.held_out]
        picked = set(list(dict.fromkeys([*own[:1], *held_out[:1], *at_ends, *own]))[:count])
        # Each size, and each kind of value, at its worst.
        picked.update({s.name: s for s in typical[::-1] if s.origin is not Origin.USER}.values())
        return [sample for sample in reachable if sample in picked or not sample.typical]

    def _comparison(self) -> Comparison:
        return Comparison(self.original, [*self.samples, *self.long_runs], self.limits, self.model)

    def _answered(self, samples: list[Sample]) -> list[Sample]:
        """Drop the scenarios on which the model itself raises. For validation, that is an error."""
        kept: list[Sample] = []
        for scenario in scenarios(samples, self.with_state):
            try:
                self.comparison.expected(scenario[0])
            except Exception as error:
                names = scenario[0].name + (" and those after it" if len(scenario) > 1 else "")
                if scenario[0].name.startswith(("validation", Sample.name)):
                    raise InputError(f"On {names}, the model raises {summarize(error)}") from error
                self.notes.append(f"Not checked on {names}: the model raises {summarize(error)}")
            else:
                kept += scenario
        return kept
