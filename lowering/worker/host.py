"""The executor of this machine: ExecuTorch's runtime, in a worker that the session holds."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from fxmend.lowering.worker.client import lease, retried
from fxmend.lowering.worker.failure import Stage
from fxmend.lowering.worker.operators import Kernels, kernels_for
from fxmend.runtime.pte.reader import read_pte
from fxmend.runtime.session import Calls, RuntimeSession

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
        self.worker, self.seconds = lease(), seconds
        self.worker.run(_Load(buffer, kernels), seconds)

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        return self.worker.run(_Ask("call", (method, inputs)), self.seconds)

    def call_each(self, calls: Calls) -> list[list[Any]]:
        """One message for many calls, since a small call takes less time than its message."""
        batches = (calls[at : at + _BATCH] for at in range(0, len(calls), _BATCH))
        jobs = ((_CallEach(batch), self.seconds * len(batch)) for batch in batches)
        return [results for job in jobs for results in self.worker.run(*job)]

    def time(self, method: str, inputs: Sequence[Any]) -> float:
        return float(self.worker.run(_Ask("time", (method, inputs)), 2 * self.seconds))

    def reset(self) -> None:
        self.worker.run(_Ask("reset"), self.seconds)

    def close(self) -> None:
        if not self.worker.jobs.closed:
            self.worker.run(_Load(None), self.seconds)
            self.worker.release()


@dataclass(frozen=True)
class _Load:
    stage: ClassVar[Stage] = "execute"
    buffer: bytes | None
    kernels: Kernels | None = None

    def run(self) -> None:
        if self.kernels:
            self.kernels.load()
        while _loaded:
            _loaded.pop().close()
        _loaded.extend([RuntimeSession(self.buffer)] if self.buffer else [])


@dataclass(frozen=True)
class _CallEach:
    stage: ClassVar[Stage] = "execute"
    calls: Calls

    def run(self) -> list[list[Any]]:
        return [_loaded[0].call(*call) for call in self.calls]


@dataclass(frozen=True)
class _Ask:
    stage: ClassVar[Stage] = "execute"
    what: str
    arguments: tuple[Any, ...] = ()

    def run(self) -> Any:
        return getattr(_loaded[0], self.what)(*self.arguments)
