"""Transposed convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.col_im import col2im
from fxmend.passes.forms.convolving import (
    MOST_WASTE,
    Geometry,
    biased,
    by_geometry,
    convolved,
    padded,
    spatial,
)
from fxmend.passes.forms.pieces import gathered_or_zero, joined, raised
from fxmend.passes.graph.ops import Ops, call_by_name, ops
from fxmend.passes.graph.qdq import Encoding, is_dq
from fxmend.passes.rewriting.rewrite import Rewrite
from fxmend.passes.rules.quantizer import by_loss

# Up to this many groups, each gets a node of its own.
_FEW_GROUPS = 4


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
        return Violation.precaution(message, Feature.TIDYING) if past_the_kernel else None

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
    remedy: str = "computes each group by itself, or all by an ordinary grouped convolution"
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
        return by_loss(message, _error_of_swapped_scales(call))

    def rewrite(self, call: Call) -> Rewrite:
        if call.groups <= _FEW_GROUPS:
            return Rewrite(_group_by_group, call.node.target, **call.arguments)
        few_zeros = math.prod(spatial(call, "stride")) <= MOST_WASTE or call.weight.dim() == 5
        form = spread_out if few_zeros else _pointwise_first
        return by_geometry(form, call, list(call.result.shape))


def _error_of_swapped_scales(call: Call) -> float:
    if is_dq(call["weight"]) and Encoding.of(call["weight"]).is_plain:
        return 0.0
    scales = call.at(call["weight"]).constant().abs().amax((0, 2, 3))
    meant, taken = scales.repeat(call.groups), scales.repeat_interleave(call.groups)
    return float((taken - meant).norm() / meant.norm().clamp_min(1e-30))


def _group_by_group(target: Any, groups: int, **given: Any) -> Tensor:
    channels = 1 - given["weight"].dim()
    results = []
    for group in range(groups):
        part = {
            name: given[name].narrow(dim, group * size, size)
            for name, dim in (("input", channels), ("weight", 0), ("bias", 0))
            if given[name] is not None and (size := given[name].shape[dim] // groups)
        }
        results.append(call_by_name(target, {**given, **part, "groups": 1}))
    return joined(results, channels % results[0].dim())


def _by_output(weight: Tensor, groups: int) -> Tensor:
    """A transposed filter as (groups, outputs of a group, inputs of a group, taps)."""
    return weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1).transpose(1, 2)


def spread_out(
    x: Tensor, weight: Tensor, bias: Any, geometry: Geometry, shape: list[int]
) -> Tensor:
    """An ordinary convolution of the image with zeros between its pixels."""
    stride, margins, dilation, groups = geometry
    axes = len(stride)
    for dim in range(-axes, 0):
        reach = dilation[dim] * (weight.shape[dim] - 1)
        spread = torch.arange(int(shape[dim]) + reach) - reach + margins[dim][0]
        places = spread // stride[dim]
        real = (spread % stride[dim] == 0) & (places >= 0) & (places < int(x.shape[dim]))
        x = gathered_or_zero(x, dim, places, real)
    filters = _by_output(weight, groups).flip(3)
    filters = filters.reshape(-1, filters.shape[2], *weight.shape[2:])
    return convolved(x, filters, bias, Geometry([1] * axes, [(0, 0)] * axes, dilation, groups))


def _pointwise_first(
    x: Tensor, weight: Tensor, bias: Any, geometry: Geometry, shape: list[int]
) -> Tensor:
    """Each pixel makes its window as channels, and the windows are then added up."""
    filters = _by_output(weight, geometry.groups).transpose(2, 3)
    filters = filters.reshape(-1, filters.shape[3], 1, 1)
    windows = F.conv2d(raised(x, 4), filters, groups=geometry.groups).flatten(2)
    image = overlap_added(windows, x.shape[-2:], weight.shape[2:], geometry, shape[-2:])
    return biased(image.reshape(shape), bias, 2)


def overlap_added(
    windows: Tensor,
    counts: Sequence[int],
    kernel: Sequence[int],
    geometry: Geometry,
    wanted: Sequence[int],
) -> Tensor:
    """What a 2-D transposed convolution makes of its windows, given as fold takes them."""
    stride, margins, dilation, _ = geometry
    spans = zip(counts, stride, dilation, kernel, strict=True)
    full = [(count - 1) * s + d * (k - 1) + 1 for count, s, d, k in spans]
    crops = zip(margins, wanted, full, strict=True)
    image = col2im(windows, full, kernel, dilation, [0, 0], stride)
    return padded(image, [(-before, size + before - had) for (before, _), size, had in crops])
