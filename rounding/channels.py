"""Follow an axis of channels through the operators that leave each channel to itself."""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from fxmend.passes.graph.draft import ASSERT_METADATA, Draft
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.ops import PERMUTES, RESHAPES, arguments_of, aten, family_of, ops
from fxmend.passes.graph.qdq import is_transparent, operand_of
from fxmend.passes.graph.tensors import example_shape, is_float, rank_of


def readers(tensor: Node) -> list[Node]:
    """List the users that read the values of a tensor, and not just its type or size."""
    ignored = (ASSERT_METADATA, aten.sym_size.int)
    return [user for user in tensor.users if user.target not in ignored]


def axis_after(node: Node, axis: int) -> int | None:
    """Give the place of its first operand's `axis` in a node that only moves or averages values.

    Axes count from the end. None stands for any other node, and one that cuts or mixes the axis.
    """
    op = family_of(node.target)
    if op not in RESHAPES | PERMUTES | ops("slice select mean") and not is_transparent(node):
        return None
    if not is_float(node) or node.meta["val"].dtype is not operand_of(node).meta["val"].dtype:
        return None
    before, after = (example_shape(each.meta["val"]) for each in (operand_of(node), node))
    rank, given = len(before), arguments_of(node)
    if op in PERMUTES:
        marked = torch.empty([2 if at == rank + axis else 1 for at in range(rank)])
        return list(node.target(marked, *node.args[1:]).shape).index(2) - rank  # type: ignore[operator]
    if op in ops("slice select mean"):
        dims = given.get("dim")
        axes = [dim % rank - rank for dim in ([dims] if isinstance(dims, int) else dims or ())]
        dropped = sum(each > axis for each in axes) if len(after) < rank else 0
        return axis + dropped if axes and axis not in axes else None
    size, stride = before[axis], math.prod(before[rank + axis + 1 :])
    fitting = (at for at, each in enumerate(after) if each == size)
    return next((at - len(after) for at in fitting if math.prod(after[at + 1 :]) == stride), None)


def channel_gain(draft: Draft, node: Node) -> tuple[Node, Node] | None:
    """For a tensor times a constant with one value for each place of its last axis, give both."""
    if node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return None
    fixed = draft.analysis(constants)
    for x, gain in (node.all_input_nodes, node.all_input_nodes[::-1]):
        is_gain = gain in fixed and x not in fixed and is_float(x) and is_float(gain)
        if is_gain and rank_of(x) and gain.meta["val"].shape == x.meta["val"].shape[-1:]:
            return x, gain
    return None
