"""The `fxmend` command. Nothing imports torch until the arguments have been checked."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
from typing import Annotated

import typer

from fxmend.cli.diagnose import diagnose
from fxmend.cli.doctor import doctor
from fxmend.cli.explain import explain
from fxmend.cli.fuzz import fuzz
from fxmend.cli.inspect import inspect
from fxmend.cli.lower import lower
from fxmend.cli.reduce import reduce
from fxmend.cli.repair import repair
from fxmend.cli.rules import rules
from fxmend.cli.run import run
from fxmend.cli.terminal import errors_as_messages
from fxmend.cli.verify import verify

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    diagnose,
    repair,
    lower,
    verify,
    run,
    inspect,
    explain,
    rules,
    doctor,
    reduce,
    fuzz,
):
    app.command()(errors_as_messages(command))


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fxmend {importlib.metadata.version('fxmend')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Check, repair, lower and verify PyTorch models for ExecuTorch.

    Exit status: 0 done; 1 a crash or wrong result stands; 2 bad call or input.
    """


def main() -> None:
    # Results get a descriptor of their own. What a model's native code, its child processes or
    # its exit handlers print then goes to standard error, and cannot corrupt a report.
    results = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8", errors="backslashreplace")
    os.dup2(2, 1)
    with contextlib.redirect_stdout(results):
        app(prog_name="fxmend")
