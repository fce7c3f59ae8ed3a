"""`fxmend reduce`."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

import fxmend
from fxmend.cli import options
from fxmend.cli.model_files import ModelFiles
from fxmend.cli.paths import check_outputs
from fxmend.cli.reporter import Reporter
from fxmend.cli.settings import ProjectSettings
from fxmend.cli.terminal import tell, working
from fxmend.diagnostics import Target


def reduce(
    model: options.Model,
    target: options.OneTarget,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The script to write.")],
    inputs: options.Inputs = None,
    calibration: options.Calibration = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    budget: options.Budget = 600.0,
    verbose: options.Verbose = False,
) -> None:
    """Shrink a failing model to a script that is fit for a bug report."""
    parsed = Target.parse(target)
    settings = ProjectSettings.gather(select, ignore)
    files = ModelFiles.check(model, inputs, calibration)
    check_outputs(output, reads=files.paths)
    with Reporter().publishing_failures(), working(verbose) as progress:
        reproducer = fxmend.reduce(
            **files.load(),
            target=parsed,
            select=settings.select,
            ignore=settings.ignore,
            budget=budget,
            progress=progress,
        )
        reproducer.save(output)
    echo(reproducer.summary)
    tell("wrote", str(output))
