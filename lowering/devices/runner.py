"""A runner as an executor."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fxmend.diagnostics import InputError, ToolchainError
from fxmend.lowering.devices.place import Ended, Files, Place
from fxmend.lowering.toolchain.unfit import UnfitToolchain
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.graph.capture import log
from fxmend.runtime import raw
from fxmend.runtime.dialects import (
    PROGRAM,
    RESULTS,
    WEIGHTS,
    Dialect,
    RunnerJob,
    input_name,
    output_name,
)
from fxmend.runtime.pte.reader import read_pte
from fxmend.runtime.pte.weights import WithWeights
from fxmend.runtime.session import Calls

_CANNOT_START, _TIMING_SECONDS = (126, 127), 600
_SINCE = {"method_name": "1.3", "server_mode": "1.4"}
_LEAVE_IT_OUT = "Leave the device out, to execute on ExecuTorch's Python runtime."


@dataclass(frozen=True)
class DeviceRunner:
    place: Place
    dialect: Dialect
    why_not: str | None = None
    first_calls: dict[tuple[int, str], Sequence[Any]] = field(default_factory=dict)
    """For each program and method, inputs that it can be timed on."""

    @property
    def description(self) -> str:
        return self.place.description

    def open(self, buffer: bytes, seconds: float, has_state: bool = True) -> RunnerSession:
        return RunnerSession(self, buffer, seconds, has_state)

    def run(self, buffer: bytes, calls: Calls, seconds: float) -> list[list[Any]]:
        with contextlib.closing(self.open(buffer, seconds)) as session:
            for method, inputs in calls:
                session.add(method, inputs)
            results = {method: iter(session.execute(method)) for method in session.history}
            return [next(results[method]) for method, _ in calls]

    def milliseconds(self, buffer: bytes, method: str) -> float | None:
        if (inputs := self.first_calls.get((hash(buffer), method))) is None:
            return None
        session = self.open(buffer, _TIMING_SECONDS)
        # Repeated calls may pass the end of a cache, and an old runner lacks the flag.
        with contextlib.closing(session), contextlib.suppress(Failure, ToolchainError):
            session.add(method, inputs)
            return self.dialect.milliseconds(*session.start(method, is_timed=True))
        return None


class RunnerSession:
    """A runner keeps nothing once it ends, so with state each call repeats those before it."""

    def __init__(
        self, runner: DeviceRunner, buffer: bytes, seconds: float, has_state: bool
    ) -> None:
        self.runner, self.key = runner, hash(buffer)
        self.seconds, self.has_state = seconds, has_state
        self.has_weights, file = isinstance(buffer, WithWeights), read_pte(buffer)
        if self.has_weights and runner.dialect.is_qnn:
            raise InputError(f"QNN's runner takes no .ptd file. {_LEAVE_IT_OUT}")
        self.methods = {method.name: method for method in file.methods}
        self.history: dict[str, list[Sequence[Any]]] = {}
        self.folder = runner.place.folder_for(file)
        try:
            weights = {WEIGHTS: buffer.weights} if isinstance(buffer, WithWeights) else {}
            self.folder.put({PROGRAM: buffer, **weights})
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
        method, dialect = self.methods[name], self.runner.dialect
        if method.arenas > 1 and any(self.methods[n].arenas > 1 for n in self.history if n != name):
            raise InputError(
                f"A runner loads one method, and {name} shares its state with another. "
                + _LEAVE_IT_OUT
            )
        gives = ("tensor",) if dialect.is_qnn else ("tensor", "none")
        unfit = [each for each in method.inputs if each.kind not in dialect.kinds]
        if unfit := unfit + [each for each in method.outputs if each.kind not in gives]:
            raise InputError(
                f"The runner has no file for {name}'s {unfit[0].kind}. {_LEAVE_IT_OUT}"
            )
        calls, shapes = self.history.setdefault(name, []), raw.smaller_shapes(inputs, method)
        if shapes and not dialect.is_qnn:
            largest = [list(each.shape) for each in method.inputs if each.shape]
            raise InputError(
                f"executor_runner takes an input only at its largest size, {largest[0]}. Lower with"
                f" buckets, or use qnn_executor_runner. Or: {_LEAVE_IT_OUT}"
            )
        if calls and shapes != raw.smaller_shapes(calls[0], method):
            raise InputError(f"A runner takes one size for all calls in a row. {_LEAVE_IT_OUT}")
        calls.append(tree_map_only(Tensor, torch.clone, list(inputs)))
        self.runner.first_calls.setdefault((self.key, name), calls[-1])

    def execute(self, name: str) -> list[list[Any]]:
        """The results of the method's calls so far."""
        method, (_, files) = self.methods[name], self.start(name)
        places = range(len(method.outputs))
        return [
            raw.outputs([files.get(output_name(n, i)) for i in places], inputs, method)
            for n, inputs in enumerate(self.history[name])
        ]

    def start(self, name: str, is_timed: bool = False) -> tuple[str, Files]:
        """Have the runner make the method's calls so far, and give its log and its files."""
        method, calls = self.methods[name], self.history[name]
        files = {
            input_name(n, i): raw.encoded(*pair)
            for n, call in enumerate(calls)
            for i, pair in enumerate(zip(call, method.inputs, strict=True))
        }
        if files:
            self.folder.put(files)
        shapes, seconds = raw.smaller_shapes(calls[0], method), self.seconds * len(calls)
        job = RunnerJob(self.folder.runner, method, len(calls), shapes, self.has_weights, is_timed)
        try:
            ended = self.folder.run(self.runner.dialect.script(job), seconds)
        except TimeoutError:
            message = f"the runner gave no answer in {seconds:g} s"
            raise Failure("execute", "hang", message) from None
        log.debug(ended.log)
        if ended.status:
            raise _error_of(ended)
        return ended.log, self.folder.get(RESULTS)


def _error_of(ended: Ended) -> Exception:
    lines = [line.strip()[:300] for line in ended.log.splitlines() if line.strip()]

    def unfit(problem: str, remedy: str) -> Exception:
        return UnfitToolchain(problem, remedy, "\n".join(lines[-4:]))

    if backend := re.search(r"Backend (\w+) is not registered", ended.log):
        return unfit(f"The runner has no {backend[1]}.", "Build it with that backend.")
    if "No space left" in ended.log:
        return unfit("The runner's disk is full.", "Free some room on it.")
    if flag := re.search(r"unknown command line flag '(\w+)'", ended.log):
        newer = f"ExecuTorch {_SINCE[flag[1]]} or later" if flag[1] in _SINCE else "a newer release"
        return unfit(f"The runner is too old: it lacks --{flag[1]}.", f"Build that of {newer}.")
    if ended.status in _CANNOT_START or "CANNOT LINK" in ended.log:
        remedy = "Give an executor_runner or qnn_executor_runner that was built for that machine."
        return unfit("The runner does not start.", remedy)
    number = ended.status - 128
    cause = signal.Signals(number).name if 0 < number < 32 else f"exit status {ended.status}"
    said = next((line for line in lines if re.match(r"[EF] \d|what\(\)", line)), None)
    said = said and re.sub(r"^[EF] \S+ \S+\] |^what\(\):\s*", "", said)
    message = said or f"the runner died ({cause})"
    return Failure("execute", "exception" if said else "abort", message, log=ended.log)
