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
    """Show a program's methods, delegates, kernels and memory, and what an app must ship."""
    from fxmend.runtime import read_pte
    from fxmend.runtime.pte.needs import needs_of
    from fxmend.runtime.pte.render import render

    contents = read_pte(program)
    if output_format is Format.JSON:
        typer.echo(
            json.dumps(contents.model_dump() | {"app": needs_of(contents).model_dump()}, indent=2)
        )
    else:
        typer.echo(render(contents))
