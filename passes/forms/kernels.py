"""Operators that have a kernel neither in a delegate nor on the CPU, in those that have one."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxmend.passes.forms.pieces import gathered
from fxmend.passes.forms.windows import Adaptive
from fxmend.passes.rewriting.rewrite import Declined


def kth_value(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Among equal values, PyTorch promises no index."""
    found = (part.narrow(dim, k - 1, 1) for part in x.topk(k, dim, largest=False))
    values, places = (part if keepdim else part.squeeze(dim) for part in found)
    return values, places


def median(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    values, places = kth_value(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    return _or_nan(values, x, dim), places


def quantile(x: Tensor, q: Any, dim: int | None, keepdim: bool, *, interpolation: str) -> Tensor:
    shape = torch.quantile(x, q, dim, keepdim).shape
    rows = x.reshape(1, -1) if dim is None else x.movedim(dim, -1).reshape(-1, x.shape[dim])
    ordered = rows.topk(rows.shape[1], 1, largest=False).values.t()
    ranks = torch.as_tensor(q, dtype=x.dtype).reshape(-1) * (rows.shape[1] - 1)
    rounded = {"lower": ranks.floor(), "higher": ranks.ceil(), "nearest": ranks.round()}
    low = rounded.get(interpolation, ranks.floor())
    result = ordered.index_select(0, low.long())
    if interpolation not in rounded:
        share = 0.5 if interpolation == "midpoint" else (ranks - low)[:, None]
        result = result + (ordered.index_select(0, ranks.ceil().long()) - result) * share
    return _or_nan(result, rows.t(), 0).reshape(shape)


def _or_nan(values: Tensor, x: Tensor, dim: int) -> Tensor:
    """A NaN among `x` is the result. The sum of what is not NaN is zero."""
    if not x.is_floating_point():
        return values
    return values + (x.clamp(-1, 1) * 0).sum(dim, values.dim() == x.dim())


def embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> list[Tensor]:
    _, mode, _, factors, has_last, padding = (*options, None)[:6]
    places = torch.arange(len(indices))[None]
    ends = (
        offsets[1:] if has_last else torch.cat([offsets[1:], offsets.new_full([1], len(indices))])
    )
    members = (places >= offsets[: len(ends), None]) & (places < ends[:, None])
    members = members if padding is None else members & (indices != padding)[None]
    rows = F.embedding(indices, weight)
    rows = rows if factors is None else rows * factors[:, None]
    if mode == 2:
        most = torch.where(members[..., None], rows[None], torch.finfo(rows.dtype).min).amax(1)
        return [most * members.to(rows.dtype).amax(1, True)]
    shares = members.to(rows.dtype)
    return [(shares / shares.sum(1, True).clamp(min=1) if mode == 1 else shares) @ rows]


def adaptive_maxima_with_places(x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """Each window's elements are gathered into a row, in the order in which PyTorch reads them."""
    axes, places = x.shape[-len(sizes) :], torch.zeros(1, 1, dtype=torch.int64)
    for size, windows in zip(axes, sizes, strict=True):
        first, end = (axis := Adaptive(size, windows)).bounds()
        along = (first[:, None] + torch.arange(axis.kernel)).minimum(end[:, None] - 1)
        places = places[:, None, :, None] * size + along[None, :, None, :]
        places = places.reshape(places.shape[0] * windows, -1)
    windows_of = gathered(x.reshape(-1, math.prod(axes)), 1, places).reshape(-1, *places.shape)
    chosen = windows_of.argmax(-1) + torch.arange(len(places))[None] * places.shape[1]
    shape = *x.shape[: -len(sizes)], *sizes
    found = places.reshape(-1).index_select(0, chosen.reshape(-1))
    return windows_of.amax(-1).reshape(shape), found.reshape(shape)


def deformable_convolution(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *geometry: Any
) -> Tensor:
    """torchvision's `deform_conv2d`: each tap is sampled where its offset points."""
    stride, padding, dilation = (geometry[at : at + 2] for at in (0, 2, 4))
    groups, parts, has_mask = geometry[6:]
    (batch, channels, *image), kernel, result = x.shape, weight.shape[2:], offset.shape[2:]
    if not x.is_floating_point():
        raise Declined("it convolves integers")
    taps, grids = math.prod(kernel), []
    moves = offset.reshape(batch * parts, taps, 2, -1)
    for axis in (1, 0):
        first = torch.arange(result[axis]) * stride[axis] - padding[axis]
        tap = torch.arange(kernel[axis]) * dilation[axis]
        usual = tap.reshape(-1, *[1] * (3 - axis)) + first.reshape(-1, *[1] * (1 - axis))
        usual = usual.expand(*kernel, *result).reshape(1, taps, -1).to(x.dtype)
        grids.append(moves[:, :, axis] * (2 / image[axis]) + ((2 * usual + 1) / image[axis] - 1))
    images = x.reshape(batch * parts, -1, *image)
    sampled = F.grid_sample(images, torch.stack(grids, -1), align_corners=False)
    sampled = sampled * mask.reshape(batch * parts, 1, taps, -1) if has_mask else sampled
    columns = sampled.reshape(batch, channels * taps, *result)
    return F.conv2d(columns, weight.reshape(len(weight), -1, 1, 1), bias, groups=groups)


def histogram(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    if low == high:
        raise Declined("its range comes from the data")
    column, starts = x.reshape(-1, 1), torch.arange(bins, dtype=x.dtype)[None]
    place = (column - low) * bins / (high - low)
    # The last bin holds the upper end too.
    is_before_end = (place < starts + 1) | (starts == bins - 1)
    return ((place >= starts) & is_before_end & (column <= high)).to(x.dtype).sum(0)


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor, *more: Any) -> Tensor:
    """Each run of rows times its own matrix, as a mixture of experts has it. Later rows give 0."""
    if x.dim() != 2 or weights.dim() != 3 or any(argument is not None for argument in more):
        raise Declined("it is not of runs of rows")
    rows, groups = x.shape[0], int(weights.shape[0])
    is_past = torch.arange(rows, dtype=torch.int32)[:, None] >= ends.to(torch.int32)[None]
    group = is_past.float().sum(1, True)
    if statically_known_true(rows < groups):
        own = weights.flatten(1).index_select(0, group.clamp(max=groups - 1).flatten().int())
        result = x[:, None].bmm(own.reshape(rows, *weights.shape[1:]))[:, 0]
        return torch.where(group < groups, result, 0.0)
    # All matrices at once cost less than a copy of one for each row.
    every = F.linear(x, weights.transpose(1, 2).flatten(0, 1)).unflatten(1, (groups, -1))
    is_own = group == torch.arange(float(groups))[None]
    return torch.where(is_own[..., None], every, 0.0).sum(1)


def aligned_regions(
    x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int, taps: int, aligned: bool
) -> Tensor:
    """torchvision's `roi_align`: each cell of a box is the mean of a grid of samples."""
    if taps <= 0:
        raise Declined("its number of samples depends on the boxes; give it a sampling_ratio")
    batch, channels, height, width = x.shape
    corners = boxes[:, 1:] * scale - 0.5 * aligned

    def along(axis: int, cells: int, size: int) -> tuple[Tensor, Tensor]:
        start, end = corners[:, axis : axis + 1], corners[:, axis + 2 : axis + 3]
        length = end - start if aligned else (end - start).clamp(min=1)
        places = start + length * ((torch.arange(cells * taps)[None] + 0.5) / (cells * taps))
        is_inside = (places >= -1) & (places <= size)
        return (places.clamp(0, size - 1) * 2 + 1) / size - 1, is_inside.to(x.dtype)

    (down, has_row), (across, has_column) = along(1, rows, height), along(0, columns, width)
    grid = torch.stack(torch.broadcast_tensors(across[:, None], down[..., None]), -1)
    grid = grid.reshape(1, -1, columns * taps, 2).expand(batch, -1, -1, -1)
    shares = (has_row[..., None] * has_column[:, None]).reshape(1, 1, -1, columns * taps)
    cells = F.avg_pool2d(F.grid_sample(x, grid, align_corners=False) * shares, taps)
    cells = cells.reshape(batch, channels, -1, rows * columns)
    if batch > 1:
        is_own = boxes[None, :, 0] == torch.arange(float(batch))[:, None]
        cells = torch.where(is_own[:, None, :, None], cells, 0.0).sum(0, True)
    return cells[0].transpose(0, 1).reshape(-1, channels, rows, columns)
