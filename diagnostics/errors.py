"""The errors that fxmend raises."""

from __future__ import annotations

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


def summarize(error: BaseException) -> str:
    """An exception as one line, for use inside a message."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0].strip()[:300]}" if lines else type(error).__name__
