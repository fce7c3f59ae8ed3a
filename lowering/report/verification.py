"""A verdict in the words of a report."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

from fxmend.diagnostics.report import HeldOut, OutputError, Verification
from fxmend.lowering.methods.buckets import Buckets
from fxmend.lowering.scenarios.samples import Origin, Samples
from fxmend.lowering.verification.verdict import Readings, Results, Verdict, by_output, choices_of
from fxmend.lowering.verification.verifier import Verifier

_MOST_DB = 200
# Student's t for a 95% interval, from two values on. Beyond these it nears 1.96.
_STUDENT = (12.71, 4.30, 3.18, 2.78, 2.57)


def verification_of(
    verifier: Verifier,
    verdict: Verdict,
    outputs: Sequence[OutputError],
    executed: Samples,
    where: str,
    milliseconds: Mapping[str, float | None],
) -> Verification:
    own = [s for s in verifier.samples if s.typical and s.origin is Origin.USER]
    return Verification(
        executed=True,
        how=f"executed on {where}",
        outputs=tuple(outputs),
        reference=verifier.model.description,
        samples=len(own),
        executed_samples=sum(sample in executed for sample in own),
        metrics=tuple(filter(None, [verdict.metric])),
        call_ms={name: time for name, time in milliseconds.items() if time is not None},
        domain=tuple(verifier.declared.coverage.description),
        excused=tuple(verdict.excused),
    )


def excuse_notes(verdict: Verdict) -> list[str]:
    return [
        f"{each.output} is excused in {each.count:,} of {each.total:,} places, since {each.reason}."
        for each in verdict.excused
    ]


def held_out_score(readings: Readings) -> HeldOut | None:
    if not (held_out := {s: reading for s, reading in readings.items() if s.held_out}):
        return None
    own = {s: reading for s, reading in readings.items() if s.typical and s.origin is Origin.USER}
    outputs = by_output(held_out)
    name = max(outputs, key=lambda each: statistics.fmean(_noise_powers(outputs[each])))
    noise = statistics.fmean(_noise_powers(outputs[name]))
    more_noise = _margin(_noise_powers(by_output(own)[name]), len(held_out))
    choices = [c for c in map(choices_of, outputs.values()) if c and c.kind != "largest element"]
    scores = _scores(held_out)
    return HeldOut(
        samples=len(held_out),
        db=_decibels(noise),
        least_db=None if more_noise is None else _decibels(noise + more_noise),
        choices=min(choices, key=lambda each: each.same / each.total, default=None),
        score=sum(scores) / len(scores) if scores else None,
        score_margin=_margin(_scores(own), len(held_out)),
    )


def _noise_powers(results: Results) -> list[float]:
    """These are averaged, and not the ratios, so that an exact sample hides no poor one."""
    return [10 ** (-min(max(r.ratio.db, -_MOST_DB), _MOST_DB) / 10) for r in results.values()]


def _decibels(noise_power: float) -> float:
    return round(-10 * math.log10(noise_power), 1)


def _scores(readings: Readings) -> list[float]:
    return [reading.score for reading in readings.values() if reading.score is not None]


def _margin(values: Sequence[float], count: int) -> float | None:
    """Half the width of the 95% confidence interval of a mean of `count` such values.

    A few held-out samples say little of their spread, so all the user's samples give that.
    """
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return None
    freedom = len(values) - 1
    factor = _STUDENT[freedom - 1] if freedom <= len(_STUDENT) else 1.96 + 2.9 / freedom
    return float(f"{factor * statistics.stdev(values) / math.sqrt(count):.2g}")


def combined(parts: Mapping[str, Verification], buckets: Iterable[Buckets]) -> Verification:
    """Those of a program's methods, by name, as one. It was executed only if each was."""
    update: dict[str, object] = {
        field: tuple(
            item.model_copy(update={"method": name})
            for name, part in parts.items()
            for item in getattr(part, field)
        )
        for field in ("outputs", "metrics", "excused", "held_out")
    }
    for field in ("samples", "executed_samples"):
        update[field] = sum(getattr(part, field) for part in parts.values())
    update["call_ms"] = {name: ms for part in parts.values() for name, ms in part.call_ms.items()}
    domains = (text for part in parts.values() for text in part.domain)
    update["domain"] = tuple(dict.fromkeys([*(each.description for each in buckets), *domains]))
    update["is_fitted"] = any(part.is_fitted for part in parts.values())
    return min(parts.values(), key=lambda part: part.executed).model_copy(update=update)
