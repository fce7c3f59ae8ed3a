"""Read a `.pte` file, without torch or ExecuTorch."""

from __future__ import annotations

import math
import mmap
import os
import re
import stat
import struct
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from flatbuffers.number_types import (
    Float64Flags,
    Int32Flags,
    Int64Flags,
    Uint8Flags,
    Uint32Flags,
    Uint64Flags,
)

from fxmend.diagnostics.errors import InputError
from fxmend.diagnostics.target import socs
from fxmend.runtime.pte import labels
from fxmend.runtime.pte.checked_table import Allowance, Bytes, CheckedTable, Malformed, item_at
from fxmend.runtime.pte.contents import Delegate, Held, Method, ProgramFile, Value


def read_pte(source: bytes | str | os.PathLike[str]) -> ProgramFile:
    """Read a program from its bytes or its path. Weights and blobs are never loaded."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_file(bytes(source), "The program")
    path = Path(source)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is a folder, a pipe or a device. Name a .pte file.")
        if not status.st_size:
            return _read_file(b"", str(path))
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _read_file(data, str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


# Each table's fields by their place in ExecuTorch's schemas, which only ever append.
class _ProgramField(IntEnum):
    METHODS, CONSTANTS, INLINE_BLOBS, SEGMENTS, NAMED_DATA = 1, 2, 3, 4, 7


class _Method(IntEnum):
    NAME, CONTAINERS, VALUES, INPUTS, OUTPUTS, CHAINS, OPERATORS, DELEGATES, BUFFERS = range(9)


class _Union(IntEnum):
    TAG, BODY = 0, 1


class _Tensor(IntEnum):
    DTYPE, SIZES, ORDER, ALLOCATION, DYNAMISM, EXTRA = 0, 2, 3, 6, 8, 9


class _Delegate(IntEnum):
    BACKEND, BLOB, COMPILE_SPECS = 0, 1, 2


class _QnnOptions(IntEnum):
    SOC, TARGETS = 0, 13


class _Blobs(NamedTuple):
    data: Bytes
    spans: tuple[list[range], list[range]]
    """Of those that lie inline, and of the segments."""


# A QNN blob names its compiler's build in plain text, near its start.
_QNN_BUILD, _QNN_BUILD_WITHIN = re.compile(rb"v(\d{1,2}\.\d{1,3}\.\d{1,3})\.\d{6}"), 1 << 16
# XNNPACK and Vulkan name a weight by its SHA-256, in a string that follows its length.
_KEY, _KEYS_WITHIN = re.compile(rb"[@F]\0\0\0((?:scale_)?[0-9a-f]{64})\0"), 1 << 24
_CHAIN_INSTRUCTIONS, _IS_EXTERNAL = 2, 1
_KERNEL_CALL, _DELEGATE_CALL, _LAST_INSTRUCTION = 1, 2, 5
_KINDS = (
    "none", "int", "bool", "float", "tensor", "string",
    "int list", "float list", "bool list", "tensor list", "optional tensor list",
)  # fmt: skip
_DTYPES = {
    0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32",
    7: "float64", 8: "complex32", 9: "complex64", 10: "complex128", 11: "bool", 12: "qint8",
    13: "quint8", 14: "qint32", 15: "bfloat16", 16: "quint4x2", 17: "quint2x4", 22: "bits16",
    23: "float8_e5m2", 24: "float8_e4m3fn", 25: "float8_e5m2fnuz", 26: "float8_e4m3fnuz",
    27: "uint16", 28: "uint32", 29: "uint64",
}  # fmt: skip

_IDENTIFIER = b"ET12"
# After the root offset and the identifier: magic, length, the program's size, the segments' start.
_SEGMENT_HEADER = struct.Struct("<8x4s4xQQ")
_FOREIGN_FILES = {
    rb"PK\x03\x04": "a zip archive, such as a .pt2 or a checkpoint. Lower it with `fxmend lower`",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "a web page. Download the file itself",
    rb"....FT\d\d": "a .ptd file of weights. Name the .pte that goes with it",
    rb"....BP\d\d": "a bundled program (.bpte). Name the .pte that it was made from",
    rb"....ED\d\d": "an ETDump profile",
    rb"....ET\d\d": f"in a format version other than {_IDENTIFIER.decode()}",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"GGUF": "a GGUF model",
    rb"\x08[\x01-\x20]\x12": "an ONNX model",
}


def _read_file(data: Bytes, name: str) -> ProgramFile:
    if not len(data):
        raise InputError(f"{name} is empty. Export or copy it again.")
    if data[4:8] != _IDENTIFIER:
        raise InputError(f"{name} is not an ExecuTorch program: {_identify(data[:64])}.")
    try:
        return _read_program(data)
    except Malformed as fault:
        raise InputError(
            f"{name} is truncated or corrupt: {fault}. Export or copy it again."
        ) from None


def _identify(head: bytes) -> str:
    for magic, what in _FOREIGN_FILES.items():
        if re.match(magic, head, re.DOTALL):
            return f"it is {what}"
    return f"it lacks the identifier {_IDENTIFIER.decode()} that a .pte has at byte 4"


def _read_program(data: Bytes) -> ProgramFile:
    size = len(data)
    program_size, segments_start = size, size
    if size >= _SEGMENT_HEADER.size and data[8:12] == b"eh00":
        _, program_size, segments_start = _SEGMENT_HEADER.unpack(data[: _SEGMENT_HEADER.size])
    _require_size(program_size, size)
    program = CheckedTable(data, program_size, Allowance(program_size))

    spans = [
        (segment.number(0, Uint64Flags), segment.number(1, Uint64Flags))
        for segment in program.tables(_ProgramField.SEGMENTS)
    ]
    _require_size(max((segments_start + at + n for at, n in spans if n), default=0), size)
    for constant in program.tables(_ProgramField.CONSTANTS):
        constant.span(0)  # Only to see that it lies inside the file.
    inline = [blob.span(0) for blob in program.tables(_ProgramField.INLINE_BLOBS)]
    segments = [range(segments_start + at, segments_start + at + n) for at, n in spans]
    blobs = _Blobs(data, (inline, segments))
    methods = tuple(
        _read_method(each, index, blobs)
        for index, each in enumerate(program.tables(_ProgramField.METHODS))
    )
    if not methods:
        raise Malformed("it has no methods")
    named = {
        each.text(0): item_at(segments, each.number(1, Uint32Flags), "segment")
        for each in program.tables(_ProgramField.NAMED_DATA)
    }
    if span := named.pop(labels.KEY, None):
        stated = labels.decoded(data[span.start : span.stop])
        methods = tuple(labels.labelled(m, stated.get(m.name, labels.Labels())) for m in methods)
    sizes = {name: len(span) for name, span in named.items()}
    needed = dict.fromkeys(key for key in _keys_read(program, blobs) if key not in named)
    methods = _with_encodings(methods)
    return ProgramFile(size=size, methods=methods, named_data=sizes, external_keys=tuple(needed))


def _keys_read(program: CheckedTable, blobs: _Blobs) -> Iterator[str]:
    """The keys of the tensors that kernels and delegates look up as named data."""
    for method in program.tables(_ProgramField.METHODS):
        for extra in filter(None, map(_extra_of, method.tables(_Method.VALUES))):
            if extra.number(2, Uint8Flags) == _IS_EXTERNAL:
                yield extra.text(1)
        for delegate in method.tables(_Method.DELEGATES):
            if delegate.text(_Delegate.BACKEND) in ("XnnpackBackend", "VulkanBackend"):
                head = _blob_of(delegate, blobs)[:_KEYS_WITHIN]
                yield from (key.decode() for key in _KEY.findall(blobs.data, head.start, head.stop))


def _extra_of(value: CheckedTable) -> CheckedTable | None:
    if value.number(_Union.TAG, Uint8Flags) != _KINDS.index("tensor") + 1:
        return None
    tensor = value.table(_Union.BODY, "a tensor")
    return tensor.table(_Tensor.EXTRA, "a tensor's name") if tensor.has(_Tensor.EXTRA) else None


def encoding_methods(method: str, role: str, index: int) -> tuple[str, str]:
    """The constant methods that give a scale and a zero point, by ExecuTorch's names for them."""
    stem = f"{role}{index}" if method == "forward" else f"{method}_{role}{index}"
    return f"{stem}_scale", f"{stem}_zp"


def _with_encodings(methods: tuple[Method, ...]) -> tuple[Method, ...]:
    """Those constant methods become part of the values that they describe."""
    numbers = {m.name: m.outputs[0].number for m in methods if m.outputs and not m.inputs}
    used: set[str] = set()

    def described(method: str, role: str, index: int, value: Value) -> Value:
        scale, zero_point = map(numbers.get, names := encoding_methods(method, role, index))
        if not scale or zero_point is None or not math.isfinite(zero_point):
            return value
        used.update(names)
        return value.model_copy(update={"scale": scale, "zero_point": int(zero_point)})

    def whole(method: Method) -> Method:
        update = {
            f"{role}s": tuple(described(method.name, role, *each) for each in enumerate(values))
            for role, values in (("input", method.inputs), ("output", method.outputs))
        }
        return method.model_copy(update=update)

    return tuple(method for method in list(map(whole, methods)) if method.name not in used)


def _require_size(needed: int, size: int) -> None:
    if needed > size:
        raise Malformed(f"it should have at least {needed:,} bytes, and has {size:,}")


def _read_method(method: CheckedTable, index: int, blobs: _Blobs) -> Method:
    values = method.tables(_Method.VALUES)
    inputs, outputs = (
        tuple(_read_value(values.at(i, "value")) for i in method.numbers(field, Int32Flags))
        for field in (_Method.INPUTS, _Method.OUTPUTS)
    )
    delegates = tuple(_read_delegate(each, blobs) for each in method.tables(_Method.DELEGATES))
    kernels = [
        ".".join(filter(None, (operator.text(0), operator.text(1))))
        for operator in method.tables(_Method.OPERATORS)
    ]
    callees = {_KERNEL_CALL: kernels, _DELEGATE_CALL: [each.backend for each in delegates]}
    calls = _count_calls(method, callees)
    buffer_sizes = method.numbers(_Method.BUFFERS, Int64Flags)[1:]  # The first is reserved.
    if any(size < 0 for size in buffer_sizes):
        raise Malformed("it plans a negative amount of memory")
    read = Method(
        name=method.text(_Method.NAME),
        inputs=inputs,
        outputs=outputs,
        delegates=delegates,
        delegate_calls=calls[_DELEGATE_CALL],
        kernel_calls=calls[_KERNEL_CALL],
        planned_bytes=sum(buffer_sizes),
        arenas=len(buffer_sizes),
        index=index,
        state=tuple({held.name: held for held in map(_read_held, values) if held}.values()),
    )
    if not method.has(_Method.CONTAINERS):
        return read
    containers = method.table(_Method.CONTAINERS, "a method's containers")
    return labels.labelled(read, labels.from_containers(containers.text(0), containers.text(1)))


def _read_held(value: CheckedTable) -> Held | None:
    if value.number(_Union.TAG, Uint8Flags) != _KINDS.index("tensor") + 1:
        return None
    tensor = value.table(_Union.BODY, "a tensor")
    if not (tensor.has(_Tensor.EXTRA) and tensor.has(_Tensor.ALLOCATION)):
        return None
    plan = tensor.table(_Tensor.ALLOCATION, "a tensor's place")
    arena, low, high = (plan.number(field, Uint32Flags) for field in range(3))
    name = tensor.table(_Tensor.EXTRA, "a tensor's name").text(1)
    held = Held(name=name, value=_read_value(value), arena=arena, offset=low + (high << 32))
    return held if name else None


def _count_calls(method: CheckedTable, callees: dict[int, list[str]]) -> dict[int, Counter[str]]:
    by_index: Counter[tuple[int, int]] = Counter()
    for chain in method.tables(_Method.CHAINS):
        for instruction in chain.tables(_CHAIN_INSTRUCTIONS):
            tag = instruction.number(_Union.TAG, Uint8Flags)
            if not 0 < tag <= _LAST_INSTRUCTION:
                raise Malformed(f"it has an instruction of the unknown type {tag}")
            if tag in callees:
                by_index[tag, instruction.table(_Union.BODY, "a call").number(0, Int32Flags)] += 1
    calls: dict[int, Counter[str]] = {tag: Counter() for tag in callees}
    for (tag, index), count in by_index.items():
        calls[tag][item_at(callees[tag], index, "kernel or delegate")] += count
    return calls


def _read_value(value: CheckedTable) -> Value:
    kind = item_at(_KINDS, value.number(_Union.TAG, Uint8Flags) - 1, "value type")
    if kind in ("int", "float") and value.has(_Union.BODY):
        flags = Int64Flags if kind == "int" else Float64Flags
        return Value(kind=kind, number=value.table(_Union.BODY, "a number").number(0, flags))
    if kind != "tensor":
        return Value(kind=kind)
    tensor = value.table(_Union.BODY, "a tensor")
    dtype = tensor.number(_Tensor.DTYPE, Uint8Flags)
    shape = tuple(tensor.numbers(_Tensor.SIZES, Int32Flags))
    if any(size < 0 for size in shape):
        raise Malformed("a tensor has a negative size")
    order = tuple(tensor.numbers(_Tensor.ORDER, Uint8Flags))
    if order and sorted(order) != list(range(len(shape))):
        raise Malformed("a tensor's dim order is not that of its axes")
    return Value(
        kind=kind,
        dtype=_DTYPES.get(dtype, f"dtype {dtype}"),
        shape=shape,
        order=None if list(order) == sorted(order) else order,
        dynamic=bool(tensor.number(_Tensor.DYNAMISM, Uint8Flags)),
    )


def _blob_of(delegate: CheckedTable, blobs: _Blobs) -> range:
    blob = delegate.table(_Delegate.BLOB, "a delegate's blob")
    spans = item_at(blobs.spans, blob.number(0, Uint8Flags), "blob location")
    return item_at(spans, blob.number(1, Uint32Flags), "blob")


def _read_delegate(delegate: CheckedTable, blobs: _Blobs) -> Delegate:
    span = _blob_of(delegate, blobs)
    chips = [
        chip
        for spec in delegate.tables(_Delegate.COMPILE_SPECS)
        if spec.text(0) == "qnn_compile_spec"
        for chip in _read_chips(spec.nested(1))
    ]
    head = span[:_QNN_BUILD_WITHIN]
    build = _QNN_BUILD.search(blobs.data, head.start, head.stop) if chips else None
    return Delegate(
        qnn_version=build[1].decode() if build else None,
        backend=delegate.text(_Delegate.BACKEND),
        size=len(span),
        soc=chips[0] if chips else None,
        other_socs=tuple(chips[1:]),
    )


def _read_chips(options: CheckedTable) -> list[str]:
    targets = [options]
    if options.has(_QnnOptions.TARGETS):
        targets += options.table(_QnnOptions.TARGETS, "QNN's targets").tables(0)
    numbers = (each.table(_QnnOptions.SOC, "QNN's SoC").number(0, Int32Flags) for each in targets)
    names = {soc.id: name for name, soc in socs().items()}
    return [names.get(number, f"SoC {number}") for number in dict.fromkeys(numbers) if number]
