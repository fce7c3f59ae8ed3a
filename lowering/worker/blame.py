"""In the worker: the nodes that a failure itself names."""

from __future__ import annotations

import ctypes
import os
import re
import traceback

from torch.fx import Graph, Node

from fxmend.passes.graph.marks import Mark

_NAME = re.compile(r"[a-z]\w+")
# The support check and good runs print ERROR lines too. These are from a graph that failed.
_FATAL = re.compile(r"could not create op|Failed to (?:add|finalize|construct|validate)|failing op")
_edge_names: dict[str, str] = {}
_log_start = 0


def forget() -> None:
    global _log_start
    _edge_names.clear()
    _log_start = 0


def remember(graph: Graph) -> None:
    """Note the names of a graph that is about to be handed on, and that its log starts here."""
    global _log_start
    _edge_names.update({n.name: mark for n in graph.nodes if (mark := Mark.NODE.of(n))})
    _log_start = log_size()


def log_size() -> int:
    ctypes.CDLL(None).fflush(None)
    return os.fstat(2).st_size


def log_since(start: int) -> str:
    size = log_size() - start
    return os.pread(2, size, start).decode(errors="replace") if size > 0 else ""


def suspects(error: BaseException) -> tuple[str, ...]:
    """Innermost first: nodes in the traceback's frames, in its messages, and in the native log."""
    found: list[str | None] = []
    current: BaseException | None = error
    while current:
        frames = [frame for frame, _ in traceback.walk_tb(current.__traceback__)]
        nodes = [frame.f_locals.get(name) for frame in reversed(frames) for name in ("node", "n")]
        in_frames = [Mark.NODE.of(node) for node in nodes if isinstance(node, Node)]
        found = [*in_frames[:1], *map(_edge_names.get, _NAME.findall(str(current))), *found]
        current = current.__cause__
    for line in log_since(_log_start).splitlines():
        if _FATAL.search(line):
            found += map(_edge_names.get, _NAME.findall(line))
    return tuple(dict.fromkeys(filter(None, found)))[:4]
