"""Read and write `.ptd` files, in which ExecuTorch keeps weights apart from a program."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import flatbuffers
from flatbuffers.number_types import Int32Flags, Uint8Flags, Uint32Flags, Uint64Flags

from fxmend.diagnostics.errors import InputError
from fxmend.diagnostics.wording import counted
from fxmend.runtime.pte.checked_table import Allowance, CheckedTable, Malformed, item_at
from fxmend.runtime.pte.contents import ProgramFile

IDENTIFIER = b"FT01"
# Magic, the header's length, the start and size of the tables, and those of the data.
_HEADER, _HEADER_ROOM, _ALIGNMENT = struct.Struct("<4sIQQQQ"), 48, 128
_SEGMENTS, _NAMED_DATA = 1, 2


class Layout(NamedTuple):
    """What the runtime checks a CPU kernel's weight against. The type is ExecuTorch's number."""

    scalar_type: int
    sizes: tuple[int, ...]
    dim_order: tuple[int, ...]


class Weight(NamedTuple):
    data: bytes | memoryview
    layout: Layout | None = None


Weights = Mapping[str, Weight]


class WithWeights(bytes):
    """A program's bytes, with the `.ptd` that goes with it. Each executor loads the two."""

    weights: bytes


def is_weights_file(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(8)[4:] == IDENTIFIER


def read_weights(source: str | os.PathLike[str]) -> dict[str, Weight]:
    try:
        data = Path(source).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from None
    if data[4:8] != IDENTIFIER or len(data) < 8 + _HEADER.size:
        raise InputError(f"{source} is not a .ptd file of weights.")
    try:
        return _parsed(data)
    except Malformed as fault:
        raise InputError(f"{source} is truncated or corrupt: {fault}. Copy it again.") from None


def _parsed(data: bytes) -> dict[str, Weight]:
    _, _, tables_start, tables_size, start, _ = _HEADER.unpack_from(data, 8)
    end = min(len(data), tables_start + tables_size)
    root, found = CheckedTable(data, end, Allowance(end)), {}
    spans = [[each.number(n, Uint64Flags) for n in (0, 1)] for each in root.tables(_SEGMENTS)]
    for named in root.tables(_NAMED_DATA):
        offset, size = item_at(spans, named.number(1, Uint32Flags), "segment")
        if start + offset + size > len(data):
            raise Malformed(f"it should have at least {start + offset + size:,} bytes")
        layout = _layout(named.table(2, "a layout")) if named.has(2) else None
        found[named.text(0)] = Weight(memoryview(data)[start + offset :][:size], layout)
    return found


def _layout(table: CheckedTable) -> Layout:
    sizes, order = table.numbers(1, Int32Flags), table.numbers(2, Uint8Flags)
    return Layout(table.number(0, Uint8Flags), tuple(sizes), tuple(order))


def encoded(weights: Weights) -> bytes:
    """Give the bytes of a `.ptd`. Equal data under several keys is stored once."""
    builder, places, parts, spans = (
        flatbuffers.Builder(),
        dict[bytes, int](),
        list[bytes](),
        list[Any](),
    )
    end = 0
    for data in dict.fromkeys(bytes(weight.data) for weight in weights.values()):
        places[data] = len(spans)
        spans.append((end, len(data)))
        end += len(data) + -len(data) % _ALIGNMENT
        parts += [data, bytes(-len(data) % _ALIGNMENT)]
    segments = _vector(builder, [_segment(builder, *span) for span in spans])
    entries = [_entry(builder, key, places[bytes(w.data)], w.layout) for key, w in weights.items()]
    named = _vector(builder, entries)
    builder.StartObject(3)
    builder.PrependUOffsetTRelativeSlot(_SEGMENTS, segments, 0)
    builder.PrependUOffsetTRelativeSlot(_NAMED_DATA, named, 0)
    builder.Finish(builder.EndObject(), IDENTIFIER)
    tables = bytes(builder.Output())
    start = -(-(_HEADER_ROOM + len(tables)) // _ALIGNMENT) * _ALIGNMENT
    sizes = _HEADER_ROOM, len(tables), start, end
    header = _HEADER.pack(b"FH01", _HEADER.size, *sizes).ljust(_HEADER_ROOM, b"\0")
    # The header lies between the identifier and the tables, so the root moves by its length.
    root = struct.pack("<I", struct.unpack_from("<I", tables)[0] + _HEADER_ROOM)
    return b"".join([(root + IDENTIFIER + header + tables[8:]).ljust(start, b"\0"), *parts])


def _vector(builder: flatbuffers.Builder, tables: list[int]) -> int:
    builder.StartVector(4, len(tables), 4)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    return int(builder.EndVector())


def _segment(builder: flatbuffers.Builder, offset: int, size: int) -> int:
    builder.StartObject(2)
    builder.PrependUint64Slot(0, offset, 0)
    builder.PrependUint64Slot(1, size, 0)
    return int(builder.EndObject())


def _entry(builder: flatbuffers.Builder, key: str, segment: int, layout: Layout | None) -> int:
    name, described = builder.CreateString(key), 0
    if layout:
        order = builder.CreateByteVector(bytes(layout.dim_order))
        builder.StartVector(4, len(layout.sizes), 4)
        for size in reversed(layout.sizes):
            builder.PrependInt32(size)
        sizes = builder.EndVector()
        builder.StartObject(3)
        builder.PrependInt8Slot(0, layout.scalar_type, 0)
        builder.PrependUOffsetTRelativeSlot(1, sizes, 0)
        builder.PrependUOffsetTRelativeSlot(2, order, 0)
        described = builder.EndObject()
    builder.StartObject(3)
    builder.PrependUOffsetTRelativeSlot(0, name, 0)
    builder.PrependUint32Slot(1, segment, 0)
    builder.PrependUOffsetTRelativeSlot(2, described, 0)
    return int(builder.EndObject())


def joined(program: bytes, weights: bytes) -> WithWeights:
    both = WithWeights(program)
    both.weights = weights
    return both


def weights_for(
    file: ProgramFile, program: Path | None, paths: Iterable[str | os.PathLike[str]]
) -> dict[str, Weight]:
    """Give the weights that a program needs, from `paths` or else from the `.ptd` beside it."""
    beside = [program.with_suffix(".ptd")] if program and file.external_keys else []
    paths = list(paths) or [path for path in beside if path.is_file()]
    held = {key: weight for path in paths for key, weight in read_weights(path).items()}
    if missing := [key for key in file.external_keys if key not in held]:
        lacks = f"and {', '.join(map(str, paths))} does not hold {len(missing)} of them. Give the"
        way_out = (
            f"{lacks} one that it was lowered with" if paths else "and none was given. Give it"
        )
        raise InputError(
            f"The program keeps {counted(len(file.external_keys), 'tensor')} in a .ptd file,"
            f" {way_out} with weights= or --weights."
        )
    return {key: weight for key, weight in held.items() if key not in file.named_data}


def loaded(
    source: bytes | Path, file: ProgramFile, paths: Iterable[str | os.PathLike[str]]
) -> bytes:
    """Give a program's bytes, joined with the weights that it keeps in other files."""
    weights = weights_for(file, source if isinstance(source, Path) else None, paths)
    buffer = source.read_bytes() if isinstance(source, Path) else bytes(source)
    return joined(buffer, encoded(weights)) if weights else buffer
