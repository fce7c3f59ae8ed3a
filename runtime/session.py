"""Whatever executes a program, and ExecuTorch's own runtime as the first such thing."""

from __future__ import annotations

import importlib
import operator
import tempfile
import time
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fxmend.diagnostics import InputError
from fxmend.diagnostics.wording import counted
from fxmend.runtime.pte.contents import Method, Value
from fxmend.runtime.pte.reader import read_pte
from fxmend.runtime.pte.weights import WithWeights

Calls = Sequence[tuple[str, Sequence[Any]]]
"""Methods by name, each with its flat inputs."""
_TIMED_CALLS, _TIMED_SECONDS = 10, 0.3


class Session(Protocol):
    """A loaded program, or a model that stands in for one. It keeps its state between calls."""

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        """The inputs that the method wrote to, and then its outputs."""

    def reset(self) -> None: ...

    def close(self) -> None: ...


class Executor(Protocol):
    @property
    def description(self) -> str:
        """Where programs run, to follow the words "executed on"."""

    @property
    def why_not(self) -> str | None:
        """Why it cannot run its backend's programs here, if so."""

    def open(self, buffer: bytes, seconds: float, has_state: bool = True) -> Session:
        """A call that takes longer than `seconds` counts as hung."""

    def run(self, buffer: bytes, calls: Calls, seconds: float) -> list[list[Any]]:
        """The results of calls that are all known beforehand, in one session."""

    def milliseconds(self, buffer: bytes, method: str) -> float | None:
        """The time of a call of the method after a first one, where it measures that."""


def native_runtime() -> Any:
    """ExecuTorch's `Runtime`, with the kernels for q/dq on the CPU."""
    # In the other order, an 8-bit XNNPACK program is several times slower, with other results.
    runtime = importlib.import_module("executorch.runtime")
    importlib.import_module("executorch.kernels.quantized")
    return runtime.Runtime.get()


class RuntimeSession:
    """ExecuTorch's Python runtime in this process. It is native code, so it is for workers."""

    def __init__(self, buffer: bytes) -> None:
        self.buffer, self.weights = buffer, {}
        if isinstance(buffer, WithWeights):
            # The runtime reads weights only from a file, which lasts as long as this session.
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
            self.file.write(buffer.weights)
            self.file.flush()
            self.weights = {"data_path": f"/dev/fd/{self.file.fileno()}"}
        self.known = {method.name: method for method in read_pte(buffer).methods}
        self.reset()

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        if method not in self.methods:
            self.methods[method] = self.program.load_method(method)
        results = self.methods[method].execute(laid_out(inputs, self.known[method]))
        # The runtime reuses its output memory for the next call.
        return tree_map_only(Tensor, torch.clone, list(results))

    def time(self, method: str, inputs: Sequence[Any]) -> float:
        """Give the milliseconds of the quickest of a few calls, after one that warms up."""
        self.call(method, inputs)
        given, times = laid_out(inputs, self.known[method]), list[float]()
        while len(times) < _TIMED_CALLS and sum(times) < _TIMED_SECONDS:
            started = time.perf_counter()
            self.methods[method].execute(given)
            times.append(time.perf_counter() - started)
        return 1000 * min(times)

    def reset(self) -> None:
        self.close()
        self.program = native_runtime().load_program(bytes(self.buffer), **self.weights)
        # Loading a method gives shared state its first value, so none may be loaded later.
        for method in self.known.values():
            if method.arenas > 1:
                self.methods[method.name] = self.program.load_method(method.name)

    def close(self) -> None:
        self.methods: dict[str, Any] = {}


def laid_out(inputs: Sequence[Any], method: Method) -> list[Any]:
    """The inputs in the method's memory order. The runtime copies their memory as it lies."""

    def each(value: Any, wanted: Value) -> Any:
        order = wanted.axes_in_memory
        if not isinstance(value, Tensor) or value.dim() != len(order):
            return value
        back = [order.index(axis) for axis in range(len(order))]
        return value.permute(order).clone(memory_format=torch.contiguous_format).permute(back)

    return [*map(each, inputs, method.inputs), *inputs[len(method.inputs) :]]


def check_fit(values: Sequence[Any], method: Method) -> None:
    way_out = "`fxmend inspect` lists what it takes."
    if len(values) != len(method.inputs):
        takes = counted(len(method.inputs), "input")
        raise InputError(f"{method.name} takes {takes}, not {len(values)}. {way_out}")
    for index, (value, wanted) in enumerate(zip(values, method.inputs, strict=True)):
        if wanted.shape is None:
            continue
        dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
        shape = list(getattr(value, "shape", ()))
        fits = operator.le if wanted.dynamic else operator.eq
        alike = dtype == wanted.dtype and len(shape) == len(wanted.shape)
        if not (alike and all(map(fits, shape, wanted.shape))):
            which = f"{index} ({wanted.name})" if wanted.name else index
            raise InputError(
                f"Input {which} is {dtype}{shape}, and {method.name} takes "
                f"{'at most ' * wanted.dynamic}{wanted.dtype}{list(wanted.shape)}. {way_out}"
            )
