"""A runner as an executor."""

from __future__ import annotations

import math
import re
import signal
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxmend.diagnostics import InputError, ToolchainError
from fxmend.lowering.devices.dialects import PROGRAM, RESULTS, Dialect, input_name, output_name
from fxmend.lowering.devices.place import Ended, Place
from fxmend.lowering.toolchain.unfit import UnfitToolchain
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.graph.capture import log
from fxmend.runtime.pte.contents import Method, Value
from fxmend.runtime.pte.reader import read_pte
from fxmend.runtime.session import Calls

_NUMBERS = {"int": "<q", "float": "<d", "bool": "?"}
_CANNOT_START = (126, 127)
_LEAVE_IT_OUT = "Leave the device out, to execute on ExecuTorch's Python runtime."


@dataclass(frozen=True)
class Runner:
    place: Place
    dialect: Dialect
    why_not: str | None = None
    times: dict[tuple[int, str], float] = field(default_factory=dict)

    @property
    def description(self) -> str:
        return self.place.description

    def open(self, buffer: bytes, seconds: float, has_state: bool = True) -> RunnerSession:
        return RunnerSession(self, buffer, seconds, has_state)

    def run(self, buffer: bytes, calls: Calls, seconds: float) -> list[list[Any]]:
        session = self.open(buffer, seconds)
        try:
            for method, inputs in calls:
                session.add(method, inputs)
            methods = dict.fromkeys(method for method, _ in calls)
            results = {method: iter(session.execute(method)) for method in methods}
            return [next(results[method]) for method, _ in calls]
        finally:
            session.close()

    def milliseconds(self, buffer: bytes, method: str) -> float | None:
        return self.times.get((hash(buffer), method))


class RunnerSession:
    """A runner keeps nothing once it ends, so with state each call repeats those before it."""

    def __init__(self, runner: Runner, buffer: bytes, seconds: float, has_state: bool) -> None:
        self.runner, self.key, self.seconds, self.has_state = (
            runner,
            hash(buffer),
            seconds,
            has_state,
        )
        file = read_pte(buffer)
        self.methods = {method.name: method for method in file.methods}
        self.history: dict[str, list[list[bytes]]] = {}
        self.folder = runner.place.folder_for(file)
        try:
            self.folder.put({PROGRAM: buffer})
        except BaseException:
            self.close()
            raise

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        if not self.has_state:
            self.reset()
        self.add(method, inputs)
        return self.execute(method)[-1]

    def reset(self) -> None:
        self.history.clear()

    def close(self) -> None:
        self.folder.close()

    def add(self, name: str, inputs: Sequence[Any]) -> None:
        method = self.methods[name]
        if method.arenas > 1 and any(self.methods[n].arenas > 1 for n in self.history if n != name):
            raise InputError(
                f"A runner loads one method, and {name} shares its state with another. "
                + _LEAVE_IT_OUT
            )
        takes = self.runner.dialect.kinds
        unfit = [each for each in method.inputs if each.kind not in takes]
        unfit += [each for each in method.outputs if each.kind not in ("tensor", "none")]
        if unfit:
            raise InputError(
                f"The runner has no file for {name}'s {unfit[0].kind}. {_LEAVE_IT_OUT}"
            )
        self.history.setdefault(name, []).append(list(map(_raw, inputs, method.inputs)))

    def execute(self, name: str) -> list[list[Any]]:
        """The results of the method's calls so far."""
        method, calls, dialect = self.methods[name], self.history[name], self.runner.dialect
        files = {
            input_name(n, i): raw for n, call in enumerate(calls) for i, raw in enumerate(call)
        }
        if files:
            self.folder.put(files)
        seconds = self.seconds * len(calls)
        try:
            ended = self.folder.run(dialect.script(self.folder.runner, method, len(calls)), seconds)
        except TimeoutError:
            raise Failure(
                "execute", "hang", f"the runner gave no answer in {seconds:g} s"
            ) from None
        log.debug(ended.log)
        if ended.status:
            raise _error_of(ended)
        results = self.folder.get(RESULTS)
        outputs = [
            [
                _value(results.get(output_name(n, i)), v, method)
                for i, v in enumerate(method.outputs)
            ]
            for n in range(len(calls))
        ]
        if (time := dialect.milliseconds(ended.log, results)) is not None:
            times = self.runner.times
            times[self.key, name] = min(time, times.get((self.key, name), math.inf))
        return outputs


def _raw(value: Any, wanted: Value) -> bytes:
    if not isinstance(value, Tensor):
        return b"" if value is None else struct.pack(_NUMBERS[wanted.kind], value)
    if tuple(value.shape) != wanted.shape:
        raise InputError(
            f"A runner takes an input only at its largest size, {list(wanted.shape or ())}, and"
            f" this one is {list(value.shape)}. Lower with buckets. Or: {_LEAVE_IT_OUT}"
        )
    laid_out = value.detach().permute(wanted.axes_in_memory).contiguous()
    return laid_out.reshape(-1).view(torch.uint8).numpy().tobytes()


def _value(raw: bytes | None, given: Value, method: Method) -> Tensor | None:
    if given.shape is None:
        return None
    sizes = [given.shape[axis] for axis in given.axes_in_memory]
    value = torch.empty(sizes, dtype=getattr(torch, str(given.dtype)))
    if raw is not None and len(raw) != value.nbytes and given.dynamic:
        raise InputError(
            f"A runner does not tell the shape of {method.name}'s output. {_LEAVE_IT_OUT}"
        )
    if raw is None or len(raw) != value.nbytes:
        raise ToolchainError(
            f"The runner wrote {len(raw or b''):,} bytes of an output of {value.nbytes:,}."
            " Its disk may be full, or it is not one of ExecuTorch's two runners."
        )
    value.reshape(-1).view(torch.uint8).numpy().data[:] = raw
    return value.permute([given.axes_in_memory.index(axis) for axis in range(value.dim())])


def _error_of(ended: Ended) -> Exception:
    lines = [line.strip()[:300] for line in ended.log.splitlines() if line.strip()]

    def unfit(problem: str, remedy: str) -> Exception:
        return UnfitToolchain(problem, remedy, "\n".join(lines[-4:]))

    if backend := re.search(r"Backend (\w+) is not registered", ended.log):
        return unfit(f"The runner has no {backend[1]}.", "Build it with that backend.")
    if "No space left" in ended.log:
        return unfit("The runner's disk is full.", "Free some room on it.")
    if ended.status in _CANNOT_START or re.search("CANNOT LINK|unknown command line", ended.log):
        remedy = "Give an executor_runner or qnn_executor_runner that was built for that machine."
        return unfit("The runner does not start.", remedy)
    number = ended.status - 128
    cause = signal.Signals(number).name if 0 < number < 32 else f"exit status {ended.status}"
    said = next((line for line in lines if re.match(r"[EF] \d|what\(\)", line)), None)
    said = said and re.sub(r"^[EF] \S+ \S+\] |^what\(\):\s*", "", said)
    message = said or f"the runner died ({cause})"
    return Failure("execute", "exception" if said else "abort", message, log=ended.log)
