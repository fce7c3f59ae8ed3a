"""The front door: diagnose, repair, lower, verify and reduce."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxmend._catalogue import pipeline_for, prefixes_in
from fxmend.diagnostics import FxmendError, InputError, Report, Status, Target
from fxmend.diagnostics.errors import only_own_errors
from fxmend.diagnostics.progress import progress_bar
from fxmend.diagnostics.recipe import Recipe
from fxmend.diagnostics.report import joined
from fxmend.hub.calls import takes_checkpoints
from fxmend.language import LanguageModel
from fxmend.passes.checking.pipeline import Pass, Pipeline, Repaired
from fxmend.passes.checking.rule import Rule
from fxmend.passes.graph.capture import Model, capture, capture_methods, capture_on_samples
from fxmend.passes.graph.export import Export
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.isolation import undisturbed
from fxmend.passes.graph.java_types import with_java_types
from fxmend.runtime.pte.weights import loaded, read_weights

if TYPE_CHECKING:
    from fxmend.lowering import Lowered
    from fxmend.lowering.stages.settings import Settings
    from fxmend.lowering.verification.policy import Metric
    from fxmend.troubleshooting.reduce import Reproducer

__all__ = ["LanguageModel", "diagnose", "lower", "reduce", "repair", "verify"]
Progress = Callable[[str], None] | None


@only_own_errors
@takes_checkpoints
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
    buckets: Any = None,
    padding: Any = None,
    deep: bool = False,
    budget: float = 600.0,
    progress: Progress = None,
) -> Report:
    """Say what unmodified ExecuTorch would do with the model, without needing ExecuTorch.

    `select` and `ignore` take rule codes or their prefixes; `rules` and `passes` add your own.
    With `deep`, the model is also lowered and executed, which finds faults that no rule knows.
    """
    target = Target.parse(target)
    pipeline = pipeline_for(target, select, ignore, rules, passes)
    if not deep:
        with undisturbed():
            models = _captured(target, model, inputs, kwargs, dynamic_shapes, calibration)
            if buckets is not None or padding is not None:
                from fxmend.lowering.methods.buckets import in_buckets

                models = in_buckets(models, buckets, padding)[0]
            return joined({name: _diagnose(m, pipeline, target) for name, m in models.items()})
    try:
        report = _lower(
            (model, inputs, kwargs, dynamic_shapes, calibration),
            target=target,
            pipeline=pipeline,
            buckets=buckets,
            padding=padding,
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


@only_own_errors
@takes_checkpoints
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
    target = Target.parse(target)
    pipeline = pipeline_for(target, select, ignore, rules, passes)
    with undisturbed():
        return pipeline.repair(capture(model, inputs, kwargs, dynamic_shapes, calibration), target)


@only_own_errors
@takes_checkpoints
def lower(
    model: Any,
    inputs: Any = None,
    target: str | Target = "",
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    calibration: Any = None,
    validation: Any = None,
    metric: Metric | None = None,
    mixed_precision: bool = True,
    max_bytes: int | None = None,
    recipe: Any = None,
    quantized_io: bool = False,
    java_types: bool = False,
    external_weights: bool = False,
    base_weights: str | os.PathLike[str] | None = None,
    buckets: Any = None,
    padding: Any = None,
    constant_methods: Mapping[str, Any] | None = None,
    share_weights: bool = False,
    state_as_io: bool = False,
    max_context_bytes: int | None = None,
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
    device: str | None = None,
    runner: str | os.PathLike[str] | None = None,
    app_qnn: str | None = None,
    budget: float = 600.0,
    timeout: float | None = None,
    progress: Progress = None,
) -> Lowered:
    """Repair, quantize and lower the model, execute the program and compare it with the model.

    A dictionary of models, with one of inputs, gives a program of several methods. `"hf:NAME"` and
    `"timm:NAME"` name a pretrained model, whose samples may be a folder or a text file.

    Args:
        calibration: Samples to take value ranges from, and to check on: a list, a `Dataset`, a
            `DataLoader` or an array, with or without labels.
        validation: Samples that only check.
        metric: A function of the model's outputs and the program's, and the least mean over the
            samples that passes. It decides in place of the signal-to-noise ratio.
        mixed_precision: Give tensors more bits where the answers need them.
        max_bytes: The largest file. What room it leaves goes to the most sensitive weights.
        recipe: An earlier `lowered.recipe`, or the path of one, to replay with no search.
        quantized_io: Let the program take and give integer codes in place of floats.
        java_types: Give the inputs and outputs types that Android's Java API has, and no None.
        external_weights: Keep the weights in a `.ptd` file, which `save` writes beside the program.
        base_weights: The `.ptd` of another program. The weights that it holds are taken from it.
        buckets: The sizes at which to lower the dynamic dimensions, each as a method: numbers for
            one dimension, and tuples such as `(height, width)` for several.
        padding: What fills an input up to its bucket: a number, or one for each input by name.
        constant_methods: Values that the program gives by name, such as a runner's metadata.
        share_weights: On QNN, store the methods' weights once. A build without that is verified.
        state_as_io: Make the state that methods share their last inputs and outputs.
        max_context_bytes: On QNN, split a partition that has more weights; 3 GiB by default.
        verify: Execute and compare. Without it, the report says that this was not done.
        strict: Raise where an operator would run on the CPU.
        tolerance: The least signal-to-noise ratio of each output, in dB.
        keep_float: Paths of modules that are not to be quantized.
        keep_on_cpu: Paths of modules that are not to be delegated.
        xnnpack_fallback: Offer XNNPACK what QNN leaves.
        min_partition_operators: Give smaller partitions back to the CPU.
        quantizer: A PT2E quantizer in place of the backend's default one.
        compiler_specs: QNN compiler specs in place of the target's default ones.
        device: Where to execute: `runner:PATH`, `adb` or `adb:SERIAL`. By default, in a worker.
        runner: For `adb`, the path of an ExecuTorch runner that was built for Android.
        app_qnn: The version of QNN that the app ships, such as "2.37".
        budget: The seconds that the call may take. Searches end in time for that, or at Ctrl-C,
            and the best program so far is verified and handed out. The first is always finished.
        timeout: The seconds after which one step counts as hung. It grows with the model.
        progress: Called with a line of text at each step. By default, a terminal or a notebook
            shows a bar.

    Raises:
        FxmendError: The model cannot be saved; `error.report` says why.
    """
    target = Target.parse(target)
    select, ignore = None if select is None else prefixes_in(select), prefixes_in(ignore)
    if recipe is not None:
        recipe = Recipe.read(recipe)
        select = recipe.options.select if select is None else select
        ignore = ignore or recipe.options.ignore
    if (external_weights or base_weights) and target.backend == "qnn":
        raise InputError(
            "QNN compiles the weights into its context, so no .ptd file can hold them."
        )
    base = None if base_weights is None else read_weights(base_weights)
    lowered = _lower(
        (model, inputs, kwargs, dynamic_shapes, calibration, validation),
        target=target,
        select=select,
        ignore=ignore,
        pipeline=pipeline_for(target, select, ignore, rules, passes),
        metric=metric,
        mixed_precision=mixed_precision,
        max_bytes=max_bytes,
        recipe=recipe,
        quantized_io=quantized_io,
        java_types=java_types,
        buckets=buckets,
        padding=padding,
        constant_methods=constant_methods,
        share_weights=share_weights,
        state_as_io=state_as_io,
        max_context_bytes=max_context_bytes,
        verify=verify,
        strict=strict,
        tolerance=tolerance,
        keep_float=keep_float,
        keep_on_cpu=keep_on_cpu,
        xnnpack_fallback=xnnpack_fallback,
        min_partition_operators=min_partition_operators,
        quantizer=quantizer,
        compiler_specs=compiler_specs,
        device=device,
        runner=runner,
        app_qnn=app_qnn,
        budget=budget,
        timeout=timeout,
        progress=progress,
    )
    if external_weights or base_weights:
        from fxmend._weights import with_external_weights
        from fxmend.lowering.devices.choice import runner_on

        return with_external_weights(lowered, base, base_weights, runner_on(device, runner))
    return lowered


@only_own_errors
@takes_checkpoints
def verify(
    model: Any,
    program: bytes | str | os.PathLike[str],
    samples: Any = None,
    target: str | Target | None = None,
    *,
    inputs: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    tolerance: float | None = None,
    metric: Metric | None = None,
    timeout: float | None = None,
    device: str | None = None,
    runner: str | os.PathLike[str] | None = None,
    app_qnn: str | None = None,
    layers: bool = False,
    state_as_io: bool = False,
    weights: Any = None,
    java_types: bool = False,
) -> Report:
    """Execute any `.pte` on the samples, in order, and compare its answers with the model's.

    `program` is a path or the bytes. The target is read from it, as a float one: give that of a
    quantized program. With `layers`, the tensors inside it are compared too, and the report names
    the first that departs. `weights` is the path of the program's `.ptd` file or a list of several,
    by default the one beside it. The other arguments mean what they mean to `lower`.
    """
    from fxmend.lowering.methods.state_as_io import with_state_as_io
    from fxmend.lowering.stages.settings import Settings
    from fxmend.runtime import read_pte
    from fxmend.runtime.slots import named_slots
    from fxmend.troubleshooting.verify import target_of, verify_program

    if not isinstance(program, bytes | bytearray | memoryview | str | os.PathLike):
        raise InputError(f"The program is a {type(program).__name__}. Give a .pte's path or bytes.")
    file = read_pte(program)
    target = Target.parse(target) if target else target_of(file)
    options: dict[str, Any] = {"tolerance": tolerance, "metric": metric, "timeout": timeout}
    options |= {"device": device, "runner": runner, "app_qnn": app_qnn}
    pipeline = pipeline_for(target, None, (), (), ())
    settings = Settings.checked(target=target, pipeline=pipeline, layers=layers, **options)
    paths = [weights] if isinstance(weights, str | os.PathLike) else weights or ()
    source = Path(program) if isinstance(program, str | os.PathLike) else bytes(program)
    buffer = loaded(source, file, paths)
    if layers and hasattr(buffer, "weights"):
        raise InputError("layers needs a program that holds its weights. Lower it without a .ptd.")
    if layers or not settings.device:
        _prepare(target)
    with undisturbed():
        given = inputs, kwargs, dynamic_shapes, samples
        if isinstance(model, LanguageModel):
            models = _captured(target, model, *given)
        else:
            takes = named_slots(file, model if isinstance(model, Mapping) else None)
            # With these two, the program takes other inputs than the samples hold.
            takes = None if java_types or state_as_io else takes
            models = capture_methods(model, *given, takes, each=capture_on_samples)
        models = dict(with_state_as_io(models).methods) if state_as_io else models
        models = _for_java(models) if java_types else models
        is_declared = dynamic_shapes is not None or isinstance(model, LanguageModel)
        return verify_program(models, buffer, file, settings, is_declared)


@only_own_errors
@takes_checkpoints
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
    from fxmend.troubleshooting.reduce import reduce_model

    target = Target.parse(target)
    repairs = select is not None or ignore
    chosen = pipeline_for(target, select, ignore, (), ()).rules if repairs else ()
    _prepare(target)
    with undisturbed():
        captured = capture(model, inputs, kwargs, dynamic_shapes, calibration)
        return reduce_model(captured, target, chosen, budget, progress)


def _diagnose(model: Model, pipeline: Pipeline, target: Target) -> Report:
    from fxmend.cost.report import with_foreseen_cost

    report = with_foreseen_cost(pipeline.diagnose(draft := open_draft(model), target), draft)
    if not (target.quantized and model.calibration):
        return report
    from fxmend.troubleshooting.forecast import with_forecast

    return with_forecast(report, model, target)


def _lower(model_arguments: tuple[Any, ...], **options: Any) -> Lowered:
    from fxmend.lowering.methods.state_as_io import with_state_as_io
    from fxmend.lowering.stages.settings import Settings

    if options["progress"] is None:
        with progress_bar() as progress:
            return _lower(model_arguments, **options | {"progress": progress})
    settings = Settings.checked(**options)
    _prepare(settings.target)
    model, *given = model_arguments
    with undisturbed():
        if isinstance(model, LanguageModel):
            if settings.state_as_io:
                raise InputError("A LanguageModel's runner passes no state. Leave state_as_io out.")
            export = _exported(settings.target, model, *given)
            return model.finish(_lower_export(export, settings), settings)
        methods = capture_methods(model, *given)
        export = with_state_as_io(methods) if settings.state_as_io else Export(methods)
        if settings.java_types:
            export = dataclasses.replace(export, methods=_for_java(export.methods))
        return _lower_export(export, settings)


def _for_java(models: Mapping[str, Model]) -> dict[str, Model]:
    from fxmend.lowering.worker.wire import dynamic_shapes_of

    return {name: with_java_types(m, dynamic_shapes_of(m.program)) for name, m in models.items()}


def _lower_export(export: Export, settings: Settings) -> Lowered:
    from fxmend.lowering.driver import lower_models
    from fxmend.lowering.size_limit import within_size

    constants = {**export.constants, **settings.constant_methods}
    settings = settings.model_copy(update={"constant_methods": constants})
    lowered = within_size(functools.partial(lower_models, export.methods), settings)
    report = lowered.report.model_copy(update={"notes": (*lowered.report.notes, *export.notes)})
    return dataclasses.replace(lowered, report=report)


def _captured(target: Target, model: Any, *given: Any) -> dict[str, Model]:
    if isinstance(model, LanguageModel):
        return dict(_exported(target, model, *given).methods)
    return capture_methods(model, *given)


def _exported(target: Target, model: LanguageModel, *given: Any) -> Export:
    if any(argument is not None for argument in given):
        raise InputError(
            "A LanguageModel has its own inputs and samples. Name the target by keyword."
        )
    return model.export(target)


def _prepare(target: Target) -> None:
    """Check the toolchain, and let the worker warm up while the model is exported."""
    from fxmend.lowering.backends.backend import backend_of
    from fxmend.lowering.worker.client import start

    backend_of(target).require_toolchain()
    start()
