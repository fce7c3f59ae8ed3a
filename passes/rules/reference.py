"""PT2E's reference representation."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import Rule, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.ops import MOVES, family_of
from fxmend.passes.graph.qdq import Encoding, is_q, operand_of, quantized
from fxmend.passes.graph.reference import (
    Add,
    Codes,
    Form,
    Linear,
    ReferenceQuantize,
    form_at,
    reference_forms,
)
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

_OUT_DTYPE: Any = torch.ops.higher_order.out_dtype
_INT8 = (-128, 127)


def _spelt_out(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    def saturated(whole: Tensor) -> Tensor:
        return (whole + 0).clamp(*_INT8).to(torch.int8)

    def wide(op: Any, *operands: Any) -> Tensor:
        return _OUT_DTYPE(op, torch.int32, *operands)

    codes, aten = saturated((x / 0.03).round().to(torch.int32)), torch.ops.aten
    centred = (each.clamp(*_INT8).to(torch.int16) - 0 for each in (codes, weight))
    total = wide(aten.linear.default, *centred, None) + wide(aten.div.Tensor, bias, 3e-4)
    return (saturated(wide(aten.mul.Tensor, total, 0.005)).clamp(*_INT8).float() - 0) * 0.06


class ReferenceRepresentation(Rule):
    """`use_reference_representation=True` spells quantized operators out in integer arithmetic.

    ExecuTorch fails on the `out_dtype` in a linear layer, and no backend knows the rest for what it
    is. The reference cuts towards zero where q/dq rounds, so the fix may move a code by one.
    """

    code: str = "REF001"
    effect: Effect = Effect.CRASH
    remedy: str = "writes the arithmetic as the q/dq pairs that it stands for"
    exact: bool = False
    comes_first: bool = True
    help: str = "Call convert_pt2e without use_reference_representation."
    witness = Witness(
        _spelt_out,
        (3, 8),
        weight=lambda: torch.randint(-90, 90, (4, 8), dtype=torch.int8),
        bias=(4,),
        target="xnnpack",
    )

    def check(self, call: Call) -> Violation | None:
        forms = call.analysis(reference_forms)
        if call.node not in forms:
            return None
        message = "the model is in PT2E's reference representation"
        if not (crashes := call.analysis(_with_out_dtype)):
            return Violation.precaution(message, Feature.TIDYING)
        return Violation(message, quiet=call.node is not crashes[0])

    def rewrite(self, call: Call) -> Rewrite:
        if not (form := _as_it_stands(call)):
            raise Declined("it is not in the reference representation")
        if isinstance(form, ReferenceQuantize):
            rewrite = Rewrite(_quantized, form.operand, form.scale, form.zero_point, form.limits)
        elif isinstance(form, Codes):
            rewrite = Rewrite(_dequantized, *_read(form, form.scale))
        elif isinstance(form, Linear):
            x = _read(form.input, scale := _scale_of(form.input))
            weight = _read(form.weight, form.bias_scale / scale)
            result = form.bias_scale / form.multiplier, form.zero_point, form.limits
            rewrite = Rewrite(_linear, x, weight, form.bias, result)
        else:
            scale = _scale_of(form.operands[0]) / form.operands[0].scale
            operands = [_read(codes, codes.scale * scale) for codes in form.operands]
            rewrite = Rewrite(_sum, operands, scale, form.zero_point, form.limits)
        return rewrite.unfolded()


def _with_out_dtype(draft: Draft) -> list[Node]:
    """The last nodes of the forms, if ExecuTorch fails on any. Those of operators come first."""
    forms = draft.analysis(reference_forms)
    if not any(node.target is _OUT_DTYPE for node in draft.operations):
        return []
    return sorted(forms, key=lambda node: not isinstance(forms[node], Linear | Add))


def _as_it_stands(call: Call) -> Form | None:
    """The form again, since the fixes of those before it have replaced its operands."""
    return form_at(call.node) if call.node in call.analysis(reference_forms) else None


def _writer_of(codes: Codes) -> Encoding | None:
    node = codes.node
    while family_of(node.target) in MOVES:
        node = operand_of(node)
    return Encoding.of(node) if is_q(node) else None


def _scale_of(codes: Codes) -> float:
    """The arithmetic holds only ratios of scales, so the quantize before it has to tell."""
    if not (writer := _writer_of(codes)):
        raise Declined("the scale of its operand is not known")
    return float(writer.scale)


def _read(codes: Codes, scale: Any) -> tuple[Any, ...]:
    """The arguments of a dequantize. A scale that was derived gives way to that of the quantize."""
    writer = _writer_of(codes)
    if writer and codes.axis is None and math.isclose(writer.scale, scale, rel_tol=1e-6):
        return codes.node, writer.scale, codes.zero_point, writer.quant_min, writer.quant_max
    axis = () if codes.axis is None else (codes.axis,)
    return codes.node, scale, codes.zero_point, *axis, *codes.limits


def _quantized(x: Tensor, scale: float, zero_point: int, limits: Any) -> Tensor:
    return quantized.quantize_per_tensor.default(x, scale, zero_point, *limits, torch.int8)


def _dequantized(codes: Tensor, scale: Any, *rest: Any) -> Tensor:
    by_channel = isinstance(scale, Tensor)
    op = quantized.dequantize_per_channel if by_channel else quantized.dequantize_per_tensor
    return op.default(codes, scale, *rest, torch.int8)


def _linear(x: Any, weight: Any, bias: Tensor, result: Any) -> Tensor:
    return _quantized(F.linear(_dequantized(*x), _dequantized(*weight), bias), *result)


def _sum(operands: Any, scale: float, zero_point: int, limits: Any) -> Tensor:
    """A sum with a ReLU is one whose least code is the zero point."""
    total = _dequantized(*operands[0]) + _dequantized(*operands[1])
    has_relu = limits[0] == zero_point
    return _quantized(total.relu() if has_relu else total, scale, zero_point, (-128, limits[1]))


class WiderResult(Rule):
    """ExecuTorch cannot lower `out_dtype`, which computes an operator in a wider type.

    This is for those that REF001 leaves, as in dynamic quantization. The fix gives the same values.
    """

    code: str = "REF002"
    effect: Effect = Effect.CRASH
    remedy: str = "casts the operands, and calls the operator itself"
    witness = Witness(
        lambda x: _OUT_DTYPE(torch.ops.aten.mul.Tensor, torch.int32, x, 0.5),
        lambda: torch.randint(-90, 90, (3, 8), dtype=torch.int8),
        target="portable",
    )

    def check(self, call: Call) -> Violation | None:
        if call.node.target is not _OUT_DTYPE:
            return None
        is_covered = bool(call.analysis(_with_out_dtype))
        return Violation("ExecuTorch has no out_dtype", quiet=is_covered)

    def rewrite(self, call: Call) -> Rewrite:
        if call.node.target is not _OUT_DTYPE:
            raise Declined("it is no out_dtype")
        return Rewrite(_widened, *call.node.args)


def _widened(op: Any, dtype: torch.dtype, *operands: Any) -> Tensor:
    tensors = [each for each in operands if isinstance(each, Tensor)]
    wide = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), dtype)
    return op(*(each.to(wide) if isinstance(each, Tensor) else each for each in operands)).to(dtype)


class Reference(RuleSet):
    preconditions: tuple[Rule, ...] = (ReferenceRepresentation(), WiderResult())
