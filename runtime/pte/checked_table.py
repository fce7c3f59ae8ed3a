"""FlatBuffers tables from an untrusted file: the Python library itself verifies nothing."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from flatbuffers import number_types
from flatbuffers.table import Table

MAX_METADATA_BYTES = 16 << 20
"""What one file may have read: about a million instructions. Weights and blobs do not count."""

Bytes = bytes | mmap.mmap
_WORD = 4
_Item = TypeVar("_Item")


class Malformed(Exception):
    """The bytes are not the FlatBuffer that they claim to be."""


class Allowance:
    """Bounds the work of a read. Shared offsets let a small file describe a huge program."""

    def __init__(self, file_size: int) -> None:
        self._left = min(4 * file_size + (1 << 18), MAX_METADATA_BYTES)

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise Malformed(
                "its tables describe more than a file of its size can hold, "
                f"or more than the limit of {MAX_METADATA_BYTES >> 20} MiB of metadata"
            )


class CheckedTable:
    """A table whose fields, numbered in the schema's order, are checked against the bounds."""

    def __init__(self, data: Bytes, end: int, allowance: Allowance, pointer: int = 0) -> None:
        """Open the table that the offset at `pointer` leads to; by default the root."""
        allowance.spend(2 * _WORD)
        self._data, self._end, self._allowance = data, end, allowance
        self._table = Table(data, 0)
        position = self._table.Pos = self._follow(pointer)
        vtable = position - self._read(number_types.SOffsetTFlags, position)
        vtable_size = self._read(number_types.VOffsetTFlags, vtable)
        if vtable_size < _WORD or vtable_size % 2:
            raise Malformed(f"the table at byte {position:,} has no valid list of fields")
        self._require(vtable, vtable_size)

    def number(self, field: int, flags: Any) -> int:
        position = self.place(field)
        return self._read(flags, position) if position else 0

    def numbers(self, field: int, flags: Any) -> list[int]:
        positions = self._elements(field, flags.bytewidth)
        self._allowance.spend(len(positions) * max(flags.bytewidth, _WORD))
        return [self._table.Get(flags, position) for position in positions]

    def text(self, field: int) -> str:
        span = self._elements(field, 1)
        self._allowance.spend(len(span))
        if span and self._read(number_types.Uint8Flags, span.stop):
            raise Malformed(f"the name at byte {span.start:,} has no end")
        return self._data[span.start : span.stop].decode(errors="replace")

    def span(self, field: int) -> range:
        """Where a vector of bytes lies in the file."""
        return self._elements(field, 1)

    def table(self, field: int, what: str) -> CheckedTable:
        position = self.place(field)
        if not position:
            raise Malformed(f"{what} is missing")
        return self._open(position)

    def has(self, field: int) -> bool:
        return bool(self.place(field))

    def tables(self, field: int) -> Tables:
        return Tables(self, self._elements(field, _WORD))

    def nested(self, field: int) -> CheckedTable:
        """The root of a FlatBuffer of its own that a byte vector holds."""
        span = self._elements(field, 1)
        self._allowance.spend(len(span) // 8)
        return CheckedTable(self._data[span.start : span.stop], len(span), self._allowance)

    def _open(self, pointer: int) -> CheckedTable:
        return CheckedTable(self._data, self._end, self._allowance, pointer)

    def place(self, field: int) -> int:
        """Where a field lies in the file; 0 where it is left out."""
        offset: int = self._table.Offset(_WORD + 2 * field)
        return offset and self._table.Pos + offset

    def _elements(self, field: int, width: int) -> range:
        position = self.place(field)
        if not position:
            return range(0)
        start = self._follow(position) + _WORD
        size = self._read(number_types.UOffsetTFlags, start - _WORD) * width
        self._require(start, size)
        return range(start, start + size, width)

    def _follow(self, pointer: int) -> int:
        # Offsets are unsigned, so one that is not zero leads forward and no cycle can form.
        offset = self._read(number_types.UOffsetTFlags, pointer)
        if not offset:
            raise Malformed(f"the offset at byte {pointer:,} points at itself")
        return pointer + offset

    def _read(self, flags: Any, position: int) -> int:
        self._require(position, flags.bytewidth)
        return self._table.Get(flags, position)

    def _require(self, start: int, size: int) -> None:
        if start < 0 or start + size > self._end:
            raise Malformed(
                f"it refers to bytes {start:,} to {start + size:,}, but ends at {self._end:,}"
            )


class Tables:
    """A vector of tables, each opened only when it is asked for."""

    def __init__(self, owner: CheckedTable, pointers: range) -> None:
        self._owner, self._pointers = owner, pointers

    def __iter__(self) -> Iterator[CheckedTable]:
        return map(self._owner._open, self._pointers)

    def at(self, index: int, what: str) -> CheckedTable:
        return self._owner._open(item_at(self._pointers, index, what))


def item_at(items: Sequence[_Item], index: int, what: str) -> _Item:
    """`items[index]`, for an index that was read from the file."""
    if not 0 <= index < len(items):
        raise Malformed(f"it refers to {what} {index}, but has {len(items)}")
    return items[index]
