"""From what was measured on each sample to a verdict."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fxmend.diagnostics import Target
from fxmend.diagnostics.capabilities import INT8
from fxmend.diagnostics.report import MetricScore, OutputError
from fxmend.lowering.failure import Failure, Stage
from fxmend.lowering.verification.gauge import Ratio
from fxmend.lowering.verification.samples import Sample
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.qdq import is_quantized

Metric = tuple[Callable[[Any, Any], Any], float]
"""A score of the model's outputs and the program's, and the least mean that passes."""
_SHALLOW, _DEEP_FLOAT16_DB, _LEEWAY_DB = 64, 20.0, 3.0
_FEW_SAMPLES = 8


@dataclass(frozen=True)
class Limits:
    """In dB: what needs no explanation, and the least that passes where rounding explains it."""

    good: float
    least: float
    fine: bool = False
    """Whether each region of a result is held to them, or only the whole."""
    leeway: float = 0.0
    """How far one of several samples may lie below `least`, which then holds for their mean."""
    metric: Metric | None = None
    """It decides in place of `least`."""

    @classmethod
    def of(cls, draft: Draft, target: Target, tolerance: float | None = None) -> Limits:
        """For a program against the draft that it was made of."""
        quantized = draft.analysis(is_quantized)
        numbers = INT8 if quantized and not target.quantized else target.numbers
        limits = cls(numbers.good_db, numbers.least_db, fine=not numbers.quantized)
        if tolerance is not None:
            return replace(limits, good=tolerance, least=tolerance)
        if numbers.float_bits != 16:
            return limits
        # Rounding errors add up in power, so a deep model is allowed more of them.
        allowance = 10 * math.log10(max(1, len(draft.operations) / _SHALLOW))
        return replace(limits, least=round(max(_DEEP_FLOAT16_DB, limits.least - allowance), 1))

    @classmethod
    def of_quantizing(cls, target: Target, tolerance: float | None = None) -> Limits:
        """For a quantized program against the float model."""
        if tolerance is not None:
            return cls(tolerance, tolerance, fine=True)
        numbers = target.numbers
        return cls(numbers.good_db, numbers.floor_db or numbers.least_db, True, _LEEWAY_DB)


@dataclass(frozen=True)
class Result:
    """One output, or one input that was written, on one sample."""

    name: str
    ratio: Ratio
    figure: str = ""
    """How it differs, for a message."""
    is_wrong: bool = False
    """No rounding explains the error."""
    agreement: float | None = None
    is_tipped: bool = False
    """It would fall short if its near-ties counted."""


@dataclass(frozen=True)
class Reading:
    """One call."""

    results: Sequence[Result]
    score: float | None = None
    """The user's metric."""

    @property
    def db(self) -> float:
        return min((result.ratio.score for result in self.results), default=math.inf)


Readings = Mapping[Sample, Reading]


@dataclass(frozen=True)
class Verdict:
    """Each result at its worst, and the gravest failure among them."""

    outputs: list[OutputError] = field(default_factory=list)
    failure: Failure | None = None
    margin: float = math.inf
    """By how many dB the worst result is above its limit."""
    metric: MetricScore | None = None
    notes: Sequence[str] = ()


def verdict_of(readings: Readings, limits: Limits, stage: Stage = "execute") -> Verdict:
    failures = [
        Failure(stage, "mismatch", f"{r.name} {r.figure} on {sample.name}", db=r.ratio.db)
        for sample, reading in readings.items()
        for r in reading.results
        if r.is_wrong
    ]
    typical = {sample: reading for sample, reading in readings.items() if sample.typical}
    by_name: dict[str, dict[Sample, Result]] = {}
    for sample, reading in (typical or readings).items():
        for result in reading.results:
            by_name.setdefault(result.name, {})[sample] = result
    outputs = []
    for results in by_name.values():
        output, what = _at_its_worst(results, limits)
        outputs.append(output)
        if typical and output.db < output.required_db and not limits.metric:
            failures.append(Failure(stage, "precision", what, db=output.db))
    metric = _scored(typical, limits.metric) if limits.metric and typical else None
    if metric and not metric.score >= metric.floor:
        what = f"{metric.name} is {metric.score:.4g}, below its floor of {metric.floor:g}"
        failures.append(Failure(stage, "precision", what, db=0))
    gravest = min(failures, key=lambda f: (f.kind != "mismatch", f.db), default=None)
    margin = min((output.db - output.required_db for output in outputs), default=math.inf)
    notes = [
        f"{name} differs from the model's on {tipped[0].name}, where a decision nearly ties."
        " Its figure leaves those places out."
        for name, results in by_name.items()
        if (tipped := [sample for sample, result in results.items() if result.is_tipped])
    ]
    return Verdict(outputs, gravest, margin, metric, notes)


def _at_its_worst(results: Mapping[Sample, Result], limits: Limits) -> tuple[OutputError, str]:
    sample, worst = min(results.items(), key=lambda item: item[1].ratio.score)
    leeway = limits.leeway if len(results) > 1 else 0
    # The worst of many lies lower by chance, as one token does among a text's.
    leeway = round(leeway * (1 + 2 * math.log10(max(1, len(results) / _FEW_SAMPLES))), 1)
    db, required = worst.ratio.db, round(limits.least - leeway - worst.ratio.slack, 1)
    figure, on = worst.figure or f"{db:.1f} dB", sample.name
    mean = -10 * math.log10(statistics.fmean(10 ** (-r.ratio.score / 10) for r in results.values()))
    if leeway and mean - limits.least < db - required:
        db, required = round(mean - worst.ratio.slack, 1), round(required + leeway, 1)
        figure, on = f"{db:.1f} dB", f"the mean of {len(results)} samples"
    shares = [result.agreement for result in results.values() if result.agreement is not None]
    output = OutputError(
        name=worst.name,
        db=db,
        required_db=required,
        where=worst.ratio.where,
        sample=on,
        agreement=round(statistics.fmean(shares), 4) if shares else None,
    )
    within = f" in {worst.ratio.where}" if worst.ratio.where else ""
    return output, f"{worst.name} has lost its precision ({figure}){within} on {on}"


def _scored(readings: Readings, metric: Metric) -> MetricScore:
    function, floor = metric
    scores = [math.nan if r.score is None else r.score for r in readings.values()]
    name = getattr(function, "__name__", "<")
    name = "the metric" if name.startswith("<") else name
    return MetricScore(name=name, score=sum(scores) / len(scores), floor=floor)
