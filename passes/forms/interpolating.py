"""A resize as a few gathered taps for each axis, so that its cost grows as its result does.

The places and weights are computed while tracing, and become constants only once the fix is known
to be within its bound. Each tap is one that PyTorch reads too, so a NaN reaches no other pixel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.passes.forms.pieces import along, around_axis, gathered, gathered_or_zero, with_size


class Filter(NamedTuple):
    """How a resize weighs the neighbours of a place."""

    cubic: bool
    antialias: bool
    align_corners: bool
    fused: bool
    """See `kernels_fuse`."""


@functools.cache
def kernels_fuse(cubic: bool) -> bool:
    """Whether this build of PyTorch rounds a place once, in a fused multiply-add, or twice."""
    comb, size = (torch.arange(2000) % 2).float().reshape(1, 1, 1, -1), (1, 5000)
    eager = F.interpolate(comb, size, mode="bicubic" if cubic else "bilinear")
    twice, once = (
        interpolated(comb, size, [None] * 2, Filter(cubic, False, False, fused)).dist(eager)
        for fused in (False, True)
    )
    return bool(once < twice)


class _Taps(NamedTuple):
    """What each new place of an axis reads. All are (tap, new place)."""

    places: Tensor
    weights: Tensor
    real: Tensor | None = None
    """Where windows differ in length, the taps that they have."""

    def read(self, x: Tensor, dim: int) -> Tensor:
        if self.real is None:
            return gathered(x, dim, self.places)
        return gathered_or_zero(x, dim, self.places, self.real)


def interpolated(
    x: Tensor,
    sizes: Sequence[int],
    factors: Sequence[float | None],
    how: Filter,
    coarse: bool = False,
) -> Tensor:
    """`x` with its last axes at `sizes`. `factors` are the scale factors that the call gave.

    `coarse` is for tensors of 8 bits. An axis that stays as it is is passed on, where PyTorch would
    turn its infinities into NaN.
    """
    weigh = _by_convolution if coarse else _by_sum if how.antialias else _term_by_term
    for dim in range(-1, -len(sizes) - 1, -1):
        old, new = int(x.shape[dim]), int(sizes[dim])
        step = _step(old, new, factors[dim], how.align_corners, x.dtype)
        if old != new or (step != 1 and how.cubic and not how.antialias):
            taps = _antialiased if how.antialias else _neighbours
            x = weigh(x, dim, taps(old, new, step, how, x.dtype))
    return x


def _term_by_term(x: Tensor, dim: int, taps: _Taps) -> Tensor:
    first, *rest = (
        gathered(x, dim, taps.places[tap]) * along(taps.weights[tap], x, dim)
        for tap in range(len(taps.places))
    )
    return sum(rest, first)


def _by_sum(x: Tensor, dim: int, taps: _Taps) -> Tensor:
    (count, new), lines = taps.places.shape, around_axis(x, dim)
    terms = taps.read(lines, 1) * along(taps.weights, lines, 1)
    return terms.reshape(lines.shape[0], count, -1).sum(1).reshape(with_size(x.shape, dim, new))


def _by_convolution(x: Tensor, dim: int, taps: _Taps) -> Tensor:
    """Each new place is a channel with a filter of its own, so only the sum is rounded."""
    (count, new), lines = taps.places.shape, x.movedim(dim, 0)
    windows = taps.read(lines.reshape(lines.shape[0], -1), 0)
    image = windows.reshape(1, count, new, -1).transpose(1, 2)
    filters = taps.weights.t().reshape(new, 1, count, 1).to(x.dtype)
    return F.conv2d(image, filters, groups=new).reshape(new, *lines.shape[1:]).movedim(0, dim)


def _step(old: int, new: int, factor: float | None, aligned: bool, dtype: torch.dtype) -> float:
    """The distance between two new places, rounded as PyTorch's kernels round it."""
    step = 1 / factor if factor else old / new
    if aligned:
        step = (old - 1) / (new - 1) if new > 1 else 0.0
    if dtype is torch.float64:
        return step
    mantissa, exponent = math.frexp(step)
    return math.ldexp(round(mantissa * 2**24), exponent - 24)


def _rounded(places: Tensor, dtype: torch.dtype) -> Tensor:
    """Far along an axis float32 has few digits left for the fraction, and PyTorch uses those."""
    return places.to(torch.promote_types(dtype, torch.float32))


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0.0))


def _neighbours(old: int, new: int, step: float, how: Filter, dtype: torch.dtype) -> _Taps:
    half = 0.0 if how.align_corners else 0.5
    scaled = (torch.arange(new, dtype=torch.float64) + half) * step
    centres = _rounded((scaled if how.fused else _rounded(scaled, dtype)) - half, dtype)
    if not how.cubic:
        centres = centres.clamp(min=0)
    below = centres.floor().clamp(max=old - 1)
    fraction = (centres - below).clamp(0, 1)
    offsets = (torch.arange(-1, 3) if how.cubic else torch.arange(2))[:, None]
    if how.cubic:
        weights = _cubic((fraction - offsets).abs(), -0.75)
    else:
        weights = torch.stack([1 - fraction, fraction])
    return _Taps((below.long() + offsets).clamp(0, old - 1), weights)


def _antialiased(old: int, new: int, step: float, how: Filter, dtype: torch.dtype) -> _Taps:
    """The filter widens with the step, and its part inside the image is scaled to a sum of 1."""
    width = max(step, 1.0)
    reach = width * (2 if how.cubic else 1)
    centres = _rounded((torch.arange(new, dtype=torch.float64) + 0.5) * step, dtype)
    first = (centres - reach + 0.5).long().clamp(min=0)
    end = (centres + reach + 0.5).long().clamp(max=old)
    places = first + torch.arange(min(old, math.floor(2 * reach) + 1))[:, None]
    distance = (places - centres + 0.5).abs() / width
    weights = _cubic(distance, -0.5) if how.cubic else (1 - distance).clamp(min=0)
    weights = torch.where(places < end, weights, 0.0)
    return _Taps(places, weights / weights.sum(0), places < end)
