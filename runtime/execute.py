"""Run a program on ExecuTorch's runtime. This is native code, so the worker calls it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def execute(buffer: bytes, method: str, calls: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """The outputs of each call, made one after the other on one instance of the method."""
    import executorch.kernels.quantized  # noqa: F401  (q/dq on the CPU)
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(buffer)
    loaded = program.load_method(method)
    # The runtime reuses its output memory for the next call.
    return [tree_map_only(Tensor, torch.clone, list(loaded.execute(list(call)))) for call in calls]
