"""The last stage: link the methods, write the report, and accept the program or refuse it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fxmend.diagnostics import FxmendError, Report
from fxmend.diagnostics.recipe import Recipe, RecipeOptions
from fxmend.diagnostics.wording import counted
from fxmend.lowering.compiler.jobs import Compile
from fxmend.lowering.methods.buckets import Buckets
from fxmend.lowering.methods.state import State
from fxmend.lowering.report.lowering import report_of, with_program
from fxmend.lowering.stages.candidate import Candidate
from fxmend.lowering.stages.link import link
from fxmend.lowering.stages.prepare import BY_REQUEST
from fxmend.lowering.stages.settings import Settings
from fxmend.lowering.worker.failure import Failure


@dataclass(frozen=True)
class Delivery:
    """A program and all that is known of it. But for `compilation`, it is plain data."""

    buffer: bytes
    executable: bytes
    report: Report
    recipe: Recipe
    compilation: Compile | None = None


def deliver(
    chosen: Mapping[str, Candidate], state: State, buckets: Mapping[str, Buckets]
) -> Delivery:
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
    return Delivery(program.buffer, program.executable, report, recipe, program.compilation)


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
