"""`fxmend doctor`: whether this machine can lower a model."""

from typing import Annotated

import typer

from fxmend.cli.options import TARGET_HELP
from fxmend.cli.terminal import working
from fxmend.cli.text_or_json import Format, FormatOption
from fxmend.diagnostics import Target


def doctor(
    target: Annotated[
        str | None, typer.Option("--target", "-t", metavar="TARGET", help=TARGET_HELP)
    ] = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Check ExecuTorch, flatc and QNN by using them, and give the remedy for what fails."""
    chosen = None if target is None else Target.parse(target)
    with working(verbose=False) as progress:
        from fxmend.troubleshooting.doctor.examine import examine

        checkup = examine(chosen, progress)
    typer.echo(checkup.model_dump_json(indent=2) if output_format is Format.JSON else str(checkup))
    raise typer.Exit(0 if checkup.healthy else 1)
