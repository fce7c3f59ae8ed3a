"""The layout that ExecuTorch's own LayoutTransform would give each node of an ATen graph.

That pass floods outwards from each image operator, through all that a table calls agnostic.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Node

from fxmend.layout.demands import IMAGE_OPS, SOFTMAXES
from fxmend.passes.checking.call import Call
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.ops import FILLS_LIKE, SPLITS, arguments_of, aten, family_of, ops
from fxmend.passes.graph.qdq import is_transparent, operand_of, readers_of
from fxmend.passes.graph.tensors import rank_of

# ExpandBroadcastTensorShape puts a view in front of these operators' lower-rank operands.
RANK_EXPANDING = ops("add sub rsub mul div addcmul addcdiv lerp")
_NEED_KEEPDIM = ops("amax max min mean sum")
# The ATen operators that are, or fall apart into, those of the stock table.
_AGNOSTIC = (RANK_EXPANDING | _NEED_KEEPDIM | SPLITS | FILLS_LIKE | {operator.getitem}) | ops(
    "celu expm1 hardshrink log10 log1p log2 log_sigmoid reciprocal remainder softplus softshrink"
    " tril triu"
    " abs amin asin atan bitwise_and bitwise_or bitwise_xor bmm cat ceil clamp clamp_max clamp_min"
    " constant_pad_nd cumsum elu eq exp flip floor floor_divide ge"
    " gelu glu gt hardsigmoid hardswish"
    " hardtanh le leaky_relu log logical_and logical_not lt"
    " masked_fill maximum minimum narrow ne neg"
    " pad prelu reflection_pad1d reflection_pad2d relu relu6 repeat roll round scatter scatter_add"
    " scatter_reduce selu sigmoid sign silu slice sort sqrt threshold tile topk trunc where"
)
# A fused operator is gone before the pass runs, and these fall apart into two or more nodes.
_NODES = {aten.batch_norm: 0, aten.silu: 2, aten.max_pool2d: 2}


@dataclass(frozen=True)
class StockLayout:
    channels_last: set[Node]
    depth: dict[Node, int]
    """How many nodes deep the pass's recursion is when it marks each."""


def on_device_last(call: Call) -> bool:
    """Whether the stock pass makes the node channels-last."""
    return call.node in call.analysis(flood).channels_last


def _is_seed(node: Node) -> bool:
    op = family_of(node.target)
    if op in SOFTMAXES - {aten._safe_softmax}:
        return rank_of(node) > 0 and arguments_of(node)["dim"] % rank_of(node) != rank_of(node) - 1
    name = getattr(op, "__name__", "")
    # A 1-D or unbatched convolution or pool sits between views, which end the flood.
    wrong_rank = any(
        f"{axes}d" in name and (axes == 1 or rank_of(node) != axes + 2) for axes in (1, 2, 3)
    )
    return op in IMAGE_OPS and not wrong_rank


def _is_agnostic(node: Node) -> bool:
    op = family_of(node.target)
    if op is operator.getitem:
        return _is_agnostic(operand_of(node)) or _is_seed(operand_of(node))
    given = arguments_of(node)
    if op in _NEED_KEEPDIM and "other" not in given:
        return bool(given.get("keepdim"))
    if op is aten.pad:
        return given["mode"] == "constant" or (given["mode"], len(given["pad"])) == ("reflect", 4)
    return op in _AGNOSTIC


def neighbours(node: Node) -> Iterator[Node]:
    """Operands and then readers, but none that a view stands between."""
    for operand in node.all_input_nodes:
        while is_transparent(operand):
            operand = operand_of(operand)
        if not _is_expanded(operand, node):
            yield operand
    yield from (reader for reader in readers_of(node) if not _is_expanded(node, reader))


def _is_expanded(operand: Node, reader: Node) -> bool:
    return family_of(reader.target) in RANK_EXPANDING and rank_of(operand) != rank_of(reader)


def _is_flooded(node: Node) -> bool:
    is_tensor = node.op == "call_function" and rank_of(node) > 0
    return is_tensor and (_is_agnostic(node) or _is_seed(node))


def flood(draft: Draft) -> StockLayout:
    depth: dict[Node, int] = {}
    for seed in draft.operations:
        if seed in depth or not _is_seed(seed):
            continue
        depth[seed] = 1
        path = [(seed, neighbours(seed))]
        while path:
            parent, rest = path[-1]
            node = next(rest, None)
            if node is None:
                path.pop()
            elif node not in depth and _is_flooded(node):
                depth[node] = depth[parent] + _NODES.get(family_of(node.target), 1)
                path.append((node, neighbours(node)))
    return StockLayout(set(depth), depth)
