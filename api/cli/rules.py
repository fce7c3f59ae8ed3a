"""`fxmend rules`: the catalogue."""

import json
from typing import Annotated

import typer

from fxmend.cli.text_or_json import Format, FormatOption


def rules(
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="List only the rules of this target.")
    ] = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """List the rules. `fxmend explain CODE` prints one."""
    from fxmend.diagnostics import Target

    parsed = Target.parse(target) if target else None
    from fxmend._manual import entries

    listed = entries(parsed)
    if output_format is Format.JSON:
        return typer.echo(json.dumps([entry.model_dump(mode="json") for entry in listed], indent=2))
    for entry in listed:
        typer.echo(f"{entry.code}  {entry.effect:<12}  {entry.summary}")
