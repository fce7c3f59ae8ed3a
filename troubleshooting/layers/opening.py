"""Have each XNNPACK delegate of a finished program hand out the tensors inside it.

They become further arguments of the delegate's call, which ETDump records. No operator or weight
changes, so whoever made the program, it computes what it did.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import flatbuffers
from flatbuffers.number_types import Float32Flags, Int16Flags, Int32Flags, Uint8Flags, Uint32Flags

from fxmend.lowering.toolchain.compat.edge import pte_serializer
from fxmend.runtime.pte.checked_table import Allowance, CheckedTable

# Magic, the header's length, and the start and size of the graph and of the constants.
_HEADER = struct.Struct("<4x4sHIIIQ")
_VALUES, _EXTERNALS = 2, 3
_TYPE, _RANK, _DIMS, _CONSTANT, _EXTERNAL_ID, _FLAGS, _ID = range(7)
_QUANTIZED, _PER_TENSOR, _IS_OUTPUT = 2, 2, 2
_DTYPES = {1: "FLOAT", 2: "HALF", 3: "CHAR", 4: "BYTE"}
_ALIGNMENT = 64

Encodings = dict[tuple[int, int], tuple[float, int]]
"""The scale and zero point of a call's argument, by the instruction and the argument's place."""


@dataclass(frozen=True)
class _Inner:
    dtype: str
    shape: list[int]
    encoding: tuple[float, int] | None
    id: int


def with_open_delegates(buffer: bytes, method: str) -> tuple[bytes, Encodings]:
    from executorch.exir import schema

    file, encodings = pte_serializer().deserialize_pte_binary(buffer), {}
    plan = next(each for each in file.program.execution_plan if each.name == method)
    blobs, opened = file.program.backend_delegate_data, {}
    for place, instruction in enumerate(plan.chains[0].instructions):
        call = instruction.instr_args
        if isinstance(call, schema.DelegateCall):
            delegate = plan.delegates[call.delegate_index]
            if delegate.id == "XnnpackBackend":
                # Equal blobs are stored once.
                if (index := delegate.processed.index) not in opened:
                    blobs[index].data, opened[index] = _opened(blobs[index].data)
                for tensor in opened[index]:
                    if tensor.encoding:
                        encodings[place, len(call.args)] = tensor.encoding
                    call.args.append(len(plan.values))
                    plan.values.append(_planned(tensor, plan.non_const_buffer_sizes))
    return bytes(
        pte_serializer().serialize_pte_binary(file, extract_delegate_segments=True)
    ), encodings


def _planned(tensor: _Inner, arenas: list[int]) -> Any:
    from executorch.exir import schema

    start = _aligned(arenas[1])
    # XNNPACK reads a little past a tensor's end.
    arenas[1] = start + 4 * math.prod(tensor.shape) + _ALIGNMENT
    place = schema.AllocationDetails(1, start % 2**32, start >> 32)
    dtype, order = schema.ScalarType[tensor.dtype], list(range(len(tensor.shape)))
    bounded = schema.TensorShapeDynamism.DYNAMIC_BOUND
    return schema.EValue(schema.Tensor(dtype, 0, tensor.shape, order, False, 0, 0, place, bounded))


def _opened(blob: bytes) -> tuple[bytes, list[_Inner]]:
    """A FlatBuffer's offsets lead forward, so a table is replaced by one appended to it."""
    magic, length, start, size, constants, constant_size = _HEADER.unpack_from(blob)
    graph = bytearray(blob[start : start + size])
    root = CheckedTable(bytes(graph), size, Allowance(size))
    externals = root.number(_EXTERNALS, Uint32Flags)
    found = sorted(_inner_values(root), key=lambda each: each[0].id)
    for index, (inner, old, pointer) in enumerate(found):
        graph += bytes(-len(graph) % 16)
        new = _as_output(inner, old, externals + index)
        struct.pack_into(
            "<I", graph, pointer, len(graph) + struct.unpack_from("<I", new)[0] - pointer
        )
        graph += new
    struct.pack_into("<I", graph, root.place(_EXTERNALS), externals + len(found))
    end = _aligned(start + len(graph))
    header = _HEADER.pack(magic, length, start, len(graph), end, constant_size).ljust(start, b"\0")
    return (header + graph).ljust(end, b"\0") + blob[constants:], [each[0] for each in found]


def _inner_values(root: CheckedTable) -> Iterator[tuple[_Inner, CheckedTable, int]]:
    """Each with its table, and the place of the offset that leads to that."""
    for value in root.tables(_VALUES):
        tensor, pointer, encoding = value.table(1, "a value"), value.place(1), None
        if value.number(0, Uint8Flags) == _QUANTIZED:
            if tensor.number(1, Uint8Flags) != _PER_TENSOR:
                continue
            numbers = tensor.table(2, "an encoding")
            encoding = numbers.number(0, Float32Flags), numbers.number(1, Int32Flags)
            tensor, pointer = tensor.table(0, "a value"), tensor.place(0)
        dtype = _DTYPES.get(tensor.number(_TYPE, Int16Flags))
        if dtype and not any(tensor.number(field, Uint32Flags) for field in (_CONSTANT, _FLAGS)):
            shape = tensor.numbers(_DIMS, Uint32Flags)
            yield _Inner(dtype, shape, encoding, tensor.number(_ID, Uint32Flags)), tensor, pointer


def _as_output(inner: _Inner, old: CheckedTable, external_id: int) -> bytes:
    builder = flatbuffers.Builder(128)
    builder.StartVector(4, len(inner.shape), 4)
    for size in reversed(inner.shape):
        builder.PrependUint32(size)
    dims = builder.EndVector()
    builder.StartObject(_ID + 1)
    builder.PrependUOffsetTRelativeSlot(_DIMS, dims, 0)
    builder.PrependInt16Slot(_TYPE, old.number(_TYPE, Int16Flags), 0)
    numbers = {
        _RANK: len(inner.shape),
        _EXTERNAL_ID: external_id,
        _FLAGS: _IS_OUTPUT,
        _ID: inner.id,
    }
    for field, number in numbers.items():
        builder.PrependUint32Slot(field, number, 0)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
