"""The number format of a node, which need not be the target's."""

from __future__ import annotations

import operator

from torch.fx import Node

from fxmend.diagnostics import Target
from fxmend.diagnostics.capabilities import INT8, Precision
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.qdq import Encoding, is_dq, is_q, is_qdq, is_quantized, is_transparent
from fxmend.passes.graph.tensors import is_float_tensor, tensors_of


def precision_of(draft: Draft, node: Node, target: Target) -> Precision:
    offered = target.capabilities
    if Mark.FLOAT.of(node):
        return offered.floats
    if not draft.analysis(is_quantized):
        return target.numbers
    pairs = [node] if is_qdq(node) else _quantizers(node) or _dequantizers(node)
    if not pairs:
        tensors = [tensor for near in (node, *node.all_input_nodes) for tensor in tensors_of(near)]
        return offered.floats if any(map(is_float_tensor, tensors)) else target.numbers
    if is_dq(pairs[0]) and not is_q(pairs[0].all_input_nodes[0]) and target.quantized:
        return target.numbers  # a weight's codes say nothing of the activations
    return offered.with_activations(16 if Encoding.of(pairs[0]).is_wide else 8) or INT8


def _quantizers(node: Node) -> list[Node]:
    pending = list(node.users)
    for user in pending:
        if (is_transparent(user) and not is_q(user)) or user.target is operator.getitem:
            pending += user.users
    return list(filter(is_q, pending))


def _dequantizers(node: Node) -> list[Node]:
    pending = list(node.all_input_nodes)
    for operand in pending:
        if is_transparent(operand) and not is_dq(operand):
            pending += operand.all_input_nodes[:1]
    return list(filter(is_dq, pending))
