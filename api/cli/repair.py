"""`fxmend repair`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import fxmend
from fxmend.cli import options
from fxmend.cli.model_files import ModelFiles
from fxmend.cli.paths import check_outputs
from fxmend.cli.reporter import Reporter
from fxmend.cli.settings import ProjectSettings
from fxmend.cli.terminal import tell, working
from fxmend.diagnostics import Target


def repair(
    model: options.Model,
    target: options.OneTarget,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .pt2 to write.")],
    report: options.ReportFile = None,
    format: options.ReportFormat = None,
    inputs: options.Inputs = None,
    calibration: options.Calibration = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    fail_on: options.FailOn = None,
    verbose: options.Verbose = False,
) -> None:
    """Rewrite the model so that ExecuTorch's own passes succeed."""
    parsed = Target.parse(target)
    settings = ProjectSettings.gather(select, ignore, fail_on)
    files = ModelFiles.check(model, inputs, calibration)
    check_outputs(output, report, reads=files.paths)
    reporter = Reporter(format, report, files.paths)
    with reporter.publishing_failures(), working(verbose) as progress:
        from fxmend.cli.pt2 import save_pt2

        arguments = files.load()
        progress("repairing")
        repaired = fxmend.repair(
            **arguments, target=parsed, select=settings.select, ignore=settings.ignore
        )
        save_pt2(repaired.program, output)
    reporter.publish(repaired.report)
    tell("wrote", str(output))
    settings.enforce(repaired.report)
