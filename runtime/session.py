"""Whatever executes a program, and ExecuTorch's own runtime as the first such thing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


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

    def open(self, buffer: bytes, seconds: float) -> Session:
        """A call that takes longer than `seconds` counts as hung."""


class RuntimeSession:
    """ExecuTorch's Python runtime in this process. It is native code, so it is for workers."""

    def __init__(self, buffer: bytes) -> None:
        self.buffer = buffer
        self.reset()

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        if method not in self.methods:
            self.methods[method] = self.program.load_method(method)
        # The runtime reuses its output memory for the next call.
        return tree_map_only(Tensor, torch.clone, list(self.methods[method].execute(list(inputs))))

    def reset(self) -> None:
        import executorch.kernels.quantized  # noqa: F401  (q/dq on the CPU)
        from executorch.runtime import Runtime

        self.close()
        self.program = Runtime.get().load_program(self.buffer)

    def close(self) -> None:
        self.methods: dict[str, Any] = {}
