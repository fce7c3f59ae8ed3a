"""`fxmend inspect`: what a `.pte` file holds."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fxmend.cli.options import Weights
from fxmend.cli.text_or_json import Format, FormatOption


def inspect(
    program: Annotated[
        Path, typer.Argument(metavar="MODEL.pte", help="An ExecuTorch program, or a .ptd file.")
    ],
    output_format: FormatOption = Format.TEXT,
    weights: Weights = None,
) -> None:
    """Show a program's methods, delegates, kernels and memory, and what an app must ship."""
    from fxmend.runtime import read_pte
    from fxmend.runtime.pte.needs import needs_of
    from fxmend.runtime.pte.render import render, render_weights
    from fxmend.runtime.pte.weights import is_weights_file, read_weights, weights_for

    as_json = output_format is Format.JSON
    if is_weights_file(program):
        sizes = {key: len(weight.data) for key, weight in read_weights(program).items()}
        return typer.echo(
            json.dumps({"tensors": sizes}, indent=2) if as_json else render_weights(sizes)
        )
    contents = read_pte(program)
    if weights:
        weights_for(contents, program, weights)  # raises if they lack a tensor
    if as_json:
        app = {"app": needs_of(contents).model_dump()}
        return typer.echo(json.dumps(contents.model_dump() | app, indent=2))
    typer.echo(render(contents))
    if weights:
        typer.echo(f"\nAll its external weights are in {', '.join(map(str, weights))}.")
