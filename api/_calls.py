"""The front door: diagnose, repair, lower and reduce."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from fxmend._catalogue import choose_rules
from fxmend.diagnostics import FxmendError, Report, Status, Target
from fxmend.diagnostics.errors import only_own_errors
from fxmend.passes.base import Pass, Repaired, diagnose_draft, repair_subject
from fxmend.passes.capture import capture, capture_methods
from fxmend.passes.functional import open_draft
from fxmend.passes.isolation import undisturbed
from fxmend.passes.rule import Rule

if TYPE_CHECKING:
    from fxmend.lowering import Lowered
    from fxmend.lowering.reduce import Reproducer

__all__ = ["diagnose", "lower", "reduce", "repair"]
Progress = Callable[[str], None] | None


@only_own_errors()
def diagnose(
    model: Any,
    inputs: Any = None,
    target: str | Target = "",
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    calibration: Any = None,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] = (),
    rules: Iterable[Rule] = (),
    passes: Iterable[Pass] = (),
    deep: bool = False,
    budget: float = 600.0,
    progress: Progress = None,
) -> Report:
    """Say what unmodified ExecuTorch would do with the model, without needing ExecuTorch.

    `select` and `ignore` take rule codes or their prefixes; `rules` and `passes` add your own.
    With `deep`, the model is also lowered and executed, which finds faults that no rule knows.
    """
    target, passes = Target.parse(target), _several(passes)
    chosen = choose_rules(select, ignore, _several(rules), passes)
    if not deep:
        with undisturbed():
            subjects = capture_methods(model, inputs, kwargs, dynamic_shapes, calibration)
            return _joined(
                {n: diagnose_draft(open_draft(s), target, chosen) for n, s in subjects.items()}
            )
    try:
        report = _lower(
            (model, inputs, kwargs, dynamic_shapes, calibration),
            target=target,
            rules=chosen,
            passes=passes,
            budget=budget,
            progress=progress,
        ).report
    except FxmendError as error:
        if error.report is None:
            raise
        report = error.report
    # No program is handed out, so the model still has each fault.
    found = tuple(f.model_copy(update={"status": Status.FOUND}) for f in report.findings)
    return report.model_copy(update={"command": "diagnose", "findings": found})


@only_own_errors()
def repair(
    model: Any,
    inputs: Any = None,
    target: str | Target = "",
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    calibration: Any = None,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] = (),
    rules: Iterable[Rule] = (),
    passes: Iterable[Pass] = (),
) -> Repaired:
    """Rewrite what breaks a rule, so that unmodified ExecuTorch lowers the model.

    `result.program.module()` goes on into your own export script. It shares the model's weights.
    """
    target, passes = Target.parse(target), _several(passes)
    chosen = choose_rules(select, ignore, _several(rules), passes)
    with undisturbed():
        subject = capture(model, inputs, kwargs, dynamic_shapes, calibration)
        return repair_subject(subject, target, chosen, passes)


@only_own_errors()
def lower(
    model: Any,
    inputs: Any = None,
    target: str | Target = "",
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    calibration: Any = None,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] = (),
    rules: Iterable[Rule] = (),
    passes: Iterable[Pass] = (),
    verify: bool = True,
    strict: bool = False,
    tolerance: float | None = None,
    keep_float: Iterable[str] = (),
    keep_on_cpu: Iterable[str] = (),
    xnnpack_fallback: bool = False,
    min_partition_operators: int = 0,
    quantizer: Any = None,
    compiler_specs: Any = None,
    budget: float = 600.0,
    timeout: float | None = None,
    progress: Progress = None,
) -> Lowered:
    """Repair, quantize and lower the model, execute the program and compare it with the model.

    A dictionary of models, with one of inputs, gives a program of several methods.

    Args:
        verify: Execute and compare. Without it, the report says that this was not done.
        strict: Raise where an operator would run on the CPU.
        tolerance: The least signal-to-noise ratio of each output, in dB.
        keep_float: Paths of modules that are not to be quantized.
        keep_on_cpu: Paths of modules that are not to be delegated.
        xnnpack_fallback: Offer XNNPACK what QNN leaves.
        min_partition_operators: Give smaller partitions back to the CPU.
        quantizer: A PT2E quantizer in place of the backend's default one.
        compiler_specs: QNN compiler specs in place of the target's default ones.
        budget: The seconds that the search for an unforeseen fault may take.
        timeout: The seconds after which one step counts as hung. It grows with the model.
        progress: Called with a line of text at each step.

    Raises:
        FxmendError: The model cannot be saved; `error.report` says why.
    """
    target, passes = Target.parse(target), _several(passes)
    return _lower(
        (model, inputs, kwargs, dynamic_shapes, calibration),
        target=target,
        rules=choose_rules(select, ignore, _several(rules), passes),
        passes=passes,
        verify=verify,
        strict=strict,
        tolerance=tolerance,
        keep_float=keep_float,
        keep_on_cpu=keep_on_cpu,
        xnnpack_fallback=xnnpack_fallback,
        min_partition_operators=min_partition_operators,
        quantizer=quantizer,
        compiler_specs=compiler_specs,
        budget=budget,
        timeout=timeout,
        progress=progress,
    )


@only_own_errors()
def reduce(
    model: Any,
    inputs: Any = None,
    target: str | Target = "",
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    calibration: Any = None,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] = (),
    budget: float = 600.0,
    progress: Progress = None,
) -> Reproducer:
    """Shrink a model that fails on unmodified ExecuTorch to a few operators that fail alike.

    With `select` or `ignore`, the chosen rules mend the model first, so that the fault which they
    leave is the one reduced.
    """
    from fxmend.lowering.reduce import reduce_subject

    target = Target.parse(target)
    chosen = choose_rules(select, ignore) if select is not None or ignore else ()
    _prepare(target)
    with undisturbed():
        subject = capture(model, inputs, kwargs, dynamic_shapes, calibration)
        return reduce_subject(subject, target, chosen, budget, progress)


def _lower(model_arguments: tuple[Any, ...], **options: Any) -> Lowered:
    from fxmend.lowering.program import lower_subjects
    from fxmend.lowering.settings import Settings

    settings = Settings.checked(**options)
    _prepare(settings.target)
    with undisturbed():
        return lower_subjects(capture_methods(*model_arguments), settings)


def _prepare(target: Target) -> None:
    """Check the toolchain, and let the worker warm up while the model is exported."""
    from fxmend.lowering.toolchain import require_toolchain
    from fxmend.lowering.worker.client import start

    require_toolchain(target)
    start()


def _several(given: Any) -> tuple[Any, ...]:
    """One rule or pass may stand for a list of one."""
    alone = isinstance(given, Rule | Pass) or not isinstance(given, Iterable)
    return (given,) if alone else tuple(given)


def _joined(reports: Mapping[str, Report]) -> Report:
    first = next(iter(reports.values()))
    if list(reports) == ["forward"]:
        return first
    update = {
        field: tuple(
            item.model_copy(update={"method": name})
            for name, report in reports.items()
            for item in getattr(report, field)
        )
        for field in ("findings", "graph")
    }
    unchecked = tuple(dict.fromkeys(u for report in reports.values() for u in report.unchecked))
    return first.model_copy(update={**update, "unchecked": unchecked})
