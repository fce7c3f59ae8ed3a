"""The errors that fxmend raises."""

from __future__ import annotations

import contextlib
import difflib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ParamSpec, TypeVar

if TYPE_CHECKING:
    from fxmend.diagnostics.report import Report

P = ParamSpec("P")
T = TypeVar("T")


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


def only_own_errors(function: Callable[P, T]) -> Callable[P, T]:
    """Make a public function raise only `FxmendError`s, and an `InputError` for a bad call."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            unknown = next((name for name in kwargs if name not in signature.parameters), "")
            near = difflib.get_close_matches(unknown, signature.parameters, n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise InputError(f"{function.__name__}: {error}.{hint}") from None
        with as_own_error():
            return function(*args, **kwargs)

    return guarded


@contextlib.contextmanager
def as_own_error() -> Iterator[None]:
    """Turn whatever else goes wrong into an `FxmendError` that names the place."""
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
