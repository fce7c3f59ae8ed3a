"""A draft and its faults, in the words of a report."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from fxmend.diagnostics import Finding
from fxmend.diagnostics.report import GraphNode
from fxmend.passes.graph.draft import ASSERT_METADATA, Draft
from fxmend.passes.graph.marks import origin_of
from fxmend.passes.graph.ops import op_name
from fxmend.passes.graph.qdq import behind_qdq, is_qdq, readers_of
from fxmend.passes.graph.source import source_of
from fxmend.passes.graph.tensors import describe


def finding_at(node: Node, **fields: Any) -> Finding:
    """A finding that points at `node`'s source line, unless it is given a `source`."""
    # Inputs, weights and q/dq pairs have no line of their own.
    near = (
        [node, behind_qdq(node), *readers_of(node)] if is_qdq(node) else [node, *readers_of(node)]
    )
    shown = next((n for n in near if n.meta.get("stack_trace") and not is_qdq(n)), node)
    operands = describe([a.meta.get("val") for a in node.all_input_nodes[:1]])
    shapes = " -> ".join(filter(None, (operands, describe(node.meta.get("val")))))
    return Finding(
        source=fields.pop("source", None) or source_of(shown),
        nodes=(origin_of(shown if is_qdq(node) else node),),
        operator=f"{op_name(node)}, {shapes}",
        **fields,
    )


def outline(draft: Draft) -> tuple[GraphNode, ...]:
    """The graph for a report's picture."""
    shown = {n for n in draft.operations if not is_qdq(n) and n.target is not ASSERT_METADATA}
    shown.update(draft.inputs)
    return tuple(
        GraphNode(
            name=node.name,
            op=op_name(node),
            inputs=tuple(a.name for a in map(behind_qdq, node.all_input_nodes) if a in shown),
            shapes=describe(node.meta.get("val")),
            source=source_of(node),
        )
        for node in draft.graph.nodes
        if node in shown
    )
