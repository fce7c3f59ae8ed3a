"""Pools in forms that cost what the pool costs, and in which a window reads only its own places."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.passes.forms.pieces import (
    along,
    around_axis,
    gathered,
    gathered_or_zero,
    take,
    with_size,
)
from fxmend.passes.rewriting.rewrite import SMALL_CONSTANT

# The entries that an index of sliding windows may have: a megabyte.
_MOST_PLACES = 2**18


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

    def taps(self, x: Tensor, dim: int) -> Tensor:
        """`x` with one axis as the elements of the windows, by tap and then by window.

        A tap in the padding reads the window's nearest real tap.
        """
        if self.kernel * self.windows <= _MOST_PLACES:
            return gathered(x, dim, self._places(self.kernel, self.windows))
        # After `have` taps come the same places again, `shift` windows on. So the taps of long
        # windows are made by doubling, and need one index for each place of the axis.
        have = min(self.kernel, self.stride // math.gcd(self.stride, self.dilation))
        count = self.windows + (self.kernel - 1) // have * (have * self.dilation // self.stride)
        lines, period = around_axis(x, dim), have
        rows = gathered(lines, 1, self._places(have, count))
        rows = rows.reshape(lines.shape[0], have, count, *lines.shape[2:])
        while have < self.kernel:
            more = min(have, -(-(self.kernel - have) // period) * period)
            shift = more * self.dilation // self.stride
            count -= shift
            later = rows.narrow(1, have - more, more).narrow(2, shift, count)
            rows, have = torch.cat([rows.narrow(2, 0, count), later], 1), have + more
        rows = take(rows, 1, range(self.kernel))
        return rows.reshape(with_size(x.shape, dim, self.kernel * self.windows))

    def _places(self, taps: int, windows: int) -> Tensor:
        starts = torch.arange(windows) * self.stride - self.padding
        places, last = starts + torch.arange(taps)[:, None] * self.dilation, self.size - 1
        nearest = places.maximum(places % self.dilation)
        return nearest.minimum(last - (last - places) % self.dilation).clamp(0, last)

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

    def taps(self, x: Tensor, dim: int) -> Tensor:
        """As `Sliding.taps`. A short window reads its last place again."""
        first, end = self.bounds()
        return gathered(x, dim, (first + torch.arange(self.kernel)[:, None]).minimum(end - 1))


def maxima(x: Tensor, axes: Sequence[Sliding | Adaptive]) -> Tensor:
    """A max pool over the last axes. Reading a place twice changes no maximum."""
    for dim in range(-1, -len(axes) - 1, -1):
        axis = axes[dim]
        if axis.kernel > 1:
            lines = around_axis(x, dim)
            # Unlike `amax`, a pool gives the first of equal values, which shows in a zero's sign.
            taps = axis.taps(lines, 1).reshape(1, lines.shape[0], axis.kernel, -1)
            pooled = F.max_pool2d(taps, (axis.kernel, 1), (axis.kernel, 1))
            x = pooled.reshape(with_size(x.shape, dim, axis.windows))
        elif axis.windows != axis.size:
            x = axis.taps(x, dim)
    return x


def masked_pool(x: Tensor, counts: Sequence[int | None], takes_maxima: bool) -> Tensor:
    """An adaptive pool over the last axes, whose sizes may be dynamic. None keeps an axis."""
    for dim, count in enumerate(counts, -len(counts)):
        if count == 1:
            x = x.amax(dim, True) if takes_maxima else x.mean(dim, True)
        elif count:
            places, windows = torch.arange(x.shape[dim]), torch.arange(count)[:, None]
            size = places.amax() + 1
            has_begun = (places + 1) * count > windows * size
            inside = has_begun & (places * count < (windows + 1) * size)
            lines = x.movedim(dim, -1).unsqueeze(-2)
            if takes_maxima:
                x = torch.where(inside, lines, -torch.inf).amax(-1)
            else:
                x = torch.where(inside, lines, 0.0).sum(-1) / inside.to(x.dtype).sum(-1)
            x = x.movedim(-1, dim)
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
            taps, factors = axis.taps(lines, 1), None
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


def _pooled_by_planes(x: Tensor, kernel: list[int], stride: list[int]) -> Tensor:
    """`avg_pool3d`, which has no kernel on the CPU."""
    planes = F.avg_pool2d(x.flatten(0, -4), kernel[1:], stride[1:])
    # Joining height and width in place of this move would fix a dynamic one of them.
    pooled = F.avg_pool2d(planes.movedim(3, 1), (kernel[0], 1), (stride[0], 1))
    return pooled.movedim(1, 3).unflatten(0, x.shape[:-3])


def _averages(
    x: Tensor, axes: Sequence[Sliding], count_padding: bool, divisor: int | None, flat: bool = False
) -> Tensor:
    kernel, stride = [axis.kernel for axis in axes], [axis.stride for axis in axes]
    x = (F.avg_pool1d, F.avg_pool2d, _pooled_by_planes if flat else F.avg_pool3d)[len(axes) - 1](
        x, kernel, stride
    )
    if divisor:
        return x if divisor == math.prod(kernel) else x * (math.prod(kernel) / divisor)
    factors = [
        along(axis.kernel / torch.tensor(divisors, dtype=torch.float64), x, dim)
        for dim, axis in enumerate(axes, -len(axes))
        if set(divisors := axis.divisors(count_padding)) != {axis.kernel}
    ]
    # Each product rounds a quantized tensor again, so small factors are joined.
    if factors and math.prod(factor.numel() for factor in factors) <= SMALL_CONSTANT:
        factors = [math.prod(factors[1:], start=factors[0])]
    for factor in factors:
        x = x * factor
    return x
