"""The last stage: link the methods, write the report, and hand out the program or refuse it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from fxmend.diagnostics import FxmendError, Report
from fxmend.diagnostics.recipe import Recipe, RecipeOptions
from fxmend.diagnostics.wording import counted
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.lowered import Lowered
from fxmend.lowering.methods.buckets import Buckets, BucketSession
from fxmend.lowering.methods.state import State
from fxmend.lowering.report.lowering import report_of, with_program
from fxmend.lowering.scenarios.samples import has_state
from fxmend.lowering.stages.candidate import Candidate
from fxmend.lowering.stages.link import link
from fxmend.lowering.stages.prepare import BY_REQUEST
from fxmend.lowering.stages.settings import Settings
from fxmend.lowering.worker.failure import Failure
from fxmend.runtime.codes import FloatSession
from fxmend.runtime.pte.reader import read_pte
from fxmend.runtime.session import Executor, Session


def deliver(
    chosen: Mapping[str, Candidate],
    state: State,
    buckets: Mapping[str, Buckets],
    names: Sequence[str],
) -> Lowered:
    """`names` are the user's own methods, of which `buckets` has made several."""
    settings = next(iter(chosen.values())).method.settings
    if not all(candidate.build.result for candidate in chosen.values()):
        raise _refusal(report_of(chosen))
    try:
        program = link(chosen, state, buckets)
    except Failure as failure:
        raise FxmendError(_why_not_linked(settings, failure), report_of(chosen)) from None
    report = with_program(program)
    _enforce(settings, report, program.methods)
    options = {key: getattr(settings, key) for key in RecipeOptions.model_fields}
    recipe = Recipe(
        target=settings.target.name,
        options=RecipeOptions(**options),
        methods={name: candidate.recipe for name, candidate in chosen.items()},
    )
    drafts = {n: buckets[n].draft if n in buckets else state.drafts[n] for n in names}
    executor = settings.device or backend_of(settings.target).executor
    with_state = any(map(has_state, state.drafts.values()))
    opener = functools.partial(_open, executor, program.executable, buckets, with_state)
    drafts |= state.drafts
    return Lowered(program.buffer, report, drafts, program.compilation, recipe, opener)


def _open(
    executor: Executor,
    buffer: bytes,
    buckets: Mapping[str, Buckets],
    with_state: bool,
    seconds: float,
) -> Session:
    if executor.why_not:
        raise FxmendError(f"The program cannot be executed: {executor.why_not}.")
    floats = FloatSession(executor.open(buffer, seconds, with_state), read_pte(buffer), checks=True)
    return BucketSession(floats, buckets)


def _enforce(settings: Settings, report: Report, methods: Mapping[str, Candidate]) -> None:
    if settings.tolerance is not None:
        if any(finding.stands for candidate in methods.values() for finding in candidate.met):
            raise _refusal(report)
        if report.verification and not report.verified:
            raise FxmendError(f"The tolerance is not met: {report.verification.how}.", report)
    on_cpu = report.placement.cpu_operators if report.placement else ()
    left = [op for op in on_cpu if op.reason != BY_REQUEST]
    if settings.strict and left and settings.target.capabilities.delegates:
        count = counted(len(left), "CPU operator")
        first = f"{left[0].op} at {left[0].source} ({left[0].reason})"
        raise FxmendError(f"Strict mode refuses {count}, first {first}.", report)


def _why_not_linked(settings: Settings, failure: Failure) -> str:
    for option in ("share_weights", "quantized_io"):
        if getattr(settings, option):
            return f"The program fails with {option}: {failure}."
    return f"The methods fail together: {failure}. Lower each into a program of its own."


def _refusal(report: Report) -> FxmendError:
    worst = max((f for f in report.findings if f.stands), key=lambda f: f.code.startswith("RUN"))
    message = f"The model cannot be lowered for {report.target.name}: {worst.message}"
    return FxmendError(message, report)
