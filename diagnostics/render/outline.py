"""The graph as nested boxes, so that a drawing can show a few of them at a time."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fxmend.diagnostics.report import GraphNode

MAX_CHILDREN = 50
"""More in one box are split into ranges: a layout of thousands is neither quick nor readable."""
_REPEATED = 3


@dataclass(frozen=True)
class Box:
    """One call of a module, or a range of one. It holds the nodes from `start` up to `stop`."""

    label: str
    start: int
    stop: int
    children: tuple[Box | int, ...]
    """Boxes, and nodes by their index."""
    repeats: int = 1
    """How many blocks it holds, where those are all alike."""


def outline(nodes: Sequence[GraphNode]) -> Box:
    """Group neighbours by module. A module called twice gets two boxes, so boxes form no cycle."""
    several_methods = len({node.method for node in nodes}) > 1
    paths = [
        (*[node.method] * several_methods, *filter(None, node.source.module.split(".")))
        for node in nodes
    ]

    def fill(start: int, stop: int, depth: int) -> tuple[Box | int, ...]:
        children: list[Box | int] = []
        for name, run in itertools.groupby(range(start, stop), lambda i: paths[i][depth:][:1]):
            members = list(run)
            children += [box(members, depth + 1)] if name and len(members) > 1 else members
        return _in_ranges(list(folded(children)))

    def folded(children: list[Box | int]) -> Iterator[Box | int]:
        def kind(child: Box | int) -> object:
            return (
                [n.op for n in nodes[child.start : child.stop]] if isinstance(child, Box) else child
            )

        for _, run in itertools.groupby(children, kind):
            alike = list(run)
            if len(alike) >= _REPEATED and isinstance(whole := _range(alike), Box):
                yield dataclasses.replace(whole, children=_in_ranges(alike), repeats=len(alike))
            else:
                yield from alike

    def box(members: list[int], depth: int) -> Box:
        start, stop = members[0], members[-1] + 1
        children = fill(start, stop, depth)
        if len(children) == 1 and isinstance(children[0], Box):
            return children[0]
        return Box(".".join(paths[start][:depth]), start, stop, children)

    return Box("model", 0, len(nodes), fill(0, len(nodes), 0))


def _in_ranges(children: Sequence[Box | int]) -> tuple[Box | int, ...]:
    while len(children) > MAX_CHILDREN:
        step = min(MAX_CHILDREN, math.ceil(math.sqrt(len(children))))
        children = [_range(children[i : i + step]) for i in range(0, len(children), step)]
    return tuple(children)


def _range(children: Sequence[Box | int]) -> Box | int:
    first, last = children[0], children[-1]
    if len(children) == 1:
        return first
    start = first.start if isinstance(first, Box) else first
    stop = last.stop if isinstance(last, Box) else last + 1
    if isinstance(first, Box) and isinstance(last, Box):
        label = f"{first.label.partition(' to ')[0]} to {last.label.rpartition(' to ')[2]}"
    else:
        label = f"node {start + 1} to node {stop}"
    return Box(label, start, stop, tuple(children))
