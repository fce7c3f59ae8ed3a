"""Pools in forms that cost what the pool costs, and in which a window reads only its own places."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.passes.forms.pieces import along, around_axis, gathered, gathered_or_zero, with_size
from fxmend.passes.rewriting.rewrite import SMALL_CONSTANT


class Sliding(NamedTuple):
    """Windows of one length along an axis."""

    size: int
    windows: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        """The length that the windows cover, from the start of the padding."""
        return (self.windows - 1) * self.stride + self.dilation * (self.kernel - 1) + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the padding, as it may in ceil mode."""
        return max(0, self.reach - self.size - 2 * self.padding)

    def places(self) -> Tensor:
        """What each tap of each window reads. One in the padding reads the nearest real tap."""
        starts = torch.arange(self.windows) * self.stride - self.padding
        first = (-(starts // self.dilation)).clamp(min=0)
        last = (self.size - 1 - starts) // self.dilation
        taps = torch.arange(self.kernel)[:, None].maximum(first).minimum(last)
        return starts + taps * self.dilation

    def divisors(self, count_padding: bool) -> list[int]:
        """What an average divides the sum of each window by."""
        margin = self.padding if count_padding else 0
        starts = range(-self.padding, self.windows * self.stride - self.padding, self.stride)
        return [min(s + self.kernel, self.size + margin) - max(s, -margin) for s in starts]


class Adaptive(NamedTuple):
    """The windows of an adaptive pool along an axis."""

    size: int
    windows: int

    @property
    def kernel(self) -> int:
        """The length of the longest window."""
        latest = self.windows - math.gcd(self.size, self.windows)
        return -(-(self.size + latest) // self.windows)

    def bounds(self) -> tuple[Tensor, Tensor]:
        edges = torch.arange(self.windows) * self.size
        return edges // self.windows, -(-(edges + self.size) // self.windows)

    def places(self) -> Tensor:
        """What each tap of each window reads. A short window reads its last place again."""
        first, end = self.bounds()
        return (first + torch.arange(self.kernel)[:, None]).minimum(end - 1)


def maxima(x: Tensor, axes: Sequence[Sliding | Adaptive]) -> Tensor:
    """A max pool over the last axes. Reading a place twice changes no maximum."""
    for dim in range(-1, -len(axes) - 1, -1):
        axis = axes[dim]
        if axis.kernel > 1:
            lines = around_axis(x, dim)
            # Unlike `amax`, a pool gives the first of equal values, which shows in a zero's sign.
            taps = gathered(lines, 1, axis.places()).reshape(1, lines.shape[0], axis.kernel, -1)
            pooled = F.max_pool2d(taps, (axis.kernel, 1), (axis.kernel, 1))
            x = pooled.reshape(with_size(x.shape, dim, axis.windows))
        elif axis.windows != axis.size:
            x = gathered(x, dim, axis.places())
    return x


def adaptive_averages(x: Tensor, axes: Sequence[Adaptive]) -> Tensor:
    """An adaptive average pool over the last axes. Short windows are filled up with zeros."""
    for dim in range(-1, -len(axes) - 1, -1):
        axis = axes[dim]
        if axis.windows == axis.size:
            continue
        lines, (first, end) = around_axis(x, dim), axis.bounds()
        # Where the sizes have this much in common, all the windows are equally long.
        even = axis.size + axis.windows - math.gcd(axis.size, axis.windows)
        if even == axis.kernel * axis.windows:
            taps, factors = gathered(lines, 1, axis.places()), None
        else:
            places = first + torch.arange(axis.kernel)[:, None]
            taps = gathered_or_zero(lines, 1, places, places < end)
            factors = along(axis.kernel / (end - first).double(), x, dim)
        # A sum could overflow in fp16 where the mean does not.
        means = taps.reshape(lines.shape[0], axis.kernel, -1).mean(1)
        x = means.reshape(with_size(x.shape, dim, axis.windows))
        x = x if factors is None else x * factors
    return x


def padded_averages(x: Tensor, axes: Sequence[Sliding], *counting: Any) -> Tensor:
    """An average pool as a pad, a pool in floor mode and a product with a constant."""
    pad = [n for axis in reversed(axes) for n in (axis.padding, axis.padding + axis.overhang)]
    return _averages(F.pad(x, pad) if any(pad) else x, axes, *counting)


def gathered_averages(
    x: Tensor, margins: Sequence[tuple[int, int]], axes: Sequence[Sliding], *counting: Any
) -> Tensor:
    """The same for `x` within `margins` of zeros, with no pad for HTP to merge into the pool."""
    for dim, (axis, (before, after)) in enumerate(zip(axes, margins, strict=True), -len(axes)):
        if axis.padding or axis.overhang or before or after:
            places = torch.arange(axis.reach) - axis.padding - before
            x = gathered_or_zero(x, dim, places, (places >= 0) & (places < x.shape[dim]))
    return _averages(x, axes, *counting)


def _averages(
    x: Tensor, axes: Sequence[Sliding], count_padding: bool, divisor: int | None
) -> Tensor:
    kernel, stride = [axis.kernel for axis in axes], [axis.stride for axis in axes]
    x = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(axes) - 1](x, kernel, stride)
    if divisor:
        return x if divisor == math.prod(kernel) else x * (math.prod(kernel) / divisor)
    factors = [
        along(axis.kernel / torch.tensor(divisors, dtype=torch.float64), x, dim)
        for dim, axis in enumerate(axes, -len(axes))
        if set(divisors := axis.divisors(count_padding)) != {axis.kernel}
    ]
    # Each product rounds a quantized tensor again, so small factors are joined.
    if factors and math.prod(factor.numel() for factor in factors) <= SMALL_CONSTANT:
        factors = [math.prod(factors[1:], start=factors[0])]  # type: ignore[type-var]
    for factor in factors:
        x = x * factor
    return x
