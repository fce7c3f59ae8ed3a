"""`fxmend inspect`: what a `.pte` file holds."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fxmend.cli.text_or_json import Format, FormatOption


def inspect(
    program: Annotated[Path, typer.Argument(metavar="MODEL.pte", help="An ExecuTorch program.")],
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Show a program's methods, inputs, outputs, delegates, CPU kernels and planned memory."""
    from fxmend.runtime import read_pte
    from fxmend.runtime.pte.render import render

    contents = read_pte(program)
    if output_format is Format.JSON:
        typer.echo(json.dumps(contents.model_dump(), indent=2))
    else:
        typer.echo(render(contents))
