"""Move a lowered program's weights to a `.ptd` file, which other programs can share.

Each weight goes by a hash of its content, so two programs agree on a key just where they agree
on the tensor. An adapter's program therefore takes from its base's file whatever it finds there.
"""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
from collections.abc import Container, Iterator
from typing import Any

import torch

from fxmend.diagnostics import FxmendError, InputError
from fxmend.diagnostics.wording import counted, size
from fxmend.lowering import Lowered
from fxmend.lowering.lowered import run_calls
from fxmend.lowering.toolchain.compat.edge import pte_serializer
from fxmend.runtime import read_pte
from fxmend.runtime.codes import to_codes
from fxmend.runtime.pte import labels
from fxmend.runtime.pte.needs import needs_of
from fxmend.runtime.pte.weights import Layout, Weight, Weights, encoded, joined
from fxmend.runtime.session import Executor

# A smaller constant of a CPU kernel is more likely a number of the graph than a weight.
_LEAST_BYTES = 64


def with_external_weights(
    lowered: Lowered, base: Weights | None, base_name: str | os.PathLike[str] | None, device: Any
) -> Lowered:
    """Without a `base`, all weights go to a new file. With one, only those that it holds go."""
    buffer, moved = _split(lowered.buffer, base)
    total = size(sum(len(weight.data) for weight in moved.values()))
    tensors, weights = f"{counted(len(moved), 'tensor')} of {total}", encoded(moved)
    if base is not None and not moved:
        raise InputError(
            f"{base_name} holds none of the model's weights. Lower both for the same target, and"
            " leave the adapter unmerged."
        )
    note = f"The program takes {tensors} from {base_name or 'the .ptd file beside it'}."
    if lowered.report.verified:
        _require_same_answers(lowered, joined(buffer, weights), device)
        note += " With that file it answers the example exactly as the verified program does."
    update = {"app": needs_of(read_pte(buffer)), "notes": (*lowered.report.notes, note)}
    companions = {**lowered.companions, **({"ptd": weights} if base is None else {})}
    report = lowered.report.model_copy(update=update)
    return dataclasses.replace(lowered, buffer=buffer, report=report, companions=companions)


def _split(buffer: bytes, only: Container[str] | None) -> tuple[bytes, dict[str, Weight]]:
    from executorch.exir import schema

    file, moved = pte_serializer().deserialize_pte_binary(buffer), dict[str, Weight]()
    named, constants = file.named_data, file.program.constant_buffer
    for key in [key for key in (named.pte_data if named else ()) if key != labels.KEY]:
        if only is None or key in only:
            moved[key] = Weight(named.buffers[named.pte_data.pop(key).buffer_index])
    for tensor in _constants(file.program):
        layout = Layout(int(tensor.scalar_type), tuple(tensor.sizes), tuple(tensor.dim_order))
        data = constants[tensor.data_buffer_idx].storage[: _bytes_of(tensor)]
        key = hashlib.sha256(repr(layout).encode() + data).hexdigest()
        if len(data) >= _LEAST_BYTES and (only is None or key in only):
            moved[key], tensor.data_buffer_idx = Weight(data, layout), 0
            place = schema.TensorDataLocation.EXTERNAL
            tensor.extra_tensor_info = schema.ExtraTensorInfo(0, key, place)
    kept = {tensor.data_buffer_idx for tensor in _constants(file.program)}
    for index in set(range(len(constants))) - kept:
        constants[index] = schema.Buffer(b"")
    whole = pte_serializer().serialize_pte_binary(file, extract_delegate_segments=True)
    return bytes(whole), moved


def _constants(program: Any) -> Iterator[Any]:
    """The tensors that CPU kernels read from the program's constants. State has planned memory."""
    for plan in program.execution_plan:
        for value in (each.val for each in plan.values):
            if getattr(value, "data_buffer_idx", 0) and value.allocation_info is None:
                yield value


def _bytes_of(tensor: Any) -> int:
    from executorch.exir.tensor import get_scalar_type

    return math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize


def _require_same_answers(lowered: Lowered, split: bytes, device: Executor | None) -> None:
    methods = {method.name: method for method in read_pte(split).methods}
    for name, inputs in lowered.examples.items():
        calls = [(name, to_codes(inputs, methods[name]))] if name in methods else []
        want, got = (run_calls(each, calls, device) for each in (lowered.buffer, split))
        try:
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
        except AssertionError:
            message = f"With its weights in a .ptd file, {name} gives other answers."
            raise FxmendError(message, lowered.report) from None
