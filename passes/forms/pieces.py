"""Pieces that many fixes are made of, each in operators that the NPU runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.passes.graph.ops import call_by_name


def take(x: Tensor, dim: int, indices: Sequence[int]) -> Tensor:
    """The given places of one axis."""
    dim, indices = dim % x.dim(), list(indices)
    first, count = indices[0], len(indices)
    if indices != list(range(first, first + count)):
        return x.index_select(dim, torch.tensor(indices, dtype=torch.int32))
    return x if count == x.shape[dim] else x.narrow(dim, first, count)


def take_each(x: Tensor, picks: Sequence[tuple[int, Sequence[int]]]) -> Tensor:
    """`take` for each pair of an axis and its places."""
    for dim, places in picks:
        x = take(x, dim, places)
    return x


def gathered(x: Tensor, dim: int, places: Tensor) -> Tensor:
    """`take` of places that are a constant tensor, of any shape."""
    dim %= x.dim()
    if places.numel() == 1:
        # HTP cannot prepare a gather of one place.
        return gathered(x, dim, places.reshape(1).repeat(2)).narrow(dim, 0, 1)
    return x.index_select(dim, places.reshape(-1).to(torch.int32))


def gathered_or_zero(x: Tensor, dim: int, places: Tensor, real: Tensor) -> Tensor:
    """`gathered`, with zeros where `real` is false. A weight of zero would let a NaN through."""
    # The zero goes in front: HTP mishandles one at the end.
    with_zero = F.pad(x, [0, 0] * (x.dim() - 1 - dim % x.dim()) + [1, 0])
    return gathered(with_zero, dim, torch.where(real, places + 1, 0))


def along(values: Tensor, x: Tensor, dim: int) -> Tensor:
    """One value for each place of an axis, with the rank and type of `x`."""
    return values.reshape(with_size([1] * x.dim(), dim, -1)).to(x.dtype)


def around_axis(x: Tensor, dim: int) -> Tensor:
    """`x` as (before, axis, after), or as (before, axis) where nothing comes after."""
    dim %= x.dim()
    after = [math.prod(x.shape[dim + 1 :])] if dim < x.dim() - 1 else []
    return x.reshape(math.prod(x.shape[:dim]), x.shape[dim], *after)


def with_size(shape: Sequence[Any], dim: int, size: Any) -> list[Any]:
    resized = list(shape)
    resized[dim] = size
    return resized


def over_windows(x: Tensor, dim: int, windows: Sequence[Sequence[int]], reduce: Any) -> Tensor:
    """Gather equally long windows along one axis, and `reduce(tensor, dim)` each to one place."""
    if len(windows[0]) == 1:
        return take(x, dim, [place for (place,) in windows])
    lines = around_axis(x, dim)
    taps = take(lines, 1, [place for tap in zip(*windows, strict=True) for place in tap])
    stacked = taps.reshape(lines.shape[0], len(windows[0]), -1)
    return reduce(stacked, 1).reshape(with_size(x.shape, dim, len(windows)))


def joined(pieces: Sequence[Tensor], dim: int) -> Tensor:
    """`cat` of the pieces that are not empty."""
    kept = [piece for piece in pieces if piece.shape[dim]]
    # The quantizers observe every operand of `cat`, integers too, but do not know this alias.
    cat = torch.cat if kept[0].is_floating_point() else torch.concatenate
    return kept[0] if len(kept) == 1 else cat(kept, dim)


def pad_amounts(pad: Sequence[int], rank: int) -> dict[int, tuple[int, int]]:
    """F.pad's list as what goes before and after each axis that changes."""
    pairs = {rank - 1 - i: (pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)}
    return {dim: pair for dim, pair in pairs.items() if any(pair)}


def per_channel(values: Tensor, rank: int) -> Tensor:
    """One value for each channel, shaped to broadcast over a tensor of this rank."""
    return values.reshape(1, -1, *[1] * (rank - 2))


def raised(x: Tensor, rank: int) -> Tensor:
    """`x` with leading axes of size 1, as broadcasting reads it."""
    return x if x.dim() >= rank else x.reshape(*[1] * (rank - x.dim()), *x.shape)


def triangle(keep: Callable[..., Tensor], x: Tensor, diagonal: int) -> Tensor:
    """`torch.tril` or `torch.triu`, with a stored mask of the operand's rank."""
    mask = raised(keep(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal), x.dim())
    return (
        x & mask if x.dtype is torch.bool else torch.where(mask, x, torch.zeros(1, dtype=x.dtype))
    )


def fenced(x: Tensor) -> Tensor:
    """The same tensor behind a reshape, which ExecuTorch's passes do not look through."""
    return x.reshape(-1).reshape(x.shape)


def behind_an_axis(x: Tensor) -> Tensor:
    """As `fenced`, for a tensor of any rank."""
    return x.unsqueeze(0).squeeze(0)


def one_hot(x: Tensor, classes: int) -> Tensor:
    hits = x.reshape(-1, 1).to(torch.int32) == torch.arange(classes, dtype=torch.int32)[None]
    return hits.to(torch.int32).to(torch.int64).reshape(*x.shape, classes)


def with_an_axis(target: Any, given: dict[str, Any], gives_a_scalar: bool) -> Tensor:
    """Call an elementwise operator with each of its scalar tensors as one of one element."""
    scalars = {n: v.reshape(1) for n, v in given.items() if isinstance(v, Tensor) and not v.dim()}
    result: Tensor = call_by_name(target, given | scalars)
    return result.reshape(()) if gives_a_scalar else result
