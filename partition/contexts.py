"""Split a partition whose weights one QNN context cannot hold. Each part becomes a context."""

from __future__ import annotations

from collections.abc import Collection

from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import Partition

from fxmend.passes.graph.tensors import tensors_of

WEIGHTS_OF_CONTEXT = 3 * 2**30
"""HTP loads 4 GB in one context, and the state and activations need some of that."""
_HTP_FLOAT_BYTES = 2


def within_limit(
    partitions: list[Partition], program: ExportedProgram, limit: int
) -> list[Partition]:
    """Give partitions of at most `limit` bytes of weights, unless one operator alone has more."""
    signature = program.graph_signature
    written = set(signature.buffers_to_mutate.values())
    fixed = {s.arg.name for s in signature.input_specs if s.target and s.target not in written}
    parts = [part for each in partitions for part in _parts(each.nodes, fixed, limit)]
    if len(parts) == len(partitions):
        return partitions
    return [Partition(number, nodes) for number, nodes in enumerate(parts)]


def _parts(nodes: Collection[Node], fixed: set[str], limit: int) -> list[list[Node]]:
    """Cut the nodes in their order, each time before the operator whose weights no longer fit."""
    # For a node that only prepares weights, such as their dequantize: it and all behind it.
    behind: dict[Node, list[Node]] = {}
    parts: list[list[Node]] = [[]]
    placed: set[Node] = set()
    held: set[Node] = set()
    for node in sorted(nodes):
        behind |= {a: [a] for a in node.all_input_nodes if a.name in fixed}
        needs = [each for operand in node.all_input_nodes for each in behind.get(operand, ())]
        is_constant = all(operand in behind for operand in node.all_input_nodes)
        if is_constant and all(user in nodes for user in node.users):
            behind[node] = [*needs, node]
            continue
        weights = {each for each in needs if each.name in fixed}
        if held and weights - held and sum(map(_stored_bytes, held | weights)) > limit:
            parts.append([])
            held = set()
        held |= weights
        parts[-1] += [each for each in (*needs, node) if each not in placed and each not in weights]
        placed.update(needs)
    return parts


def _stored_bytes(weight: Node) -> int:
    """Codes of four bits count as a byte, which they take until QNN packs them."""
    return sum(
        t.numel() * (_HTP_FLOAT_BYTES if t.is_floating_point() else t.element_size())
        for t in tensors_of(weight)
    )
