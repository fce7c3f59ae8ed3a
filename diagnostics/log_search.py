"""Finds phrases in a log as people paste it: coloured, prefixed, re-wrapped, and large.

Log and phrases are both squeezed to lower-case ASCII without white space or quotes, so a message
is found wherever a terminal or a notebook broke its lines.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

# Blocks bound the memory. They overlap by far more than a message, so none is lost at a seam.
BLOCK_SIZE = 1 << 20
_OVERLAP = 1 << 13
_GAP = 160
_SHOWN = 300

_IGNORED = bytes(range(33)).replace(b"\n", b"") + b"'\"`\\"
_WILDCARD = re.compile(rb"(\*|#|\{[^}]*\})")
# Colour codes: whole, as a notebook file spells them, and after a paste that lost the escape.
_COLOUR = re.compile(
    r"\x1b\[[\d;?]{0,40}[A-Za-z]|\\(?:u001b|x1b|033)\[[\d;]{0,40}m|\^\[\[[\d;]{0,40}m"
    r"|\[\d[\d;]{0,40}m"
)
_NOT_THE_MESSAGE = re.compile(
    r"""\n(?:
        # Source that a notebook quotes around a frame may hold errors that were never raised.
        [ │]{0,12}\d{1,6}[ │]{1,80}(?:raise\ |assert\ |\#|f?"|[\w.]{1,60}\(f?").*
        # adb logcat, in its threadtime, time and brief formats
      | (?:\d{4}-)?\d\d-\d\d\ [\d:.]{8,15}\ {1,8}\d+\ {1,8}\d+\ [VDIWEF]\ [^:\n]{0,60}:
      | (?:\d\d-\d\d\ [\d:.]{8,15}\ )?[VDIWEF]/[^:\n]{0,60}:
        # Android Studio
      | \d{4}-\d\d-\d\d\ [\d:.]{8,15}\ {1,8}\d+-\d+\ .{0,120}?\ [VDIWEF][ ]{2}
        # CI timestamps, torchrun, pytest and quoted mail
      | \d{4}-\d\d-\d\dT[\d:.]{8,20}Z | \[rank\d{1,5}\]: | E[ ]{3} | >[ ]
    )""",
    re.VERBOSE,
)


class Hit(NamedTuple):
    line_number: int
    line: str


def first_hits(text: str, patterns: Iterable[str]) -> dict[str, Hit]:
    """Where each pattern first begins in `text`, in time linear in the text.

    In a pattern `*` is a short gap, `#` a number and `{a|b}` a choice; the rest is literal.
    """
    sought = {pattern: _WILDCARD.split(_squeeze(pattern)) for pattern in patterns}
    hits: dict[str, Hit] = {}
    lines_before = 0
    for start in range(0, len(text), BLOCK_SIZE):
        # Dropping NULs also makes PowerShell's UTF-16 logs legible.
        block = _COLOUR.sub("", text[start : start + BLOCK_SIZE + _OVERLAP].replace("\0", ""))
        squeezed = _squeeze(_NOT_THE_MESSAGE.sub("\n", "\n" + block)[1:])
        joined = squeezed.replace(b"\n", b"")
        offsets = {p: at for p, parts in sought.items() if (at := _find(parts, joined)) is not None}
        if offsets:
            lines = block.split("\n")
            starts = [0, *itertools.accumulate(map(len, squeezed.split(b"\n")))]
            for pattern, offset in offsets.items():
                index = bisect.bisect_right(starts, offset) - 1
                excerpt = _excerpt(lines[index], offset - starts[index])
                hits[pattern] = Hit(lines_before + index + 1, excerpt)
                del sought[pattern]
        lines_before += text.count("\n", start, start + BLOCK_SIZE)
    return hits


def _squeeze(text: str) -> bytes:
    return text.encode("ascii", "ignore").lower().translate(None, _IGNORED)


def _find(parts: list[bytes], joined: bytes) -> int | None:
    """`parts` holds literals and wildcards in turn."""
    # Substring search is far faster than a regular expression, and nearly always says no.
    if not all(literal in joined for literal in sorted(parts[::2], key=len, reverse=True)):
        return None
    expression = b"".join(_expand(p) if i % 2 else re.escape(p) for i, p in enumerate(parts))
    match = re.search(expression, joined)
    return match.start() if match else None


def _expand(wildcard: bytes) -> bytes:
    if wildcard == b"*":
        return b".{0,%d}?" % _GAP
    if wildcard == b"#":
        return rb"(?:0x[0-9a-f]{1,16}|-?\d{1,20})"
    return b"(?:%s)" % b"|".join(map(re.escape, wildcard[1:-1].split(b"|")))


def _excerpt(line: str, squeezed_column: int) -> str:
    """The line, or of a long one the part around the match."""
    line = line.strip()
    if len(line) <= _SHOWN:
        return line
    column = bisect.bisect_left(
        range(len(line)), squeezed_column, key=lambda length: len(_squeeze(line[:length]))
    )
    start = max(0, column - _SHOWN // 5)
    end = start + _SHOWN
    return f"{'...' if start else ''}{line[start:end]}{'...' if end < len(line) else ''}"
