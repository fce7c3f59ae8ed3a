"""Store a weight once where both the CPU and a delegate read it, as with a tied embedding."""

from __future__ import annotations

import struct

from flatbuffers.number_types import Uint32Flags, Uint64Flags

from fxmend.runtime.pte.checked_table import Allowance, CheckedTable

# Magic, the header's length, the program's size, the segments' start, and their size.
_HEADER = struct.Struct("<8x4sIQQQ")
_SEGMENTS, _CONSTANT_SEGMENT, _NAMED_DATA = 4, 5, 7
_LEAST_BYTES, _PAGE = 2**16, 4096


def with_equal_weights_once(buffer: bytes) -> bytes:
    """Segments may overlap, so that of a delegate's weight is laid over the CPU's constant."""
    magic, length, program_size, start, total = _HEADER.unpack_from(buffer)
    if magic != b"eh00" or length < _HEADER.size - 8:
        return buffer
    program = CheckedTable(buffer, program_size, Allowance(program_size))
    segments, data = list(program.tables(_SEGMENTS)), memoryview(buffer)[start:]
    spans = [(each.number(0, Uint64Flags), each.number(1, Uint64Flags)) for each in segments]
    constants = program.table(_CONSTANT_SEGMENT, "the constants")
    if not spans or constants.number(0, Uint32Flags) or spans[0][0]:
        return buffer
    offsets, duplicates = constants.numbers(1, Uint64Flags), {}
    for index in {named.number(1, Uint32Flags) for named in program.tables(_NAMED_DATA)}:
        at, size = spans[index]
        for offset in offsets if index and size >= _LEAST_BYTES else ():
            if offset + size <= spans[0][1] and buffer.startswith(
                data[at : at + size], start + offset
            ):
                duplicates[index] = offset
    if not duplicates:
        return buffer
    head, kept, removed, done = bytearray(buffer[:start]), [], 0, 0
    for index, (at, size) in sorted(enumerate(spans), key=lambda each: each[1]):
        if at:
            struct.pack_into(
                "<Q", head, segments[index].place(0), duplicates.get(index, at - removed)
            )
        if index in duplicates:
            # Whole pages go, so that the later segments keep their alignment.
            kept.append(data[done:at])
            done, removed = at + size // _PAGE * _PAGE, removed + size // _PAGE * _PAGE
    struct.pack_into("<Q", head, _HEADER.size - 8, total - removed)
    return b"".join([head, *kept, data[done:]])
