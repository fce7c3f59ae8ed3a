"""Tensors as the bare bytes that ExecuTorch's runners read and write."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxmend.diagnostics import InputError, ToolchainError
from fxmend.runtime.pte.contents import Method, Value

_NUMBERS = {"int": "<q", "float": "<d", "bool": "?"}


def encoded(value: Any, wanted: Value) -> bytes:
    if not isinstance(value, Tensor):
        return b"" if value is None else struct.pack(_NUMBERS[wanted.kind], value)
    laid_out = value.detach().permute(wanted.axes_in_memory).contiguous()
    return laid_out.reshape(-1).view(torch.uint8).numpy().tobytes()


def smaller_shapes(inputs: Sequence[Any], method: Method) -> list[tuple[int, ...]] | None:
    """Give the shapes of all inputs, if any is below its largest size."""
    shapes = [tuple(getattr(value, "shape", ())) for value in inputs]
    return None if shapes == [value.shape or () for value in method.inputs] else shapes


def outputs(files: Sequence[bytes | None], inputs: Sequence[Any], method: Method) -> list[Any]:
    """Read the results of a call on `inputs`."""
    shrunk = {
        most: size
        for value, wanted in zip(inputs, method.inputs, strict=True)
        for size, most in zip(getattr(value, "shape", ()), wanted.shape or (), strict=True)
        if size != most
    }
    return [
        None if given.shape is None else _decoded(data, given, shrunk, method.name)
        for data, given in zip(files, method.outputs, strict=True)
    ]


def _decoded(data: bytes | None, given: Value, shrunk: dict[int, int], method: str) -> Tensor:
    dtype, shape = getattr(torch, str(given.dtype)), given.shape or ()
    if data is not None and given.dynamic:
        shapes = _shapes_of(len(data) // dtype.itemsize, shape, shrunk)
        if len(shapes) != 1:
            raise InputError(
                f"A runner does not tell the shape of {method}'s output, and its size leaves that"
                " open. Leave the device out, to execute on ExecuTorch's Python runtime."
            )
        (shape,) = shapes
    value = torch.empty([shape[axis] for axis in given.axes_in_memory], dtype=dtype)
    if data is None or len(data) != value.nbytes:
        raise ToolchainError(
            f"The runner wrote {len(data or b''):,} bytes of an output of {value.nbytes:,}."
            " Its disk may be full, or it is not one of ExecuTorch's two runners."
        )
    value.reshape(-1).view(torch.uint8).numpy().data[:] = data
    return value.permute([given.axes_in_memory.index(axis) for axis in range(value.dim())])


def _shapes_of(count: int, largest: Sequence[int], shrunk: dict[int, int]) -> set[tuple[int, ...]]:
    """The shapes of so many elements: one that shrank as the inputs did, or else along one axis."""
    for shape in (tuple(largest), tuple(shrunk.get(most, most) for most in largest)):
        if math.prod(shape) == count:
            return {shape}
    whole = math.prod(largest)
    return {
        (*largest[:axis], count * most // whole, *largest[axis + 1 :])
        for axis, most in enumerate(largest)
        if most > 1 and count * most % whole == 0
    }
