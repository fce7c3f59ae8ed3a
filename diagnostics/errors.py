"""The errors that fxmend raises."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxmend.diagnostics.report import Report


class FxmendError(Exception):
    """The call could not deliver its result. `report` holds what was learnt on the way."""

    exit_status = 1

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class InputError(FxmendError):
    """The call, or what it was given, is at fault. The message names the cause and the way out."""

    exit_status = 2


class ToolchainError(FxmendError):
    """ExecuTorch, QNN or flatc is missing or unfit, so no model would lower."""

    exit_status = 2


@contextlib.contextmanager
def only_own_errors() -> Iterator[None]:
    """At the public surface: whatever else goes wrong is an `FxmendError` too."""
    try:
        yield
    except FxmendError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise FxmendError(
            f"An unexpected error at {frame.filename}:{frame.lineno}: {summarize(error)}\n"
            "Unless that code is yours, this is a bug in fxmend. Report it with the traceback."
        ) from error


def summarize(error: BaseException) -> str:
    """An exception as one line, for use inside a message."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0].strip()[:300]}" if lines else type(error).__name__
