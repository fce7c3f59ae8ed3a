"""The first lines of a report: whether it is right, how much was lost, and over which calls."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from fxmend.diagnostics.report import (
    ASKED_SHARE,
    Choices,
    Cost,
    HeldOut,
    OutputError,
    Report,
    Verification,
)
from fxmend.diagnostics.wording import (
    counted,
    decibels,
    delegation,
    of_method,
    percent,
    size,
    tally,
)

# Below the first ratio a program that passes is called lossy, and below the second its error is
# also given in percent.
_LOSSY_DB, _NOTICEABLE_DB = 20, 40
# Fewer choices than this get their confidence bound.
_MANY_CHOICES = 1000


def headline(report: Report) -> tuple[str, list[str]]:
    """Whether it is right, and in a few lines the evidence, delegation, size and precisions."""
    verification, placement = report.verification, report.placement
    if verification and verification.executed:
        word, lines = _outcome(report, verification), ["; ".join(_facts(report, verification))]
        if report.command == "diagnose":
            word = "fine as it is" if report.ok else "fails as it is"
            lines = [f"as fxmend lowers it: {lines[0]}"]
    elif verification:
        word, lines = "not verified" if report.ok else "fails", [verification.how]
    elif report.command in ("lower", "verify"):
        word, lines = "no program", [tally(report)]
    else:
        word = "no failure foreseen" if report.ok else "will fail"
        lines = ["by the rules alone; nothing was executed"]
    if placement:
        lines.append(
            delegation(placement)[0] + (f"; {size(report.app.size)}" if report.app else "")
        )
    lines += _precisions(report)
    if report.cost:
        lines.append(time_of_call(report.cost))
    if report.undone:
        lines.append(f"left undone: {'; '.join(report.undone)}")
    return word, lines


def rounding(report: Report) -> list[str]:
    """Say which methods of rounding were used, and in how many places."""
    used = sum((Counter(each.rounding) for each in report.quantization), Counter[str]())
    return [f"{name} in {counted(count, 'place')}" for name, count in used.items()]


def _precisions(report: Report) -> Iterator[str]:
    work = sum((Counter(each.multiply_adds) for each in report.quantization), Counter[str]())
    if total := work.total():
        shares = (f"{percent(count / total)} in {name}" for name, count in work.most_common())
        asked, line = report.target.numbers.name, f"multiply-adds: {', '.join(shares)}"
        is_forced = any(each.lifted_for_floor for each in report.quantization)
        if is_forced and work[asked] < ASKED_SHARE * total:
            line += f"; more than a quarter had to leave {asked} to reach the floor"
        yield line


def time_of_call(cost: Cost) -> str:
    """Say how long a call takes, and whether that was measured or estimated."""
    slowest = max(cost.by_method, key=cost.by_method.__getitem__, default="")
    call = f"a call of {slowest}" if len(cost.by_method) > 1 else "a call"
    if cost.measured:
        return f"{call} takes {cost.milliseconds:,g} ms, measured on {cost.basis}"
    return f"{call} takes an estimated {cost.milliseconds:,g} ms ({cost.low:,g} to {cost.high:,g})"


def evidence(verification: Verification) -> list[str]:
    """What the program was held against, and the user's own measures."""
    lines = []
    if verification.samples:
        simulated = verification.samples - verification.executed_samples
        rest = f", of which {simulated:,} only on the simulated graph" if simulated else ""
        lines.append(
            f"against {verification.reference}, on {counted(verification.samples, 'sample')}{rest}"
        )
    lines += [f"and over {part}" for part in verification.domain]
    lines += [of_method(f"a call takes {ms:.4g} ms", m) for m, ms in verification.call_ms.items()]
    for metric in verification.metrics:
        name = of_method(metric.name, metric.method)
        low = "" if metric.score >= metric.floor else " (too low)"
        lines.append(f"{name}: {metric.score:.4g}{low}, with a floor of {metric.floor:g}")
    lines += [
        of_method(f"held out: {_held_out(each)}", each.method) for each in verification.held_out
    ]
    if (check := verification.runner) and check.why_not:
        lines.append(f"not run through {check.runner}: {check.why_not}")
    elif check and check.tokens:
        lines.append(
            f"run through {check.runner}: in {counted(check.conversations, 'conversation')},"
            f" {check.same_tokens:,} of {check.tokens:,} tokens are the model's first choice"
        )
    return lines


def _outcome(report: Report, verification: Verification) -> str:
    if not report.ok:
        return "wrong"
    is_lossy = verification.db is not None and verification.db < _LOSSY_DB
    return "lossy" if is_lossy and not verification.metrics else "right"


def _facts(report: Report, verification: Verification) -> Iterator[str]:
    deciding, count = verification.deciding, verification.samples
    alarm = next((f for f in report.findings if f.stands and f.effect.is_alarm), None)
    is_by_ratio = deciding is not None and not verification.metrics
    if alarm and report.command != "diagnose":
        if not (is_by_ratio and deciding and deciding.margin < 0):
            yield alarm.message.partition("\n")[0]
            yield verification.how
            return
    elif verification.held_out:
        yield _held_out(min(verification.held_out, key=lambda each: each.db))
    elif choices := _fewest_same(verification.outputs):
        yield _choices(choices, count, "sample", is_estimate=False)
    on = f" on {counted(count, 'sample')}" if count else ""
    if verification.is_fitted and not verification.held_out:
        on += " that it was fitted to"
    if verification.metrics:
        metric = min(verification.metrics, key=lambda each: each.score - each.floor)
        yield f"{metric.name} is {metric.score:.4g}{on}"
    elif deciding and not (deciding.choices and deciding.choices.kind == "value" and report.ok):
        yield f"{_figure(deciding)}{on}"
    if verification.domain:
        yield f"over {' and '.join(verification.domain)}"
    yield verification.how


def _figure(output: OutputError) -> str:
    text = decibels(output.db)
    if 0 < output.db < _NOTICEABLE_DB:
        text += f" (an error of {100 * 10 ** (-output.db / 20):.2g}%)"
    return f"{text} {'in the mean' if output.is_mean else 'at worst'}"


def _fewest_same(outputs: tuple[OutputError, ...]) -> Choices | None:
    told = [o.choices for o in outputs if o.choices and o.choices.kind != "largest element"]
    return min(told, key=lambda each: each.same / each.total, default=None)


def _held_out(score: HeldOut) -> str:
    on = f"on {counted(score.samples, 'held-out sample')}"
    if score.score is not None:
        margin = "" if score.score_margin is None else f" ± {score.score_margin:g}"
        return f"a score of {score.score:.4g}{margin} {on}"
    if score.choices:
        return _choices(score.choices, score.samples, "held-out sample", is_estimate=True)
    if score.least_db is None:
        return f"{score.db:.1f} dB {on}"
    return f"{score.db:.1f} dB {on} (at least {math.floor(score.least_db)} dB, with 95% confidence)"


def _choices(choices: Choices, samples: int, noun: str, is_estimate: bool) -> str:
    """As in "same top class on 31 of 32 held-out samples"."""
    unit = "element" if choices.kind == "value" else "row"
    among = counted(samples, noun)
    if choices.total != samples:
        among = f"{counted(choices.total, unit)} of {among}"
    text = f"same {choices.kind} on {choices.same:,} of {among}"
    if is_estimate and choices.total < _MANY_CHOICES:
        text += f" (at least {_least_share(choices):.0%}, with 95% confidence)"
    return text


def _least_share(choices: Choices) -> float:
    """The lower end of Wilson's one-sided interval."""
    count, share, z = choices.total, choices.same / choices.total, 1.645
    spread = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return max(0.0, (share + z**2 / (2 * count) - spread) / (1 + z**2 / count))
