"""What a program's methods take, in the form that samples are cut and converted to."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from fxmend.passes.graph.datasets import Slot
from fxmend.runtime.pte.contents import Method, ProgramFile, Value


def slots_of(method: Method, as_floats: bool = False) -> list[Slot | None]:
    """With `as_floats`, integer codes are described as the floats that they stand for."""

    def slot_of(value: Value) -> Slot | None:
        is_coded = as_floats and value.scale is not None
        dtype = torch.float32 if is_coded else getattr(torch, str(value.dtype), None)
        if value.shape is None or dtype is None:
            return None
        shape = tuple(None if value.dynamic else size for size in value.shape)
        rows = max(1, next(iter(value.shape), 1))
        return Slot(dtype, shape, rows, rows)

    return list(map(slot_of, method.inputs))


def named_slots(file: ProgramFile, methods: Container[str] | None) -> Any:
    """Give the names and slots of the inputs of `forward`, or of each of some methods by name."""
    found = {
        method.name: list(zip(method.names.inputs, slots_of(method, as_floats=True), strict=True))
        for method in file.methods
    }
    if methods is None:
        return found.get("forward")
    return {name: slots for name, slots in found.items() if name in methods}
