"""Narrow a failing stretch of a graph down to a few nodes, in few probes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch.fx import Node

from fxmend.lowering.recovery.cut import is_unit, owner_of
from fxmend.lowering.recovery.minimize import minimize
from fxmend.lowering.worker.failure import Failure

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


def shrink(units: list[Node], failure: Failure, probe: Probe) -> Stretch:
    """The fewest nodes that fail as `units` do."""
    last = failure

    def fails_alike(part: list[Node]) -> bool:
        nonlocal last
        if alike := (found := probe(part)) and found.is_like(failure):
            last = found
        return bool(alike)

    return minimize(units, fails_alike), last
