"""Hold `diagnose` and `lower` against unmodified ExecuTorch and eager, on seeded models."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

import fxmend
from fxmend.diagnostics import Effect, Finding, FxmendError, InputError, Target, ToolchainError
from fxmend.diagnostics.errors import summarize
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.devices.choice import runner_on
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.isolation import undisturbed
from fxmend.testing.agreement import Leeway
from fxmend.testing.drawing import Space
from fxmend.testing.recipe import Case, DrawnModel
from fxmend.testing.tally import Tally, tally
from fxmend.testing.usage import Usage
from fxmend.testing.verdict import Check, FuzzVerdict, Miss
from fxmend.troubleshooting.stock import stock_outcome

RESULTS = "results.jsonl"


def run_campaign(
    target: Target,
    space: Space,
    seed: int,
    indices: Iterable[int],
    folder: Path,
    lower: bool = True,
    progress: Callable[[FuzzVerdict], None] = lambda _: None,
    **where: Any,
) -> Tally:
    """Append each verdict to the results in `folder`, and write a reproducer for each cause.

    `where` holds `device` and `runner`, as `fxmend.lower` takes them.
    """
    backend_of(target).require_toolchain()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        results = (folder / RESULTS).open("a", buffering=1, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another.") from None
    verdicts: list[FuzzVerdict] = []
    try:
        for index in indices:
            verdicts.append(judge(space.nth(seed, index), target, seed, index, lower, **where))
            results.write(verdicts[-1].model_dump_json() + "\n")
            progress(verdicts[-1])
    finally:
        # An interrupted campaign leaves its reproducers too.
        results.close()
        totals = tally(target, seed, verdicts, folder)
        for group in totals.groups:
            group.write_reproducer()
    return totals


def judge(
    recipe: DrawnModel, target: Target, seed: int, index: int, lower: bool = True, **where: Any
) -> FuzzVerdict:
    started, device = time.monotonic(), runner_on(where.get("device"), where.get("runner"), target)
    verdict = FuzzVerdict(
        seed=seed,
        index=index,
        target=target.name,
        kind=recipe.kind,
        operators=recipe.operators,
        forward=recipe.forward,
        source=recipe.source,
    )
    case, stock = recipe.build(), None
    try:
        with undisturbed():
            program = capture(*case, **recipe.options).program
            # Stock is tried on one call, which says nothing of other sizes or of a stream.
            if recipe.kind == "static":
                stock = stock_outcome(capture(program, case[1]), target, device)
                verdict.stock, verdict.stock_detail = stock.effect or "right", stock.detail
        alarms = _diagnose(verdict, program, case, target)
    except ToolchainError:
        raise
    except Exception as error:
        verdict.misses += (_raised("error", error),)
    else:
        recovered = _lower(verdict, program, Usage(recipe, index), target, where) if lower else []
        if stock and stock.failure and not alarms:
            verdict.misses += (_unforeseen(stock.failure, recovered, recipe),)
        elif stock and not stock.failure:
            by_code = {alarm.code: alarm.message for alarm in alarms}
            verdict.misses += tuple(
                Miss(check="false-alarm", cause=code, detail=why) for code, why in by_code.items()
            )
    verdict.seconds = round(time.monotonic() - started, 2)
    return verdict


def _diagnose(
    verdict: FuzzVerdict, program: ExportedProgram, case: Case, target: Target
) -> list[Finding]:
    report = fxmend.diagnose(program, case[1], target)
    alarms = [finding for finding in report.findings if finding.effect.is_alarm]
    verdict.codes, verdict.alarms = _codes(report.findings), _codes(alarms)
    verdict.fallbacks = _codes(f for f in report.findings if f.effect is Effect.CPU_FALLBACK)
    verdict.unchecked = tuple(f"{rule.code}: {rule.reason}" for rule in report.unchecked)
    return alarms


def _lower(
    verdict: FuzzVerdict,
    program: ExportedProgram,
    usage: Usage,
    target: Target,
    where: dict[str, Any],
) -> list[Finding]:
    """Returns the findings of the faults that no rule knew."""
    buckets = None if target.capabilities.takes_dynamic_shapes else usage.sizes or None
    difference = None
    try:
        lowered = fxmend.lower(
            program, target=target, calibration=usage.given, buckets=buckets, **where
        )
        report = lowered.report
        if not report.ok:
            raise FxmendError(next(f.message for f in report.findings if f.stands))
        if report.verified:
            with lowered.session() as session:
                difference = usage.fault(session.run, Leeway.of(target))
    except ToolchainError:
        raise
    except Exception as error:
        verdict.lower = "crashed"
        verdict.misses += (_raised("lower-crashed", error),)
        return []
    recovered = [finding for finding in report.findings if finding.code.startswith("RUN")]
    verdict.recoveries = tuple(f"{f.code} {_operator(f)}" for f in recovered)
    if report.placement and target.capabilities.delegates:
        verdict.cpu_operators = tuple(left.op for left in report.placement.cpu_operators)
    verdict.lower = "right"
    if difference:
        verdict.lower = "wrong"
        suspects = tuple(sorted(set(verdict.operators)))
        miss = Miss(check="lower-wrong", cause="wrong result", suspects=suspects, detail=difference)
        verdict.misses += (miss,)
    return recovered


def _unforeseen(failure: Failure, recovered: list[Finding], recipe: DrawnModel) -> Miss:
    if recovered:
        suspects = set(map(_operator, recovered))
    elif failure.suspects:
        suspects = {re.sub(r"_\d+$", "", failure.suspects[0])}
    else:
        suspects = set() if failure.kind == "exception" else set(recipe.operators)
    what = failure.kind if failure.is_wrong_result else _gist(failure.message)
    return Miss(
        check="unforeseen",
        cause=f"{failure.stage}: {what}",
        suspects=tuple(sorted(suspects)),
        detail=failure.message,
    )


def _raised(check: Check, error: Exception) -> Miss:
    return Miss(check=check, cause=_gist(summarize(error)), detail=summarize(error))


def _gist(message: str) -> str:
    """A message's first line, without what differs between two models with one fault."""
    line = re.sub(r"drawn_\w+\.py|(?<=[a-z])_\d+\b", "", message.partition("\n")[0])
    line = re.sub(r"(?<![A-Za-z\d])-?\d+(\.\d+)?", "N", line)
    return re.sub(r"N(, N)+", "N", line)[:120]


def _codes(findings: Iterable[Finding]) -> tuple[str, ...]:
    return tuple(sorted({finding.code for finding in findings}))


def _operator(finding: Finding) -> str:
    return finding.operator.partition(",")[0]
