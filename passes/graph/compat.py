"""The private names of torch that fxmend uses, and the patches of torch that `diagnose` needs.

Patches of ExecuTorch, and those that only `lower` needs, are in `lowering/toolchain/compat`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.ao.quantization.fx._decomposed  # registers the q/dq operators
from torch import nn
from torch._decomp import decomposition_table
from torch._export.verifier import TrainingIRVerifier
from torch._guards import detect_fake_mode
from torch._higher_order_ops import scan
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export._unlift import _check_input_constraints_for_graph as check_input_constraints
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "FakeTensorMode",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "TrainingIRVerifier",
    "check_input_constraints",
    "decomposition_table",
    "detect_fake_mode",
    "fake_tensor",
    "has_meta_kernel",
    "scan",
    "with_code",
    "with_stack_filter",
    "with_training_flag",
    "without_attention_fast_path",
]


def fake_tensor(mode: FakeTensorMode, shape: Any, strides: Any, dtype: torch.dtype) -> FakeTensor:
    """Make a fake tensor without a call through the mode, which takes ten times as long."""
    meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return FakeTensor(mode, meta, torch.device("cpu"))


def has_meta_kernel(operator_name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator_name, "Meta")


def with_stack_filter(keep: Callable[[Any, Any], Any]) -> Any:
    """While open, `keep(tracer, stack)` chooses the frames that export records for each node."""
    tracer = torch.fx.proxy.TracerBase
    return mock.patch.object(tracer, "_filter_traceback_frames", keep, create=True)


def with_training_flag(flag: property) -> Any:
    """While open, every module reads and writes `training` through `flag`."""
    return mock.patch.object(nn.Module, "training", flag, create=True)


def without_attention_fast_path() -> Any:
    """While open, attention layers run their plain operators in eager mode, as export sees them."""
    return mock.patch.object(torch.backends.mha, "get_fastpath_enabled", lambda: False)


@contextlib.contextmanager
def with_code(function: Any, like: Any) -> Iterator[None]:
    """While open, `function` runs the code of `like`, under whatever name a model holds it."""
    code, function.__code__ = function.__code__, like.__code__
    try:
        yield
    finally:
        function.__code__ = code
