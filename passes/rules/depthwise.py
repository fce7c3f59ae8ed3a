"""Depthwise convolutions."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.witness import IMAGE, Witness
from fxmend.passes.forms.convolving import (
    MOST_WASTE,
    Geometry,
    by_geometry,
    convolved,
    is_depthwise,
    padded,
    spatial,
)
from fxmend.passes.forms.pieces import gathered, take
from fxmend.passes.graph.ops import Ops, ops
from fxmend.passes.rewriting.rewrite import Declined, Rewrite


class DilatedDepthwise(Rule):
    """HTP refuses a depthwise convolution that is both strided and dilated.

    It computes a dilated one wrongly where each input channel has several filters.
    """

    code: str = "CNV005"
    ops: Ops = ops("conv1d conv2d convolution")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "applies the stride, or copies the channels, in a step of its own"
    witness = Witness(
        lambda x, w: F.conv2d(x, w, stride=2, dilation=2, groups=3), IMAGE, w=(3, 1, 2, 2)
    )

    def check(self, call: Call) -> Violation | None:
        if not is_depthwise(call) or call.weight.dim() == 5 or set(call.dilation) == {1}:
            return None
        if set(call.stride) != {1}:
            return Violation("the depthwise convolution is strided and dilated")
        if call.weight.shape[0] > call.groups:
            message = "the depthwise convolution is dilated, and multiplies its channels"
            return Violation(message, Effect.WRONG_RESULT)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        waste = math.prod(spatial(call, "stride"))
        if waste > 1:
            form = _strided_afterwards if waste <= MOST_WASTE else _windows_first
            return by_geometry(form, call)
        if call.weight.shape[1] != 1:
            raise Declined("it is not depthwise")
        return by_geometry(_one_filter_each, call)


def _windows_first(x: Tensor, weight: Tensor, bias: Any, geometry: Geometry) -> Tensor:
    """Gather the windows side by side, so that they tile the image."""
    stride, margins, dilation, groups = geometry
    x, kernel, axes = padded(x, margins), weight.shape[2:], len(stride)
    for dim in range(-axes, 0):
        taps = torch.arange(kernel[dim]) * dilation[dim]
        room = int(x.shape[dim]) - dilation[dim] * (kernel[dim] - 1)
        x = gathered(x, dim, torch.arange(0, room, stride[dim])[:, None] + taps)
    return convolved(x, weight, bias, Geometry(kernel, [(0, 0)] * axes, [1] * axes, groups))


class StridedChannelMultiplier(Rule):
    """At some strides, HTP is wrong for a depthwise convolution that multiplies its channels.

    They are 2 in 1-D, and (1, 2), (2, 1) and (3, 3) in 2-D.
    """

    code: str = "CNV009"
    ops: Ops = ops("conv1d conv2d convolution")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "copies each channel for each of its filters first"
    witness = Witness(lambda x, w: F.conv1d(x, w, stride=2, groups=4), (1, 4, 9), w=(8, 1, 3))

    def check(self, call: Call) -> Violation | None:
        if not is_depthwise(call) or call.weight.dim() == 5:
            return None
        stride = (1, *spatial(call, "stride"))[-2:]
        if stride in ((1, 2), (2, 1), (3, 3)) and call.weight.shape[0] > call.groups:
            return Violation(f"a depthwise convolution multiplies its channels at stride {stride}")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if call.weight.shape[1] != 1:
            raise Declined("it is not depthwise")
        return by_geometry(_one_filter_each, call)


def _one_filter_each(x: Tensor, weight: Tensor, bias: Any, geometry: Geometry) -> Tensor:
    filters = weight.shape[0]
    channels = [place * geometry.groups // filters for place in range(filters)]
    copies = take(x, 1 - weight.dim(), channels)
    return convolved(copies, weight, bias, geometry._replace(groups=filters))


class SmallDepthwiseTiles(Rule):
    """In 8 bits, HTP is wrong for a 1x1 or 2x2 depthwise kernel on few channels at stride 2."""

    code: str = "CNV010"
    ops: Ops = ops("conv2d convolution")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend="qnn", activation_bits=8)
    remedy: str = "convolves at stride 1, and picks from the result"
    witness = Witness(lambda x, w: F.conv2d(x, w, stride=2, groups=3), IMAGE, w=(3, 1, 2, 2))

    def check(self, call: Call) -> Violation | None:
        few = is_depthwise(call) and call.groups == call.weight.shape[0] <= 4
        if few and call.weight.shape[2:] in ((1, 1), (2, 2)) and spatial(call, "stride") == (2, 2):
            return Violation(f"a small depthwise kernel halves {call.groups} channels")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return by_geometry(_strided_afterwards, call)


def _strided_afterwards(x: Tensor, weight: Tensor, bias: Any, geometry: Geometry) -> Tensor:
    axes = len(geometry.stride)
    result = convolved(x, weight, bias, geometry._replace(stride=[1] * axes))
    for dim, step in enumerate(geometry.stride, -axes):
        result = take(result, dim, range(0, result.shape[dim], step))
    return result
