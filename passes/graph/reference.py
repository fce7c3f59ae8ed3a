"""Find q/dq pairs and quantized operators in PT2E's reference representation.

`convert_pt2e(use_reference_representation=True)` spells them out in integer arithmetic.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.ops import aten, family_of
from fxmend.passes.graph.tensors import rank_of


@dataclass(frozen=True)
class Codes:
    """Integer codes that are read. With an `axis`, scale and zero point are nodes."""

    node: Node
    zero_point: Any
    scale: Any = None
    axis: int | None = None
    limits: tuple[int, int] = (-128, 127)


@dataclass(frozen=True)
class ReferenceQuantize:
    operand: Node
    scale: float
    zero_point: int
    limits: tuple[int, int]


@dataclass(frozen=True)
class Linear:
    input: Codes
    weight: Codes
    bias: Node
    bias_scale: float
    multiplier: float
    zero_point: int
    limits: tuple[int, int]


@dataclass(frozen=True)
class Add:
    """The `scale` of each operand is relative to that of the sum."""

    operands: tuple[Codes, Codes]
    zero_point: int
    limits: tuple[int, int]


Form = Codes | ReferenceQuantize | Linear | Add


class _Mismatch(Exception):
    pass


def reference_forms(draft: Draft) -> dict[Node, Form]:
    """Give each form by its last node. A quantization that nothing undoes is the model's own."""
    found: dict[Node, Form] = {}
    if any(getattr(n.meta.get("val"), "dtype", None) is torch.int8 for n in draft.graph.nodes):
        found = {node: form for node in draft.operations if (form := form_at(node))}
    sources = {codes.node for form in found.values() for codes in _read_by(form)}
    is_paired = any(isinstance(found.get(node), ReferenceQuantize) for node in sources)
    return found if is_paired else {}


def form_at(node: Node) -> Form | None:
    for read in (_quantize, _dequantize, _dequantize_channels, _linear, _add):
        with contextlib.suppress(_Mismatch):
            return read(node)
    return None


def _read_by(form: Form) -> tuple[Codes, ...]:
    if isinstance(form, Linear):
        return (form.input,)
    return form.operands if isinstance(form, Add) else (form,) if isinstance(form, Codes) else ()


def _args(node: Any, op: Any, *kinds: Any) -> Any:
    """The arguments of a call of `op`, which must be of these kinds."""
    if not isinstance(node, Node) or family_of(node.target) is not op:
        raise _Mismatch
    if len(node.args) != len(kinds) or node.kwargs or not all(map(isinstance, node.args, kinds)):
        raise _Mismatch
    return node.args


def _cast(node: Any, dtype: torch.dtype) -> Any:
    """The operand of a cast to `dtype`."""
    is_cast = isinstance(node, Node) and family_of(node.target) in (aten.to, aten._to_copy)
    if not is_cast or node.meta["val"].dtype is not dtype:
        raise _Mismatch
    return node.args[0]


def _in_int32(node: Any, op: Any) -> Any:
    """The arguments of `out_dtype(op, torch.int32, ...)`."""
    is_wrapped = isinstance(node, Node) and node.target is torch.ops.higher_order.out_dtype
    if not is_wrapped or family_of(node.args[0]) is not op or node.args[1] is not torch.int32:
        raise _Mismatch
    return node.args[2:]


def _number(value: Any) -> float:
    """A ratio of scales, which export leaves as products and quotients of numbers."""
    if isinstance(value, float):
        return value
    with contextlib.suppress(_Mismatch):
        return math.prod(map(_number, _args(value, aten.mul, object, object)))
    dividend, divisor = map(_number, _args(value, aten.div, object, object))
    return dividend / divisor


def _clamped(node: Any) -> tuple[Node, tuple[int, int]]:
    operand, low, high = _args(node, aten.clamp, Node, int, int)
    return operand, (low, high)


def _saturated(node: Node) -> tuple[Node, int, tuple[int, int]]:
    """What ends each form that gives codes: a zero point is added, and the sum clamped and cast."""
    shifted, limits = _clamped(_cast(node, torch.int8))
    operand, zero_point = _args(shifted, aten.add, Node, int)
    return operand, zero_point, limits


def _centred(node: Any, dtype: torch.dtype, is_clamped: bool = True) -> Codes:
    widened, zero_point = _args(node, aten.sub, Node, int)
    codes = _cast(widened, dtype)
    codes, limits = _clamped(codes) if is_clamped else (codes, (-128, 127))
    if codes.meta["val"].dtype is not torch.int8:
        raise _Mismatch
    return Codes(codes, zero_point, limits=limits)


def _quantize(node: Node) -> ReferenceQuantize:
    whole, zero_point, limits = _saturated(node)
    (quotient,) = _args(_cast(whole, torch.int32), aten.round, Node)
    operand, scale = _args(quotient, aten.div, Node, float)
    return ReferenceQuantize(operand, scale, zero_point, limits)


def _dequantize(node: Node) -> Codes:
    centred, scale = _args(node, aten.mul, Node, float)
    codes = _centred(centred, torch.float32)
    return Codes(codes.node, codes.zero_point, scale, limits=codes.limits)


def _dequantize_channels(node: Node) -> Codes:
    product, axis, _ = _args(node, aten.transpose, Node, int, int)
    centred, scales = _args(product, aten.mul, Node, Node)
    widened, zero_points = _args(_cast(centred, torch.float32), aten.sub, Node, Node)
    codes, limits = _clamped(_args(_cast(widened, torch.int32), aten.transpose, Node, int, int)[0])
    return Codes(codes, zero_points, scales, axis, limits)


def _linear(node: Node) -> Linear:
    scaled, zero_point, limits = _saturated(node)
    total, multiplier = _in_int32(scaled, aten.mul)
    product, bias_codes = _args(total, aten.add, Node, Node)
    bias, bias_scale = _in_int32(bias_codes, aten.div)
    x, weight = (_centred(each, torch.int16) for each in _in_int32(product, aten.linear)[:2])
    return Linear(x, weight, bias, _number(bias_scale), _number(multiplier), zero_point, limits)


def _add(node: Node) -> Add:
    total, zero_point, limits = _saturated(node)
    first, second = map(_rescaled, _args(total, aten.add, Node, Node))
    return Add((first, second), zero_point, limits)


def _rescaled(node: Node) -> Codes:
    try:
        centred, ratio = _in_int32(node, aten.mul)
    except _Mismatch:
        (product,) = _args(_cast(node, torch.int32), aten.round, Node)
        centred, ratio = _args(product, aten.mul, Node, object)
        if not rank_of(centred):
            centred, ratio = ratio, centred
    codes = _centred(centred, torch.int32, is_clamped=False)
    return Codes(codes.node, codes.zero_point, _number(ratio))
