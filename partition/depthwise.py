"""Large depthwise windows on XNNPACK, which has quick kernels only for small ones."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.convolving import Geometry, geometry_of, margins_of
from fxmend.passes.graph.ops import Ops, aten, ops
from fxmend.passes.graph.work import multiply_adds
from fxmend.passes.rewriting.rewrite import Rewrite

_MOST_TAPS = 25
_WORTH_SPLITTING = 2**18


class LargeDepthwiseWindow(Rule):
    """XNNPACK computes a depthwise window of more than 25 taps channel by channel.

    A 7x7 window then takes over ten times as long as a 5x5 one, and five times as long as the fix.
    """

    code: str = "SLW004"
    ops: Ops = ops("conv1d conv2d")
    effect: Effect = Effect.SLOW
    scope: Scope = Scope(backend="xnnpack")
    remedy: str = "adds up dilated convolutions, each with some of the window's rows"
    witness = Witness(
        lambda x, conv: conv(x),
        (1, 16, 28, 28),
        conv=lambda: torch.nn.Conv2d(16, 16, 7, padding=3, groups=16),
    )

    def check(self, call: Call) -> Violation | None:
        channels, per_group, *window = call.weight.shape
        if call.is_quantized or not (per_group == 1 < channels == call.groups):
            return None
        if math.prod(window) <= _MOST_TAPS or multiply_adds(call.node) < _WORTH_SPLITTING:
            return None
        is_fit = call.producer("weight").is_constant and call.input.dim() == call.weight.dim()
        if not (is_fit and call.input.dtype is torch.float32 and _split(call)):
            return None
        return Violation(f"the depthwise window has {math.prod(window)} taps, more than 25")

    def rewrite(self, call: Call) -> Rewrite:
        operands = call["input"], call["weight"], call["bias"]
        how, (norm, *others) = (geometry_of(call), *_split(call)), call.users
        if others or norm.op is not aten.batch_norm or norm.training:
            return Rewrite(_in_parts, *operands, None, *how)
        # The backend folds a norm into one convolution, and not into a sum of them.
        statistics = [norm[name] for name in ("weight", "bias", "running_mean", "running_var")]
        return Rewrite(_in_parts, *operands, (*statistics, norm.eps), *how).at(norm.node)


def _split(call: Call) -> tuple[Any, ...]:
    """Choose an axis, and sets of its rows that each lie evenly spaced about the middle."""
    window = call.weight.shape[2:]
    axis = max(range(len(window)), key=window.__getitem__)
    size, most = window[axis], _MOST_TAPS // (math.prod(window) // window[axis])
    if most < 2 or any(before != after for before, after in margins_of(call)):
        return ()
    if size % 2 and size // 2 < most:
        return axis, [(0, 2), (1, 2)]
    parts = [(first, size - 1 - 2 * first) for first in range(size // 2)]
    if size % 2:
        parts = [(0, size // 2), *parts[1:]] if most > 2 else [*parts, (size // 2, 1)]
    return axis, parts


def _in_parts(
    x: Tensor, weight: Tensor, bias: Any, norm: Any, geometry: Geometry, axis: int, parts: Any
) -> Tensor:
    """Each of `parts` is a first row and a step. It ends as far before the window's end."""
    if norm:
        gain, shift, mean, variance, eps = norm
        scale = torch.rsqrt(variance + eps) * (1 if gain is None else gain)
        weight = weight * scale.view(-1, *[1] * (weight.dim() - 1))
        bias = ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)
    convolve, total, dim = F.conv1d if x.dim() == 3 else F.conv2d, None, axis + 2
    for first, step in parts:
        padding, dilation = [before for before, _ in geometry.margins], list(geometry.dilation)
        cut = max(0, first * dilation[axis] - padding[axis])
        padding[axis] += cut - first * dilation[axis]
        dilation[axis] *= step
        image = aten.slice.Tensor(x, dim, cut, -cut) if cut else x
        rows = aten.slice.Tensor(weight, dim, first, weight.shape[dim] - first, step)
        part = convolve(
            image, rows, None if first else bias, geometry.stride, padding, dilation, len(weight)
        )
        total = part if total is None else total + part
    assert total is not None
    return total
