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
def kernels_fuse() -> bool:
    """Whether this build of PyTorch rounds a place once, in a fused multiply-add, or twice."""
    step, ramp = torch.tensor(0.4, dtype=torch.float32), torch.arange(2, dtype=torch.float32)
    return bool(F.interpolate(ramp[None, None], 5, mode="linear")[0, 0, 1] != step * 1.5 - 0.5)


def interpolated(
    x: Tensor, sizes: Sequence[int], factors: Sequence[float | None], how: Filter
) -> Tensor:
    """`x` with its last axes at `sizes`. `factors` are the scale factors that the call gave.

    An axis that stays as it is is passed on, where PyTorch would turn its infinities into NaN.
    """
    for dim in range(-1, -len(sizes) - 1, -1):
        old, new = int(x.shape[dim]), int(sizes[dim])
        step = _step(old, new, factors[dim], how.align_corners, x.dtype)
        if old != new or (step != 1 and how.cubic and not how.antialias):
            x = (_antialiased if how.antialias else _by_neighbours)(x, dim, new, step, how)
    return x


def _step(old: int, new: int, factor: float | None, aligned: bool, dtype: torch.dtype) -> float:
    """The distance between two new places, rounded as PyTorch's kernels round it."""
    step = 1 / factor if factor else old / new
    if aligned:
        step = (old - 1) / (new - 1) if new > 1 else 0.0
    if dtype is torch.float64:
        return step
    mantissa, exponent = math.frexp(step)
    return math.ldexp(round(mantissa * 2**24), exponent - 24)


def _rounded(places: Tensor, like: Tensor) -> Tensor:
    """Far along an axis float32 has few digits left for the fraction, and PyTorch uses those."""
    return places.to(torch.promote_types(like.dtype, torch.float32))


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0.0))


def _by_neighbours(x: Tensor, dim: int, new: int, step: float, how: Filter) -> Tensor:
    last, counted = int(x.shape[dim]) - 1, torch.arange(new, dtype=torch.float64)
    half = 0.0 if how.align_corners else 0.5
    scaled = (counted + half) * step
    centres = _rounded((scaled if how.fused else _rounded(scaled, x)) - half, x)
    if not how.cubic:
        centres = centres.clamp(min=0)
    below = centres.floor().clamp(max=last)
    fraction = (centres - below).clamp(0, 1)
    terms = []
    for offset in (-1, 0, 1, 2) if how.cubic else (0, 1):
        if how.cubic:
            weights = _cubic((fraction - offset).abs(), -0.75)
        else:
            weights = fraction if offset else 1 - fraction
        tap = gathered(x, dim, (below.long() + offset).clamp(0, last))
        terms.append(tap * along(weights, x, dim))
    return sum(terms[1:], terms[0])


def _antialiased(x: Tensor, dim: int, new: int, step: float, how: Filter) -> Tensor:
    """The filter widens with the step, and its part inside the image is scaled to a sum of 1."""
    old, width = int(x.shape[dim]), max(step, 1.0)
    reach = width * (2 if how.cubic else 1)
    centres = _rounded((torch.arange(new, dtype=torch.float64) + 0.5) * step, x)
    first = (centres - reach + 0.5).long().clamp(min=0)
    end = (centres + reach + 0.5).long().clamp(max=old)
    places = first + torch.arange(min(old, math.floor(2 * reach) + 1))[:, None]
    distance = (places - centres + 0.5).abs() / width
    weights = _cubic(distance, -0.5) if how.cubic else (1 - distance).clamp(min=0)
    weights = torch.where(places < end, weights, 0.0)
    lines = around_axis(x, dim)
    taps = gathered_or_zero(lines, 1, places, places < end)
    terms = taps * along(weights / weights.sum(0), lines, 1)
    sums = terms.reshape(lines.shape[0], len(places), -1).sum(1)
    return sums.reshape(with_size(x.shape, dim, new))
