"""Transposed convolutions."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.convolving import (
    Geometry,
    biased,
    by_geometry,
    padded,
    spatial,
)
from fxmend.passes.forms.folding import LARGEST_CONSTANT
from fxmend.passes.graph.ops import Ops, call_by_name, ops
from fxmend.passes.rewriting.rewrite import Declined, Rewrite


class WideOutputPadding(Rule):
    """HTP takes a transposed convolution's `output_padding` only up to 1, and not with groups.

    Otherwise the graph cannot be prepared, or the last rows and columns hold garbage.
    """

    code: str = "CNV006"
    ops: Ops = ops("conv_transpose1d conv_transpose2d conv_transpose3d convolution")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "pads the result explicitly, and then adds the bias"
    witness = Witness(
        lambda x, w: F.conv_transpose2d(x, w, None, 3, 1, 2), (1, 4, 4, 4), w=(4, 4, 3, 3)
    )

    def check(self, call: Call) -> Violation | None:
        message = f"{call.name} has output_padding={call.output_padding}"
        if max(call.output_padding) > 1:
            return Violation(message, None if any(call.padding) else Effect.CRASH)
        if not any(call.output_padding):
            return None
        amounts = zip(spatial(call, "output_padding"), spatial(call, "padding"), strict=True)
        past_the_kernel = any(more > padding for more, padding in amounts)
        depthwise = call.groups == call.weight.shape[0] > 1 == call.weight.shape[1]
        one_channel = call.weight.shape[:2] == (1, 1) and not call.precision.quantized
        if depthwise or (past_the_kernel and (call.groups > 1 or one_channel)):
            return Violation(f"{message} and groups={call.groups}")
        return Violation(message, quiet=True) if past_the_kernel and call.may_tidy else None

    def rewrite(self, call: Call) -> Rewrite:
        return by_geometry(_padded_afterwards, call, spatial(call, "output_padding"))


def _padded_afterwards(
    x: Tensor, weight: Tensor, bias: Any, geometry: Geometry, extra: Any
) -> Tensor:
    stride, margins, dilation, groups = geometry
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(margins) - 1]
    whole = convolve(x, weight, None, stride, 0, 0, groups, dilation)
    amounts = [
        (-before, more - after) for (before, after), more in zip(margins, extra, strict=True)
    ]
    return biased(padded(whole, amounts), bias, len(margins))


class GroupedTransposed(Rule):
    """HTP is wrong for a grouped transposed convolution that is 3-D, or 2-D and quantized.

    A quantized filter has one scale for each output channel of a group, and HTP hands the scales to
    other channels. With fewer such channels than groups, it cannot prepare the graph.
    """

    code: str = "CNV011"
    ops: Ops = ops("conv_transpose2d conv_transpose3d")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "uses one group, with zeros in the filter between the old groups"
    witness = Witness(
        lambda x, w: F.conv_transpose3d(x, w, groups=2), (1, 4, 3, 4, 3), w=(4, 2, 3, 3, 3)
    )

    def check(self, call: Call) -> Violation | None:
        is_volume = call.weight.dim() == 5
        if call.groups == 1 or not (is_volume or call.precision.quantized):
            return None
        message, weight = f"{call.name} has groups={call.groups}", call.producer("weight")
        if is_volume or not weight.is_constant:
            return Violation(message)
        if call.weight.shape[1] < call.groups:
            return Violation(message, Effect.CRASH)
        scales = call.at(call["weight"]).constant().abs().amax((0, 2, 3))
        meant, taken = scales.repeat(call.groups), scales.repeat_interleave(call.groups)
        return Violation(message, quiet=bool((taken - meant).norm() < 0.18 * meant.norm()))

    def rewrite(self, call: Call) -> Rewrite:
        if call.weight.numel() * call.groups > LARGEST_CONSTANT:
            raise Declined("a filter without groups would be too large")
        return Rewrite(_ungrouped, call.node.target, **call.arguments)


def _ungrouped(target: Any, weight: Tensor, groups: int, **others: Any) -> Tensor:
    blocks = weight.reshape(groups, weight.shape[0] // groups, 1, -1)
    dense = blocks * torch.eye(groups, dtype=weight.dtype).reshape(groups, 1, groups, 1)
    dense = dense.reshape(weight.shape[0], -1, *weight.shape[2:])
    return call_by_name(target, {**others, "weight": dense, "groups": 1})
