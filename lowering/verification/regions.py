"""What a graph says of a result: the parts that were joined in it, and its axis of classes."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.lowering.verification import policy
from fxmend.passes.graph.evaluate import compute, value_of
from fxmend.passes.graph.ops import CASTS, CONVOLUTIONS, MOVES, arguments_of, family_of, ops
from fxmend.passes.graph.qdq import is_qdq
from fxmend.passes.graph.tensors import is_float, is_static, rank_of, tensors_of
from fxmend.passes.rules.float32.paths import is_light, upstream

_JOINS = ops("cat stack hstack vstack dstack column_stack slice_scatter select_scatter")
_COPIES = (MOVES | CASTS | {operator.getitem}) - ops("index_select gather")
_AVERAGES = ops(
    "mean adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d max_pool1d max_pool2d"
    " upsample_bilinear2d upsample_nearest2d"
)
_SATURATING = ops(
    "relu relu6 hardtanh clamp clamp_min sigmoid hardsigmoid softmax exp gelu silu hardswish mish"
    " softplus leaky_relu"
)
_MASKS_AND_SCALES = ops("masked_fill where add sub mul div")
_POWERS = ops("exp exp2 expm1 reciprocal rsqrt softplus pow")
_SCALED = _COPIES | _AVERAGES | ops("mul div add clamp clamp_min")
_PRODUCTS = ops("linear addmm mm bmm matmul")
_COLOURS = (1, 3, 4)


def parts_of(result: Node) -> tuple[Tensor, list[Node]]:
    """The nodes that compute a result's elements, and for each element its place among them."""
    sources: list[Node] = []

    def passes_on(node: Node) -> bool:
        return node.op == "call_function" and family_of(node.target) in _COPIES | _JOINS

    def step(node: Node, known: Mapping[Node, Any]) -> Any:
        if passes_on(node):
            return compute(node, known)
        sources.append(node)
        labels = [torch.tensor(len(sources) - 1.0).expand(t.shape) for t in tensors_of(node)]
        return labels[0] if isinstance(node.meta["val"], Tensor) else labels

    start = _behind(result, _COPIES)
    if family_of(start.target) in _JOINS and is_static(result.meta["val"]):
        try:
            labels = value_of(result, {}, step, lambda n: n.all_input_nodes * passes_on(n))
            return labels.long(), sources
        except (RuntimeError, TypeError):  # a size on the way is dynamic
            pass
    return torch.tensor(0), [start]


def saturates(node: Node) -> bool:
    """Whether its small values mean "off", as a ReLU's or a probability's do."""
    return family_of(_behind(node, _COPIES | _AVERAGES).target) in _SATURATING


def is_switched(node: Node) -> bool:
    """Whether it is a gate or a probability, however it is scaled."""
    return family_of(_behind(node, _SCALED).target) in _SATURATING - _POWERS


def is_power(node: Node) -> bool:
    """Whether it is an exponential, a power or a quotient, however it is scaled."""
    source = _behind(node, _SCALED)
    return family_of(source.target) in _POWERS or _divides_by_a_tensor(source)


def is_masked(result: Node) -> bool:
    """Whether the graph writes a constant into it that stands for minus infinity."""
    behind = upstream([result], lambda node: is_light(node) or is_qdq(node))
    return any(map(_masks, behind))


def _masks(node: Node) -> bool:
    """A mask chooses its fill by a condition, multiplies it by one, or is added whole."""
    op = family_of(node.target)
    if op in ops("mul"):
        return any(isinstance(a, int | float) and a <= policy.MASK for a in node.args)
    is_given = any(a.op == "placeholder" for a in node.all_input_nodes[1:])
    return op in ops("masked_fill where") or (op in ops("add") and is_given)


def is_head(result: Node) -> bool:
    """Whether it is a classifier's: a softmax, or a linear layer that changes the width."""
    source = _behind(result, _COPIES | _AVERAGES | _MASKS_AND_SCALES)
    if family_of(source.target) in ops("linear addmm"):
        weight = source.all_input_nodes[1 if family_of(source.target) in ops("linear") else -1]
        return len(set(map(str, weight.meta["val"].shape))) > 1
    return family_of(source.target) in ops("softmax log_softmax")


def class_axis_of(result: Node) -> int | None:
    """The axis along which a result looks like logits or probabilities."""
    source = _behind(result, _COPIES | _AVERAGES | _MASKS_AND_SCALES)
    op, shape = family_of(source.target), result.meta["val"].shape
    if op in CONVOLUTIONS:
        axis = 1
    elif op in ops("softmax log_softmax"):
        axis = arguments_of(source)["dim"]
    elif op in _PRODUCTS:
        axis = -1
    else:
        return None
    sizes = source.meta["val"].shape
    classes = sizes[axis] if len(sizes) > max(axis, 0) else 1
    if not isinstance(classes, int) or classes < 2 or (op in CONVOLUTIONS and classes in _COLOURS):
        return None
    fitting = (
        a for a in (axis, -1) if -len(shape) <= a < len(shape) and str(shape[a]) == str(classes)
    )
    return next(fitting, None)


def _divides_by_a_tensor(node: Node) -> bool:
    divisor = node.args[1] if family_of(node.target) in ops("div") else None
    return isinstance(divisor, Node) and divisor.op == "call_function"


def _behind(node: Node, passed: frozenset[Any]) -> Node:
    """The first node on the way back, along each one's largest operand, that is not `passed`."""
    while node.op == "call_function" and family_of(node.target) in passed:
        if passed is _SCALED and _divides_by_a_tensor(node):
            break
        operands = [
            a for a in node.all_input_nodes if is_float(a) or node.target is operator.getitem
        ]
        if not operands:
            break
        node = max(operands, key=lambda a: (a.op == "call_function", rank_of(a)))
    return node
