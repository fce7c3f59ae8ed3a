"""`scatter_reduce` and `index_reduce`, with which graph networks gather their messages."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fxmend.passes.forms.pieces import with_size
from fxmend.passes.rewriting.rewrite import Declined

# How many values are reduced, how two are, and the value that changes nothing.
_REDUCTIONS: dict[str, tuple[Any, Any, float]] = {
    "amax": (torch.amax, torch.maximum, -math.inf),
    "amin": (torch.amin, torch.minimum, math.inf),
    "prod": (torch.prod, torch.mul, 1.0),
}


def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    if not x.is_floating_point() or not x.dim():
        raise Declined("it reduces integers, or into a scalar")
    if reduce in _REDUCTIONS:
        return _by_pairs(x, dim, index, source, reduce, include_self)
    counts = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(source))
    start = x if include_self else torch.where(counts > 0, 0.0, x)
    total = start.scatter_add(dim, index, source)
    if reduce == "sum":
        return total
    return total / (counts + 1 if include_self else counts.clamp(min=1))


def _by_pairs(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    """Each place is compared with each index."""
    rows = x.movedim(dim, -1)
    if index.shape != source.shape or index.movedim(dim, -1).shape[:-1] != rows.shape[:-1]:
        raise Declined("its index is smaller than its operands")
    of_many, of_two, neutral = _REDUCTIONS[reduce]
    index, source = (t.movedim(dim, -1).reshape(-1, 1, t.shape[dim]) for t in (index, source))
    hits = index.int() == torch.arange(rows.shape[-1], dtype=torch.int32)[None, :, None]
    reduced = of_many(torch.where(hits, source, neutral), 2).reshape(rows.shape)
    if include_self:
        return of_two(reduced, rows).movedim(-1, dim)
    is_hit = hits.to(x.dtype).amax(2).reshape(rows.shape) > 0
    return torch.where(is_hit, reduced, rows).movedim(-1, dim)


def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    spread = index.reshape(with_size([1] * x.dim(), dim, -1)).expand(source.shape)
    return scatter_reduce(x, dim, spread, source, reduce, include_self=include_self)
