"""`fxmend lower`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import fxmend
from fxmend.cli import options
from fxmend.cli.model_files import ModelFiles
from fxmend.cli.paths import check_outputs, runners
from fxmend.cli.reporter import Reporter
from fxmend.cli.settings import ProjectSettings
from fxmend.cli.terminal import tell, working
from fxmend.diagnostics import Target
from fxmend.diagnostics.recipe import Recipe


def lower(
    model: options.Model,
    target: options.OneTarget,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .pte to write.")],
    report: options.ReportFile = None,
    format: options.ReportFormat = None,
    inputs: options.Inputs = None,
    calibration: options.Calibration = None,
    validation: options.Validation = None,
    strict: Annotated[bool, Option("--strict", help="Refuse any CPU fallback.")] = False,
    verify: Annotated[bool, Option(help="Execute the program and compare its outputs.")] = True,
    tolerance: options.Tolerance = None,
    metric: options.Metric = None,
    floor: options.Floor = None,
    mixed_precision: Annotated[
        bool, Option(help="Give tensors more bits where the answers need them.")
    ] = True,
    max_bytes: Annotated[
        int | None, Option(metavar="N", min=1, help="Make the most accurate program of this size.")
    ] = None,
    recipe: Annotated[
        Path | None, Option(metavar="FILE", help="Replay this recipe, with no search.")
    ] = None,
    save_recipe: Annotated[
        Path | None, Option(metavar="FILE", help="Write every decision here, as JSON.")
    ] = None,
    quantized_io: Annotated[
        bool, Option("--quantized-io", help="Take and give integer codes in place of floats.")
    ] = False,
    java_types: options.JavaTypes = False,
    external_weights: Annotated[
        bool, Option("--external-weights", help="Write the weights to a .ptd beside the program.")
    ] = False,
    base_weights: Annotated[
        Path | None, Option(metavar="FILE", help="Take the weights that this .ptd holds from it.")
    ] = None,
    buckets: options.Buckets = None,
    padding: options.Padding = None,
    constant: Annotated[
        list[str] | None, Option(metavar="NAME=JSON", help="Add a constant method.")
    ] = None,
    share_weights: Annotated[
        bool, Option("--share-weights", help="On QNN, store the methods' weights once.")
    ] = False,
    state_as_io: Annotated[
        bool, Option("--state-as-io", help="Pass the methods' shared state in and out.")
    ] = False,
    max_context_bytes: Annotated[
        int | None, Option(metavar="N", min=1, help="On QNN, the most weights in one context.")
    ] = None,
    keep_float: Annotated[
        list[str] | None, Option(metavar="MODULES", help="Do not quantize these modules.")
    ] = None,
    keep_on_cpu: Annotated[
        list[str] | None, Option(metavar="MODULES", help="Do not delegate these modules.")
    ] = None,
    xnnpack_fallback: Annotated[
        bool, Option("--xnnpack-fallback", help="Send what the backend leaves to XNNPACK.")
    ] = False,
    min_partition_operators: Annotated[
        int, Option(metavar="N", min=0, help="Give smaller partitions back to the CPU.")
    ] = 0,
    select: options.Select = None,
    ignore: options.Ignore = None,
    fail_on: options.FailOn = None,
    budget: options.Budget = 600.0,
    timeout: options.Timeout = None,
    device: options.Device = None,
    runner: options.Runner = None,
    app_qnn: options.AppQnn = None,
    verbose: options.Verbose = False,
) -> None:
    """Repair, lower, execute and compare the model, and write the program."""
    parsed = Target.parse(target)
    settings = ProjectSettings.gather(select, ignore, fail_on)
    files = ModelFiles.check(model, inputs, calibration, validation, metric, floor)
    sizes, constants = options.bucketing(buckets, padding), options.named(constant or [])
    reads = [*files.paths, base_weights, *runners(device, runner)]
    weights = output.with_suffix(".ptd") if external_weights and not base_weights else None
    check_outputs(output, weights, report, save_recipe, reads=reads)
    # Only a recipe may take the place of the one that is replayed.
    check_outputs(output, report, reads=[recipe])
    replayed = Recipe.read(recipe).model_dump() if recipe else None
    reporter = Reporter(format, report, files.paths)
    with reporter.publishing_failures(), working(verbose) as progress:
        lowered = fxmend.lower(
            **files.load(),
            target=parsed,
            select=settings.select,
            ignore=settings.ignore,
            verify=verify,
            strict=strict,
            tolerance=tolerance,
            mixed_precision=mixed_precision,
            max_bytes=max_bytes,
            recipe=replayed,
            quantized_io=quantized_io,
            java_types=java_types,
            external_weights=external_weights,
            base_weights=base_weights,
            **sizes,
            constant_methods=constants,
            share_weights=share_weights,
            state_as_io=state_as_io,
            max_context_bytes=max_context_bytes,
            keep_float=options.split(keep_float or []),
            keep_on_cpu=options.split(keep_on_cpu or []),
            xnnpack_fallback=xnnpack_fallback,
            min_partition_operators=min_partition_operators,
            budget=budget,
            timeout=timeout,
            device=device,
            runner=runner,
            app_qnn=app_qnn,
            progress=progress,
        )
        beside = lowered.files_beside(output)
        check_outputs(report, save_recipe, *beside, reads=files.paths)
        lowered.save(output)
        if save_recipe:
            lowered.save_recipe(save_recipe)
    reporter.publish(lowered.report)
    for path in filter(None, (output, *beside, save_recipe)):
        tell("wrote", str(path))
    settings.enforce(lowered.report)
