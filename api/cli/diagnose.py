"""`fxmend diagnose`."""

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
from fxmend.diagnostics.baseline import Baseline


def diagnose(
    model: options.Model,
    target: Annotated[
        list[str],
        Option("--target", "-t", metavar="TARGET", help=f"{options.TARGET_HELP} Repeat for more."),
    ],
    deep: Annotated[
        bool, Option("--deep", help="Also lower, execute and compare, to find unknown faults.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write the report here.")
    ] = None,
    format: options.ReportFormat = None,
    inputs: options.Inputs = None,
    calibration: options.Calibration = None,
    buckets: options.Buckets = None,
    padding: options.Padding = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    fail_on: options.FailOn = None,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="Fail only on findings that this file lacks.")
    ] = None,
    write_baseline: Annotated[
        Path | None, Option(metavar="FILE", help="Accept all findings, and write them here.")
    ] = None,
    budget: options.Budget = 600.0,
    verbose: options.Verbose = False,
) -> None:
    """List what would crash, compute wrongly or fall back to the CPU."""
    targets = dict.fromkeys(map(Target.parse, target))
    settings = ProjectSettings.gather(select, ignore, fail_on)
    files = ModelFiles.check(model, inputs, calibration)
    sizes = options.bucketing(buckets, padding)
    check_outputs(output, write_baseline, reads=files.paths)
    # Only a baseline may take the place of the old one.
    check_outputs(output, reads=[baseline])
    accepted = Baseline.read(baseline) if baseline and not write_baseline else None
    reporter = Reporter(format, output, files.paths)
    reports = []
    with reporter.publishing_failures(), working(verbose) as progress:
        arguments = files.load()
        for each in targets:
            progress(f"checking {each.name}")
            report = fxmend.diagnose(
                **arguments,
                **sizes,
                target=each,
                select=settings.select,
                ignore=settings.ignore,
                deep=deep,
                budget=budget,
                progress=progress,
            )
            reports.append(report)
    if write_baseline:
        (accepted := Baseline.of(reports)).write(write_baseline)
        tell("wrote", str(write_baseline))
    reports = list(map(accepted.marked, reports)) if accepted else reports
    reporter.publish(*reports)
    settings.enforce(*reports)
