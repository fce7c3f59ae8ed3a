"""`fxmend explain`: the cause and the remedy of the errors in a log."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from fxmend.cli.text_or_json import Format, FormatOption


def explain(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="CODE|LOGFILE", help="A rule, an error log, or - for standard input."
        ),
    ],
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Name the cause and the remedy of the errors in a log, root cause first; or explain a rule."""
    if re.fullmatch(r"[A-Za-z]{3}\d{3}", subject) and not Path(subject).exists():
        from fxmend._manual import entry_of

        entry = entry_of(subject)
        as_json = output_format is Format.JSON
        return typer.echo(entry.model_dump_json(indent=2) if as_json else entry.page())
    from fxmend.diagnostics.logs import explain_log
    from fxmend.diagnostics.render import logs as render_logs

    explanations = explain_log(log := _read_log(subject))
    if output_format is Format.JSON:
        typer.echo(json.dumps([each.model_dump() for each in explanations], indent=2))
    else:
        typer.echo(render_logs.render(explanations, log))


def _read_log(name: str) -> str:
    from fxmend.diagnostics import InputError
    from fxmend.diagnostics.logs import MAX_LOG_SIZE, check_log_size

    try:
        with typer.get_binary_stream("stdin") if name == "-" else Path(name).open("rb") as file:
            content = file.read(MAX_LOG_SIZE + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read {name}: {error.strerror}. Name a log file, or - for standard input."
        ) from None
    check_log_size(len(content))
    if not content:
        raise InputError("The log is empty. Errors go to standard error: capture it with 2>&1.")
    return content.decode(errors="replace")
