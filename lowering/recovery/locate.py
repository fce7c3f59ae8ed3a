"""Narrow a failing stretch of a graph down to a few nodes, in few probes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch.fx import Node

from fxmend.lowering.failure import Failure
from fxmend.lowering.recovery.cut import is_unit, owner_of

Probe = Callable[[Sequence[Node]], Failure | None]
Stretch = tuple[list[Node], Failure]


def around(node: Node, within: Sequence[Node]) -> list[Node]:
    """A node with what it reads and what reads it, since many faults need their neighbours."""
    near = {node, *map(owner_of, node.all_input_nodes)}
    pending = list(node.users)
    for user in pending:
        if is_unit(user):
            near.add(user)
        else:
            pending += user.users
    return [unit for unit in within if unit in near]


def near_suspect(suspect: Node, within: Sequence[Node], probe: Probe) -> Stretch | None:
    """The fewest nodes that fail, if the suspect does so alone or with its neighbours."""
    if found := probe([suspect]):
        return [suspect], found
    near = around(suspect, within)
    if len(near) > 1 and (found := probe(near)):
        return shrink(near, found, probe)
    return None


def across_middle(units: list[Node], failure: Failure, probe: Probe) -> Stretch:
    """For a stretch that fails where neither half does: widen from the middle until it fails."""
    middle, reach = len(units) // 2, 2
    while reach < middle:
        part = units[middle - reach : middle + reach]
        if found := probe(part):
            return part, found
        reach *= 2
    return units, failure


def shrink(units: list[Node], failure: Failure, probe: Probe) -> Stretch:
    """Drop ever smaller runs of nodes for as long as the rest fails in the same way."""
    size = len(units) // 2
    while size:
        start = 0
        while start < len(units) and len(units) > size:
            rest = units[:start] + units[start + size :]
            if (found := probe(rest)) and found.is_like(failure):
                units, failure = rest, found
            else:
                start += size
        size = min(size // 2, len(units) // 2) or int(size > 1 and len(units) > 1)
    return units, failure


def narrow(units: list[Node], failure: Failure, probe: Probe) -> Stretch:
    """The fewest nodes that fail as `units` do."""

    def alike(part: Sequence[Node]) -> Failure | None:
        found = probe(part)
        return found if found and found.is_like(failure) else None

    for suspect in (unit for unit in units if unit.name in failure.suspects):
        if stretch := near_suspect(suspect, units, alike):
            return stretch
    while len(units) > 2:
        middle = len(units) // 2
        for half in (units[:middle], units[middle:]):
            if found := alike(half):
                units, failure = half, found
                break
        else:
            return shrink(*across_middle(units, failure, alike), alike)
    return shrink(units, failure, alike)
