"""The executor of this machine: ExecuTorch's runtime, in a worker that the session holds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fxmend.lowering.worker.client import Task, lease, retried
from fxmend.lowering.worker.operators import Kernels, kernels_for
from fxmend.lowering.worker.shelf import make_room
from fxmend.runtime.pte.reader import read_pte
from fxmend.runtime.session import Calls, RuntimeSession

T = TypeVar("T")
_BATCH = 64
_loaded: list[RuntimeSession] = []
"""In a worker, the session that it serves."""


@dataclass(frozen=True)
class Host:
    engine: str = "this machine's CPU"

    @property
    def description(self) -> str:
        return f"{self.engine}, not on a device"

    @property
    def why_not(self) -> str | None:
        return None

    def open(self, buffer: bytes, seconds: float, has_state: bool = True) -> HostSession:
        return HostSession(buffer, seconds)

    def run(self, buffer: bytes, calls: Calls, seconds: float) -> list[list[Any]]:
        def once() -> list[list[Any]]:
            with contextlib.closing(self.open(buffer, seconds)) as session:
                return session.call_each(calls)

        return retried(once)

    def milliseconds(self, buffer: bytes, method: str) -> float | None:
        return None  # an emulator's time says nothing of a device's


class HostSession:
    """A `Failure` ends the worker, and with it the session."""

    def __init__(self, buffer: bytes, seconds: float) -> None:
        kernels = kernels_for(read_pte(buffer).calls["cpu_kernels"])
        make_room(len(buffer))
        self.worker, self.seconds = lease(), seconds
        self._ask(_load, buffer, kernels)

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        return self._ask(_call_each, [(method, inputs)])[0]

    def call_each(self, calls: Calls) -> list[list[Any]]:
        """One message for many calls, since a small call takes less time than its message."""
        batches = (calls[at : at + _BATCH] for at in range(0, len(calls), _BATCH))
        return [each for some in batches for each in self._ask(_call_each, some, calls=len(some))]

    def time(self, method: str, inputs: Sequence[Any]) -> float:
        return self._ask(_time, method, inputs, calls=2)

    def reset(self) -> None:
        self._ask(_reset)

    def close(self) -> None:
        if not self.worker.jobs.closed:
            self._ask(_unload)
            self.worker.release()

    def _ask(self, function: Callable[..., T], *arguments: Any, calls: int = 1) -> T:
        return self.worker.run(Task("execute", function, *arguments), self.seconds * calls)


def _load(buffer: bytes, kernels: Kernels) -> None:
    kernels.load()
    _loaded.append(RuntimeSession(buffer))


def _unload() -> None:
    size = len(_loaded[0].buffer)
    _loaded.pop().close()
    make_room(size)


def _call_each(calls: Calls) -> list[list[Any]]:
    return [_loaded[0].call(*call) for call in calls]


def _time(method: str, inputs: Sequence[Any]) -> float:
    return _loaded[0].time(method, inputs)


def _reset() -> None:
    _loaded[0].reset()
