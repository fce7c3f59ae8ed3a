"""Decide from the SQNR and the choices on each sample whether a program is right."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fxmend.diagnostics.report import Choices, Excused, MetricScore, OutputError
from fxmend.lowering.scenarios.samples import Origin, Sample
from fxmend.lowering.verification.choices import ChoiceCount
from fxmend.lowering.verification.gauge import Ratio
from fxmend.lowering.verification.policy import (
    LIKELIEST,
    STRAY_SHARE,
    Excuse,
    Limits,
    Metric,
    is_too_many,
)
from fxmend.lowering.worker.failure import Failure, Stage


@dataclass(frozen=True)
class OutputResult:
    """One output, or one input that was written, on one sample."""

    name: str
    ratio: Ratio
    figure: str = ""
    """How it differs, for a message."""
    is_wrong: bool = False
    """No rounding explains the error."""
    choices: ChoiceCount | None = None
    is_classifier: bool = False
    excused: Mapping[Excuse, int] = field(default_factory=dict)
    elements: int = 1
    decisions: int = 1
    """How many of its elements can tip independently."""


@dataclass(frozen=True)
class Reading:
    """How the outputs of one call compare with the reference's."""

    results: Sequence[OutputResult]
    score: float | None = None
    """The user's metric."""

    @property
    def db(self) -> float:
        return min((result.ratio.score for result in self.results), default=math.inf)


Readings = Mapping[Sample, Reading]
Results = Mapping[Sample, OutputResult]
"""One output on several samples."""


@dataclass(frozen=True)
class Verdict:
    """Each result where it came nearest to its limit, and the gravest failure among them."""

    outputs: list[OutputError] = field(default_factory=list)
    failure: Failure | None = None
    margin: float = math.inf
    """By how many dB the worst result is above its limit."""
    metric: MetricScore | None = None
    excused: Sequence[Excused] = ()


def verdict_of(readings: Readings, limits: Limits, stage: Stage = "execute") -> Verdict:
    failures = [
        Failure(
            stage,
            "mismatch",
            f"{r.name} {r.figure} on {sample.name}",
            db=r.ratio.db,
            sample=sample.name,
        )
        for sample, reading in readings.items()
        for r in reading.results
        if r.is_wrong
    ]
    typical = {sample: reading for sample, reading in readings.items() if sample.typical}
    outputs, excused, margins = [], list[Excused](), [math.inf]
    for results in by_output(typical or readings).values():
        groups = _by_origin(results)
        output, what = min((_nearest_limit(g, limits) for g in groups), key=lambda o: o[0].margin)
        outputs.append(output := _with_choices(output, groups[0]))
        excused += _excused(results)
        margins.append(output.margin)
        if typical and not limits.metric:
            changed = (each for group in groups for each in _too_many_changes(group, limits))
            for margin, message in ((output.margin, what), *changed):
                margins.append(margin)
                if margin < 0:
                    failures.append(Failure(stage, "precision", message, db=output.db))
    metric = score_of(typical, limits.metric) if limits.metric and typical else None
    if metric and not metric.score >= metric.floor:
        what = f"{metric.name} is {metric.score:.4g}, below its floor of {metric.floor:g}"
        failures.append(Failure(stage, "precision", what, db=0))
    gravest = min(failures, key=lambda f: (f.kind != "mismatch", f.db), default=None)
    return Verdict(outputs, gravest, min(margins), metric, excused)


def by_output(readings: Readings) -> dict[str, dict[Sample, OutputResult]]:
    found: dict[str, dict[Sample, OutputResult]] = {}
    for sample, reading in readings.items():
        for result in reading.results:
            found.setdefault(result.name, {})[sample] = result
    return found


def mean_db(results: Results) -> float:
    """Give the SQNR of the mean noise, which a quantized program's floor applies to."""
    noise = statistics.fmean(10 ** (-result.ratio.score / 10) for result in results.values())
    return -10 * math.log10(noise)


def mean_level(readings: Readings) -> float:
    """The SQNR of the typical samples' mean noise, each at its worst result."""
    noise = [10 ** (-reading.db / 10) for sample, reading in readings.items() if sample.typical]
    return -10 * math.log10(statistics.fmean(noise or [0]) or 1e-30)


def choices_of(results: Results) -> Choices | None:
    first = next(iter(results.values()))
    if not (tallies := [result.choices for result in results.values() if result.choices]):
        return None
    total = ChoiceCount.sum(tallies)
    is_index = first.choices is not None and first.choices.total == first.elements
    kind = "value" if is_index else "top class" if first.is_classifier else "largest element"
    return Choices(kind=kind, same=total.same, total=total.total)


def score_of(readings: Readings, metric: Metric) -> MetricScore:
    """Average the user's metric over the samples of each origin, and give the lowest mean."""
    function, floor = metric
    scores: dict[Origin, list[float]] = {}
    for sample, reading in readings.items():
        scores.setdefault(sample.origin, []).append(
            math.nan if reading.score is None else reading.score
        )
    means = (sum(each) / len(each) for each in scores.values())
    name = getattr(function, "__name__", "<")
    name = "the metric" if name.startswith("<") else name
    score = min(means, key=lambda mean: -math.inf if math.isnan(mean) else mean)
    return MetricScore(name=name, score=score, floor=floor)


def _by_origin(results: Results) -> list[Results]:
    """Group the results by where their samples come from, the user's own first."""
    groups = ({s: r for s, r in results.items() if s.origin is origin} for origin in Origin)
    return list(filter(None, groups))


def _nearest_limit(results: Results, limits: Limits) -> tuple[OutputError, str]:
    """Give the SQNR of the worst sample or of the mean, whichever is nearer to its own floor."""
    sample, worst = min(results.items(), key=lambda item: item[1].ratio.score)
    leeway = limits.leeway_among(len(results))
    db, required = worst.ratio.db, round(limits.least - leeway - worst.ratio.slack, 1)
    figure, on, mean = worst.figure or f"{db:.1f} dB", sample.name, mean_db(results)
    is_mean = bool(leeway) and mean - limits.least < db - required
    if is_mean:
        # One sample's region with much slack must not stand for the mean of all.
        worst = min(results.values(), key=lambda result: (result.ratio.slack, result.ratio.score))
        db, required = (round(each - worst.ratio.slack, 1) for each in (mean, limits.least))
        figure, on = f"{db:.1f} dB", f"the mean of {len(results)} samples"
        on += "" if sample.origin is Origin.USER else f" of {sample.origin.value}"
    output = OutputError(
        name=worst.name,
        db=db,
        required_db=required,
        where=worst.ratio.where,
        sample=on,
        is_mean=is_mean,
    )
    within = f" in {worst.ratio.where}" if worst.ratio.where else ""
    return output, f"{worst.name} has lost its precision ({figure}){within} on {on}"


def _with_choices(output: OutputError, results: Results) -> OutputError:
    if not (choices := choices_of(results)):
        return output
    share = round(choices.same / choices.total, 4)
    return output.model_copy(update={"choices": choices, "agreement": share})


def _too_many_changes(results: Results, limits: Limits) -> Iterator[tuple[float, str]]:
    """Where too many choices changed, by how many dB the noise is too large, and a message."""
    sample, first = next(iter(results.items()))
    allowed, on = limits.changed_share, sample.origin.value

    def too_large(share: float) -> float:
        return 20 * math.log10(allowed / share)  # the share of changes grows as the noise does

    tally = ChoiceCount.sum([ChoiceCount(), *(r.choices for r in results.values() if r.choices)])
    if not limits.is_given and is_too_many(tally.changed, tally.total, allowed):
        what = f"{first.name} has another top class in {tally.changed:,} of {tally.total:,} rows"
        yield too_large(tally.changed / tally.total), f"{what}, on {on}"
    if not limits.is_given and tally.strays > (most := STRAY_SHARE * tally.total + 1):
        what = f"{first.name} strays from the model's {LIKELIEST} likeliest tokens"
        rows = f"in about {tally.strays:,.0f} of {tally.total:,} rows"
        yield 20 * math.log10(most / tally.strays), f"{what} {rows}, on {on}"
    elements = sum(result.elements for result in results.values())
    decisions = sum(result.decisions for result in results.values())
    for excuse, count in _counts(results).items():
        is_bounded = excuse.is_bounded and limits.bounds_excuses
        if is_bounded and is_too_many(count / elements * decisions, decisions, allowed):
            what = f"{first.name} differs in {count:,} of {elements:,} places, on {on}"
            yield too_large(count / elements), f"{what}. That is too many, though {excuse.value}"


def _counts(results: Results) -> Counter[Excuse]:
    return sum((Counter(result.excused) for result in results.values()), Counter[Excuse]())


def _excused(results: Results) -> Iterator[Excused]:
    name, total = next(iter(results.values())).name, sum(r.elements for r in results.values())
    for excuse, count in _counts(results).items():
        yield Excused(output=name, reason=excuse.value, count=count, total=total)
