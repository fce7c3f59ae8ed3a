"""Standard error: messages, progress and the log."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import typer
from rich.console import Console
from rich.text import Text

from fxmend.diagnostics import FxmendError, InputError
from fxmend.diagnostics.progress import progress_bar

log = logging.getLogger("fxmend")


def tell(heading: str, message: str, style: str = "bold") -> None:
    Console(stderr=True).print(Text.assemble((heading, style), ": ", message), soft_wrap=True)


def errors_as_messages(command: Callable[..., None]) -> Callable[..., None]:
    """Make an `FxmendError` end `command` with one message and its exit status."""

    @functools.wraps(command)
    def guarded(*args: object, **kwargs: object) -> None:
        try:
            _require_working_folder()
            command(*args, **kwargs)
        except FxmendError as error:
            tell("error", str(error), "bold red")
            raise typer.Exit(error.exit_status) from None

    return guarded


def _require_working_folder() -> None:
    try:
        Path.cwd()
    except FileNotFoundError:
        raise InputError("The working folder was deleted. Change to one that exists.") from None


@contextlib.contextmanager
def working(verbose: bool) -> Iterator[Callable[[str], None]]:
    """Surround the long work. Yields a function that shows its progress, on a terminal only."""
    # Standard output is for results, so what the user's own code prints goes beside the progress.
    with (
        progress_bar() as progress,
        contextlib.redirect_stdout(sys.stderr),
        _log_shown() if verbose else contextlib.nullcontext(),
    ):
        yield progress


@contextlib.contextmanager
def _log_shown() -> Iterator[None]:
    handler, level = logging.StreamHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        yield
    except FxmendError as error:
        if error.__cause__ is not None:
            log.debug("The cause of the error below:", exc_info=error.__cause__)
        raise
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
