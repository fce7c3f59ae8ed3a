"""The number format of a node, which need not be the target's."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

from torch.fx import Node

from fxmend.diagnostics import Target
from fxmend.diagnostics.capabilities import FP32, INT8, Precision
from fxmend.passes.graph import qdq
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark, origin_of
from fxmend.passes.graph.ops import MOVES, aten, family_of
from fxmend.passes.graph.qdq import Encoding, is_dq, is_q, is_qdq, is_quantized, is_transparent
from fxmend.passes.graph.tensors import is_float_tensor, tensors_of
from fxmend.passes.graph.work import multiply_adds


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


def work_by_precision(draft: Draft, target: Target) -> Counter[str]:
    """Count a quantized graph's multiply-adds by the name of their precision."""
    found: Counter[str] = Counter()
    for node in filter(multiply_adds, draft.operations):
        found[_product_precision(draft, node, target)] += multiply_adds(node)
    return found


def work_by_origin(draft: Draft, target: Target) -> tuple[Counter[str], int]:
    """Count the multiply-adds in the target's own precision by the model's nodes, and all."""
    found: Counter[str] = Counter()
    for node in filter(multiply_adds, draft.operations):
        if _product_precision(draft, node, target) == target.numbers.name:
            found[origin_of(node)] += multiply_adds(node)
    return found, sum(map(multiply_adds, draft.operations))


def _product_precision(draft: Draft, node: Node, target: Target) -> str:
    """Name the precision of a product by the bits of both factors, as in `16a8w`."""
    factors = node.args[1:3] if family_of(node.target) is aten.addmm else node.args[:2]
    coded = [dq for factor in factors if (dq := _dequantized_by(factor))]
    # A float operator may stand between quantized ones, and read what they give.
    is_quantized = _quantizers(node) or any(qdq.operand_of(dq) in draft.stored for dq in coded)
    if len(coded) < 2 or not is_quantized or Mark.FLOAT.of(node):
        is_delegated = target.has_floats and not Mark.CPU.of(node)
        return (target.capabilities.floats if is_delegated else FP32).name
    weights, activations = sorted(map(qdq.bits_of, coded))
    is_dynamic = any(not draft.stored.keys() >= set(dq.all_input_nodes[1:]) for dq in coded)
    for known in target.capabilities.precisions:
        bits = known.activation_bits, known.weight_bits
        if bits == (activations, weights) and known.dynamic == is_dynamic:
            return known.name
    return f"{activations}{'d' if is_dynamic else ''}a{weights}w"


def _dequantized_by(node: Any) -> Node | None:
    while not qdq.dequantizes(node):
        if node.op != "call_function" or not (
            family_of(node.target) in MOVES or is_transparent(node)
        ):
            return None
        node = node.args[0]
    return node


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
