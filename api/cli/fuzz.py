"""`fxmend fuzz`."""

from pathlib import Path
from typing import Annotated, get_args

import typer
from typer import Option

from fxmend.cli import options
from fxmend.cli.terminal import tell, working
from fxmend.cli.text_or_json import Format, FormatOption
from fxmend.diagnostics import Target


def fuzz(
    target: options.OneTarget,
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same models.")] = 0,
    count: Annotated[int, Option(metavar="N", min=1, help="How many models to try.")] = 100,
    start: Annotated[int, Option(metavar="N", min=0, help="The first model's index.")] = 0,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FOLDER", help="For results and reproducers.")
    ] = Path("fuzz"),
    operators: Annotated[
        list[str] | None, Option(metavar="NAMES", help="Draw only these, as in conv2d,softmax.")
    ] = None,
    max_operators: Annotated[int, Option(metavar="N", min=1, help="In one model.")] = 6,
    corners: Annotated[
        bool, Option("--corners", help="Make odd ranks and sizes as likely as usual ones.")
    ] = False,
    kinds: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="Draw only these of static, dynamic, state and stream."),
    ] = None,
    lower: Annotated[bool, Option(help="Check `lower` too, and not only `diagnose`.")] = True,
    format: FormatOption = Format.TEXT,
    device: options.Device = None,
    runner: options.Runner = None,
    verbose: options.Verbose = False,
) -> None:
    """Hold diagnose and lower against unmodified ExecuTorch on random models."""
    parsed = Target.parse(target)
    with working(verbose) as progress:
        from fxmend.testing.campaign import run_campaign
        from fxmend.testing.drawing import Space
        from fxmend.testing.recipe import Kind
        from fxmend.testing.verdict import FuzzVerdict

        def show(verdict: FuzzVerdict) -> None:
            for miss in verdict.misses:
                tell(f"model {verdict.index}", f"{miss.check}: {miss.cause}")
            progress(f"{verdict.index - start + 1} of {count} models")

        names = options.split(operators) if operators else None
        every_kind = get_args(Kind) if lower else ["static"]
        drawn = options.split(kinds) if kinds else every_kind
        space = Space.of(names, 1, max_operators, corners=corners, kinds=drawn)
        indices, where = range(start, start + count), {"device": device, "runner": runner}
        totals = run_campaign(parsed, space, seed, indices, output, lower, show, **where)
    typer.echo(totals.model_dump_json(indent=2) if format is Format.JSON else totals)
    if not totals.ok:
        raise typer.Exit(1)
