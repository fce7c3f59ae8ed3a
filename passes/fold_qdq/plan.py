"""Which q/dq pairs fold into their tensors' encodings, and which must stay as requantizations."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from fxmend.passes.graph.qdq import Encoding, is_dq, is_q, operand_of


@dataclass(frozen=True)
class FoldPlan:
    """Nodes by name. A q or dq node that is in no field stays as it is."""

    encodings: dict[str, Encoding] = field(default_factory=dict)
    """Float tensors that take over the encoding of the pairs after them."""
    weights: dict[str, Encoding] = field(default_factory=dict)
    """The dequantize nodes of stored codes."""
    requantizations: dict[str, Encoding] = field(default_factory=dict)
    """The quantize nodes that become an explicit change of encoding."""
    folded: dict[str, str] = field(default_factory=dict)
    """Each q or dq node that goes, and the tensor that its readers get instead."""


def plan_fold(graph: Graph, is_stored: Callable[[Node], bool], unfit: Collection[Node]) -> FoldPlan:
    """The pairs of the `unfit` quantize nodes do not fold."""
    plan = FoldPlan()
    for node in graph.nodes:
        if is_dq(node) and is_stored(operand_of(node)):
            plan.weights[node.name] = Encoding.of(node)
        elif is_matched(node):
            _plan_pair(plan, node, node not in unfit)
    return plan


def is_matched(node: Node) -> bool:
    """Whether this quantizes, and all that reads it dequantizes with the same encoding."""
    return is_q(node) and all(
        is_dq(user) and Encoding.of(user) == Encoding.of(node) for user in node.users
    )


def _plan_pair(plan: FoldPlan, quantize: Node, folds: bool) -> None:
    encoding, operand = Encoding.of(quantize), operand_of(quantize)
    tensor = plan.folded.get(operand.name, operand.name)
    if folds and not is_dq(operand):
        plan.encodings[tensor] = encoding
    # A dequantize that stays in the graph has no encoding for its readers to take over.
    if folds and (tensor in plan.weights or tensor != operand.name or not is_dq(operand)):
        plan.folded[quantize.name] = tensor
    else:
        plan.requantizations[tensor := quantize.name] = encoding
    plan.folded.update(dict.fromkeys((user.name for user in quantize.users), tensor))


def apply_fold(
    graph: Graph, plan: FoldPlan, requantize: Callable[[Node, Node], Node]
) -> dict[str, Node]:
    """Take the pairs out of `graph`, and return the node that stands for each name of the plan.

    `requantize(tensor, quantize_node)` makes the node for an explicit requantization.
    """
    nodes = {node.name: node for node in graph.nodes}
    gone = [n for name, n in nodes.items() if name in plan.folded or name in plan.requantizations]
    for node in gone:
        if node.name in plan.requantizations:
            with graph.inserting_before(node):
                nodes[node.name] = requantize(operand_of(node), node)
        else:
            nodes[node.name] = nodes[plan.folded[node.name]]
        node.replace_all_uses_with(nodes[node.name])
    for node in reversed(gone):
        graph.erase_node(node)
    return nodes
