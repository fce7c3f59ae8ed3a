"""`fxmend verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fxmend
from fxmend.cli import options
from fxmend.cli.model_files import ModelFiles
from fxmend.cli.paths import check_outputs, runners
from fxmend.cli.reporter import Reporter
from fxmend.cli.settings import ProjectSettings
from fxmend.cli.terminal import working
from fxmend.diagnostics import Target
from fxmend.runtime import read_pte


def verify(
    model: options.Model,
    program: Annotated[Path, Argument(metavar="PROGRAM", help="The .pte that was made of it.")],
    samples: Annotated[
        list[Path] | None,
        Option(
            "--samples",
            "--validation",
            metavar="FILE",
            help=f"Samples to check on: {options.SAMPLES_HELP}",
        ),
    ] = None,
    target: Annotated[
        str | None,
        Option("--target", "-t", metavar="TARGET", help="Needed for a quantized program."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write the report here.")
    ] = None,
    format: options.ReportFormat = None,
    inputs: options.Inputs = None,
    tolerance: options.Tolerance = None,
    metric: options.Metric = None,
    floor: options.Floor = None,
    layers: Annotated[
        bool,
        Option("--layers", help="Compare the tensors inside, and name the first that departs."),
    ] = False,
    state_as_io: Annotated[
        bool, Option("--state-as-io", help="The program passes shared state in and out.")
    ] = False,
    weights: options.Weights = None,
    java_types: options.JavaTypes = False,
    timeout: options.Timeout = None,
    device: options.Device = None,
    runner: options.Runner = None,
    app_qnn: options.AppQnn = None,
    fail_on: options.FailOn = None,
    verbose: options.Verbose = False,
) -> None:
    """Execute a .pte, and compare its answers with the model's."""
    parsed = Target.parse(target) if target else None
    settings = ProjectSettings.gather(None, None, fail_on) if fail_on else ProjectSettings()
    files = ModelFiles.check(model, inputs, None, samples, metric, floor)
    read_pte(program)
    check_outputs(output, reads=[*files.paths, program, *(weights or ()), *runners(device, runner)])
    reporter = Reporter(format, output, files.paths)
    with reporter.publishing_failures(), working(verbose) as progress:
        arguments = files.load()
        progress("executing")
        given = arguments.pop("validation", None)
        report = fxmend.verify(
            **arguments,
            program=program,
            samples=given,
            target=parsed,
            tolerance=tolerance,
            layers=layers,
            state_as_io=state_as_io,
            weights=weights,
            java_types=java_types,
            timeout=timeout,
            device=device,
            runner=runner,
            app_qnn=app_qnn,
        )
    reporter.publish(report)
    settings.enforce(report)
