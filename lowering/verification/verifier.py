"""Hold each form of one method against the user's own model, on the user's own samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxmend.diagnostics import InputError
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.report import Assumption
from fxmend.lowering.failure import Failure, Stage
from fxmend.lowering.verification.comparison import Comparison
from fxmend.lowering.verification.eager import ModelSession
from fxmend.lowering.verification.noise import rounding_to_fp16
from fxmend.lowering.verification.samples import (
    Answers,
    GraphSession,
    Sample,
    Samples,
    each_answer,
    has_state,
    scenarios,
)
from fxmend.lowering.verification.unseen import padded_samples
from fxmend.lowering.verification.verdict import Limits, Readings, Verdict, verdict_of
from fxmend.partition.costs import multiply_adds
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.tensors import bytes_of, tensors_in

# An emulator does about so much work in a minute. Between the two counts, that sets the number.
_WORK = 1e9
_EXECUTED, _EXECUTED_IN_ORDER = (4, 16), (16, 256)


class Verifier:
    """`calibrates` says that ranges are taken from the samples, which the example need not fit."""

    def __init__(self, original: Draft, limits: Limits, calibrates: bool) -> None:
        self.original, self.limits, self.with_state = original, limits, has_state(original)
        self.model, self.notes = ModelSession(original), list[str]()
        samples = _users_samples(original, calibrates)
        self.comparison = Comparison(original, samples, limits, self.model)
        if (answered := self._answered(samples)) != samples:
            self.comparison = Comparison(original, answered, limits, self.model)
        self.samples = answered
        self.notes += filter(None, [self.model.note])

    def simulate(self, draft: Draft, session: GraphSession | None = None) -> Readings:
        """The draft's answers to all samples, against the model's."""
        given = each_answer(session or GraphSession(draft), self.samples)
        return self.comparison.read(self.samples, given)

    def read(self, samples: Samples, given: Iterable[list[Any]]) -> Readings:
        """Made-up samples are left out, since the app would give no such inputs."""
        known = set(self.samples)
        return {
            sample: self.comparison.read([sample], [got])[sample]
            for sample, got in zip(samples, given, strict=False)
            if sample in known or sample.probes
        }

    def verdict(
        self, readings: Readings, stage: Stage = "execute", probes: bool = False
    ) -> Verdict:
        counted = {s: reading for s, reading in readings.items() if probes or not s.probes}
        return verdict_of(counted, self.limits, stage)

    def assumptions(self, readings: Readings) -> Iterator[Assumption]:
        """Those of the probes that the program fails on."""
        limits = replace(self.limits, least=self.limits.least - self.limits.leeway)
        for sample, reading in readings.items():
            if sample.probes and verdict_of({sample: reading}, limits).failure:
                yield sample.probes

    def failed(
        self, probes: Iterable[Sample], execute: Callable[[Samples], Answers]
    ) -> Iterator[Assumption]:
        """Those of the probes that the program fails on, each called alone. One for each input."""
        failed = set()
        for probe in probes:
            assert probe.probes
            if (kind := (probe.probes.tensor, probe.name)) not in failed:
                try:
                    is_right = not any(self.assumptions(self.read([probe], execute([probe]))))
                except Failure:
                    is_right = False
                if not is_right:
                    failed.add(kind)
                    yield probe.probes

    def chosen(self, draft: Draft, readings: Readings, half: bool) -> list[Sample]:
        """The samples to execute: all of a few, else the worst and the extremes."""
        work = sum(map(multiply_adds, draft.operations)) + sum(map(bytes_of, draft.operations))
        least, most = _EXECUTED_IN_ORDER if self.with_state else _EXECUTED
        count = min(most, max(least, int(_WORK // max(1, work))))
        if self.with_state:
            return [sample for each in scenarios(self.samples, True) for sample in each[:count]]
        if len(self.samples) <= count:
            return self.samples
        if half:
            readings = self.simulate(draft, GraphSession(draft, rounding_to_fp16(draft)))
        typical = sorted((s for s in self.samples if s.typical), key=lambda s: readings[s].db)
        first = [*(s for s in self.samples if s.probes)][:1]
        ranked = dict.fromkeys([typical[0], *first, *_extremes(typical), *typical])
        picked = {*list(ranked)[:count], *(s for s in self.samples if not s.typical)}
        return [sample for sample in self.samples if sample in picked]

    def _answered(self, samples: list[Sample]) -> list[Sample]:
        """Without the scenarios that the model itself refuses, which is an error for validation."""
        kept: list[Sample] = []
        for scenario in scenarios(samples, self.with_state):
            try:
                self.comparison.expected(scenario[0])
            except Exception as error:
                names = scenario[0].name + (" and those after it" if len(scenario) > 1 else "")
                if not scenario[0].calibrated or scenario[0].name == Sample.name:
                    raise InputError(f"On {names}, the model raises {summarize(error)}") from error
                self.notes.append(f"Not checked on {names}: the model raises {summarize(error)}")
            else:
                kept += scenario
        return kept


def _users_samples(original: Draft, calibrates: bool) -> list[Sample]:
    model, with_state = original.model, has_state(original)

    def numbered(kind: str, calls: Iterable[tuple[Any, ...]]) -> Iterator[Sample]:
        for number, inputs in enumerate(calls, 1):
            fresh, calibrated = with_state and number == 1, kind == "calibration"
            yield Sample(inputs, f"{kind} sample {number}", fresh=fresh, calibrated=calibrated)

    assert model.inputs is not None
    calibration = list(numbered("calibration", model.calibration))
    validation, padded = numbered("validation", model.validation), padded_samples(original)
    is_sample = any(_same(model.inputs, sample.inputs) for sample in calibration)
    typical = is_sample or not (calibrates and calibration)
    example = Sample(model.inputs, typical=typical, fresh=with_state)
    if not calibration:
        is_sample = any(_same(model.inputs, inputs) for inputs in model.validation)
        return [*validation, *([example] if with_state or not is_sample else []), *padded]
    # With state, the made-up samples that follow need a short past.
    return [*calibration, *padded, *validation, *([example] if with_state or not is_sample else [])]


def _same(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    return all(map(torch.equal, tensors_in(one), tensors_in(other)))


def _extremes(samples: list[Sample]) -> Iterator[Sample]:
    """For each measure and each input, the samples at both ends, if they differ."""
    measures: tuple[Callable[[Tensor], Any], ...] = (
        lambda tensor: tensor.abs().max(),
        Tensor.numel,
        Tensor.count_nonzero,
        Tensor.min,
    )
    inputs = [tensors_in(sample.inputs) for sample in samples]
    for measure in measures:
        for tensors in zip(*inputs, strict=True):
            reals = (t.abs() if t.is_complex() else t.double() for t in tensors)
            values = [float(measure(t)) if t.numel() else 0.0 for t in reals]
            if max(values) > min(values):
                yield from (samples[values.index(end(values))] for end in (max, min))
