"""Paths through a graph along operators that are cheap enough to run in float32 anywhere."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable

from torch.fx import Node

from fxmend.passes.graph.evaluate import data_operands
from fxmend.passes.graph.ops import CASTS, FILLS, FILLS_LIKE, MOVES, family_of, is_elementwise, ops

_PATCHES = ops(
    "cat stack pad constant_pad_nd roll index index_put index_copy scatter slice_scatter"
    " select_scatter where masked_fill"
)
COPIES = MOVES | CASTS | _PATCHES | FILLS | FILLS_LIKE | {operator.getitem}
"""These put values in other places, and compute none."""
_REDUCTIONS = ops(
    "sum mean amax amin max min cumsum diff var std softmax log_softmax nansum nanmean"
    " linalg_vector_norm outer arange index_add scatter_add isfinite"
)


def is_light(node: Node) -> bool:
    """Whether the node's work is about one step for each element."""
    return is_elementwise(node) or family_of(node.target) in COPIES | _REDUCTIONS


def is_outer_product(node: Node) -> bool:
    if family_of(node.target) not in ops("matmul bmm mm"):
        return False
    left, right = (operand.meta["val"] for operand in node.args[:2])  # type: ignore[union-attr]
    return min(left.dim(), right.dim()) > 1 and str(left.shape[-1]) == "1"


def upstream(ends: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
    """The ends and all that they read, looking behind each node that `passes`."""
    pending = list(ends)
    found = set(pending)
    while pending:
        if passes(node := pending.pop()):
            new = set(data_operands(node)) - found
            found |= new
            pending += new
    return found
