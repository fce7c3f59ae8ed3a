"""Less common operators that nothing has a kernel for, with the operators' own signatures."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.passes.forms.pieces import gathered, with_size
from fxmend.passes.rewriting.rewrite import Declined


def _plus_scaled(x: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With a `beta` of 0, not even a NaN in `x` counts."""
    product = product if alpha == 1 else product * alpha
    return product + (x if beta == 1 else x * beta) if beta else product


def addmv(x: Tensor, matrix: Tensor, vector: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    return _plus_scaled(x, matrix.mm(vector[:, None])[:, 0], beta, alpha)


def addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    return _plus_scaled(x, left.bmm(right).sum(0), beta, alpha)


def copysign(x: Tensor, sign: Any) -> Tensor:
    """The sign of a NaN is not read."""
    if not isinstance(sign, Tensor):
        return x.abs() * math.copysign(1, sign)
    return torch.where((sign < 0) | (1 / sign < 0), -x.abs(), x.abs())


def extreme_of_numbers(is_largest: bool, x: Tensor, other: Tensor) -> Tensor:
    """`fmax` or `fmin`."""
    return torch.where((x >= other if is_largest else x <= other) | (other != other), x, other)


def _earlier(x: Tensor, dim: int, steps: int) -> tuple[Tensor, Tensor]:
    """What lies so many places before each, and where there is such a place."""
    places = torch.arange(int(x.shape[dim])) - steps
    exists = (places >= 0).reshape(with_size([1] * x.dim(), dim, -1))
    return gathered(x, dim, places.clamp(min=0)), exists


def _doublings(x: Tensor, dim: int) -> list[int]:
    return [2**bit for bit in range((int(x.shape[dim]) - 1).bit_length())] if x.dim() else []


def running_extreme(is_largest: bool, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`cummax` or `cummin`, in as many steps as the length has bits. The last of equals counts."""
    shape = with_size([1] * x.dim(), dim, int(x.shape[dim])) if x.dim() else []
    places = torch.arange(math.prod(shape)).int().reshape(shape).expand(x.shape)
    for steps in _doublings(x, dim):
        earlier, earlier_places = (_earlier(each, dim, steps)[0] for each in (x, places))
        stays = (x >= earlier if is_largest else x <= earlier) | (x != x)
        x, places = x.where(stays, earlier), places.where(stays, earlier_places)
    return x.clone(), places.long()


def cumprod(x: Tensor, dim: int, *, dtype: Any) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    for steps in _doublings(x, dim):
        earlier, exists = _earlier(x, dim, steps)
        x = torch.where(exists, x * earlier, x)
    return x.clone()


def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    for steps in _doublings(x, dim):
        earlier, exists = _earlier(x, dim, steps)
        x = torch.where(exists, torch.logaddexp(x, earlier), x)
    return x.clone()


def diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    planes = x.movedim((first, second), (-2, -1))
    rows, columns = (
        torch.arange(int(planes.shape[-2]))[:, None],
        torch.arange(int(planes.shape[-1])),
    )
    if not source.shape[-1]:
        raise Declined("the diagonal is empty")
    places = torch.minimum(rows, columns).clamp(max=source.shape[-1] - 1)
    spread = gathered(source, -1, places).reshape(planes.shape)
    return torch.where(columns - rows == offset, spread, planes).movedim((-2, -1), (first, second))


def bilinear(x: Tensor, other: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = F.linear(other, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (rows * x.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def hypot(x: Tensor, other: Tensor) -> Tensor:
    """The squares are of a ratio, so they do not overflow."""
    large, small = torch.maximum(x.abs(), other.abs()), torch.minimum(x.abs(), other.abs())
    ratio = torch.where(small == large, 1.0, small / large)
    return large * (ratio * ratio + 1).sqrt()


def rounded(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


def searchsorted(
    edges: Tensor, x: Tensor, *, out_int32: bool, right: bool, side: str | None, sorter: Any
) -> Tensor:
    """Each value counts the edges that it passes, in whatever order they lie."""
    values = x.reshape(*edges.shape[:-1], -1, 1)
    stops = (
        values < edges.unsqueeze(-2) if right or side == "right" else values <= edges.unsqueeze(-2)
    )
    counts = stops.logical_not().to(torch.int32).sum(-1, dtype=torch.int32).reshape(x.shape)
    return counts if out_int32 else counts.long()
