"""Non-maximum suppression in ATen operators, as a loop and without one. Both equal torchvision's.

Each takes what `survivors` takes, and gives the places of the boxes by falling score, with -1 in
place of one that does not stay.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.passes.graph.compat import scan

# Up to here, torchvision keeps classes apart by shifting their boxes, which rounds them.
_MOST_SHIFTED = 1000
_BLOCK, _SHRINK = 10, 64


def in_a_loop(
    boxes: Tensor, scores: Tensor, exists: Tensor, classes: Tensor | None, threshold: float
) -> Tensor:
    """Each step takes the best box that is left, and drops those that it covers.

    The steps after the last box do nothing, so the time grows with the boxes that stay.
    """
    columns = _columns(boxes, exists, classes)
    places, is_past = torch.arange(len(scores)), _comparison(threshold, boxes.dtype)

    def take(left: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        best = torch.where(left, scores, -torch.inf).argmax(0, keepdim=True)
        # Where all that are left score minus infinity, `argmax` may name one that is gone.
        best = torch.where(left.index_select(0, best), best, first)
        covered = _covers([column.index_select(0, best) for column in columns], columns, is_past)
        stays = left.logical_and(covered.logical_not())
        return stays.index_put((best,), stays.new_zeros(1)), best.sum()

    def skip(left: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        return left.clone(), first.new_full((), -1)

    def step(left: Tensor, _: Tensor) -> Any:
        any_left, first = left.max(0, keepdim=True)
        return torch.cond(any_left, take, skip, (left, first))

    taken: Tensor = scan(step, exists.clone(), places)[1]
    return taken


def in_blocks(
    boxes: Tensor, scores: Tensor, exists: Tensor, classes: Tensor | None, threshold: float
) -> Tensor:
    """Compares all pairs, and settles ten boxes at a time, best first.

    Of all subsets of a block, exactly one holds those of its free boxes that none of it covers.
    """
    order, count = _by_falling_score(scores), len(scores)
    size = min(_BLOCK, count)
    spare = -count % size
    columns = [column.index_select(0, order) for column in _columns(boxes, exists, classes, True)]
    is_past = _comparison(threshold, boxes.dtype)
    covers = _covers([column[:, None] for column in columns], columns, is_past)
    rows = F.pad(covers.float(), (0, spare, 0, spare)).split(size)
    free = F.pad(exists.float().index_select(0, order), (0, spare))[:, None]
    subsets = (torch.arange(2**size)[:, None] // 2 ** torch.arange(size) % 2).float()
    inner = torch.stack([row[:, at * size : (at + 1) * size] for at, row in enumerate(rows)])
    spared = (1 - subsets @ (inner * torch.ones(size, size).triu(1))).relu()
    # With `sizes`, these count the boxes at which a subset differs from the free ones it spares.
    weights, sizes = spared * (1 - 2 * subsets), subsets.sum(1, keepdim=True)
    settled = []
    for at, (row, weight) in enumerate(zip(rows, weights.unbind(), strict=True)):
        misfits = sizes.addmm(weight, free[at * size : (at + 1) * size])
        settled.append(subsets.index_select(0, misfits.argmin(0)))
        free = (free - settled[-1].mm(row).reshape(-1, 1)).relu()
    return torch.where(torch.cat(settled, 1)[0, :count] > 0, order, -1)


def _by_falling_score(scores: Tensor) -> Tensor:
    """A stable sort, for which ExecuTorch has no kernel. NaN comes first."""
    places, is_nan = torch.arange(len(scores), dtype=torch.float32), scores != scores
    is_tied = (scores[:, None] == scores) | (is_nan[:, None] & is_nan)
    is_higher = (scores[:, None] > scores) | (is_nan[:, None] & ~is_nan)
    ranks = (is_higher | (is_tied & (places[:, None] < places))).float().sum(0)
    return places[None].mm((ranks[:, None] == places).float())[0].long()


def _columns(
    boxes: Tensor, exists: Tensor, classes: Tensor | None, shrinks: bool = False
) -> list[Tensor]:
    """The boxes' four sides and their areas, and then their classes if they have any.

    With `shrinks`, areas in pixels stay within fp16. A power of two changes no ratio in fp32.
    """
    groups = []
    if classes is not None:
        is_shifted = exists.float().sum() <= _MOST_SHIFTED
        largest = torch.where(exists[:, None], boxes, -torch.inf).amax((0, 1))
        step = largest + torch.ones_like(largest)  # a plain 1 would become a stored constant
        boxes = torch.where(is_shifted, boxes + (classes.to(boxes.dtype) * step)[:, None], boxes)
        groups = [torch.where(is_shifted, torch.zeros_like(classes), classes)]
    if shrinks:
        boxes = torch.where(boxes.abs().amax((0, 1)) > _SHRINK, boxes / _SHRINK, boxes)
    left, top, right, bottom = (side.clone() for side in boxes.unbind(1))
    return [left, top, right, bottom, (right - left) * (bottom - top), *groups]


def _comparison(threshold: float, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """torchvision compares in float64, where a rounded-up threshold is already past it."""
    if dtype is torch.float32 and float(np.float32(threshold)) > threshold:
        return lambda overlap: overlap >= threshold
    return lambda overlap: overlap > threshold


def _covers(
    ours: Sequence[Tensor], theirs: Sequence[Tensor], is_past: Callable[[Tensor], Tensor]
) -> Tensor:
    """Whether the intersection over the union is past the threshold, within one class."""

    def shared(low: int, high: int) -> Tensor:
        return (theirs[high].minimum(ours[high]) - theirs[low].maximum(ours[low])).relu()

    both = shared(0, 2) * shared(1, 3)
    covers = is_past(both / (ours[4] + theirs[4] - both))
    return covers.logical_and(theirs[5] == ours[5]) if len(ours) > 5 else covers
