"""A patch that gives the shapes of torchao's quantizing operators without running their code."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fxmend.passes.graph.direct import is_a_row
from fxmend.rounding.blocks import torchao_operators

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


@contextlib.contextmanager
def quick_shapes() -> Iterator[None]:
    """Each trace would run some twenty operators on fake tensors for each of these."""
    operators = torchao_operators()
    results: dict[Any, Callable[..., Any]] = {
        operators.choose_qparams_affine.default: _encoding,
        operators.quantize_affine.default: _codes,
        operators.dequantize_affine.default: _values,
    }
    with contextlib.ExitStack() as stack:
        for operator, result in results.items():
            kernel = functools.partial(_shaped_or_decomposed, operator, result)
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(operator.py_kernels, {_COMPOSITE: kernel}))
            operator._dispatch_cache.clear()
        yield


def _shaped_or_decomposed(operator: Any, result: Any, x: Tensor, *rest: Any, **named: Any) -> Any:
    """A trace that records operators wants the decomposition itself."""
    wants_shapes = isinstance(x, FakeTensor) and not get_proxy_mode() and x.is_contiguous()
    shaped = result(x, *rest, **named) if wants_shapes else None
    return operator._op_dk(_COMPOSITE, x, *rest, **named) if shaped is None else shaped


def _encoding(x: Tensor, _mapping: str, block: Any, *formats: Any, **named: Any) -> Any:
    if named or formats[3:] != (None, None, torch.int8) or not is_a_row(block, x):
        return None
    return x.new_empty(x.shape[:-1]), x.new_empty(x.shape[:-1], dtype=torch.int8)


def _codes(x: Tensor, *how: Any, **named: Any) -> Tensor | None:
    return None if named else x.new_empty(x.shape, dtype=how[3])


def _values(codes: Tensor, *how: Any, **named: Any) -> Tensor | None:
    return None if named or how[6:] else codes.new_empty(codes.shape, dtype=torch.float32)
