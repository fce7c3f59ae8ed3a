"""The inputs beyond which an activation function is constant, and so need no codes."""

from __future__ import annotations

from torch.fx import Node

from fxmend.passes.graph.ops import arguments_of, aten, family_of

# GELU only nears zero. Below -5 it is within 2e-6 of it, which no code tells apart.
_ENDS = {
    aten.relu: (0.0, None),
    aten.relu6: (0.0, 6.0),
    aten.hardswish: (-3.0, None),
    aten.hardsigmoid: (-3.0, 3.0),
    aten.gelu: (-5.0, None),
}


def unsaturated_range(node: Node) -> tuple[float | None, float | None] | None:
    """Give the bounds to which the node's input can be clipped with no change to its result."""
    if family_of(node.target) is aten.hardtanh:
        return arguments_of(node)["min_val"], arguments_of(node)["max_val"]
    return _ENDS.get(family_of(node.target))
