"""Non-maximum suppression, with which detectors end."""

from __future__ import annotations

import importlib

import numpy as np
import torch
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import Rule, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import NMS
from fxmend.passes.graph.tensors import largest_size
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

_MOST_BOXES, _ROUNDS = 2048, 32


def _overlaps(boxes: Tensor) -> Tensor:
    """Intersection over union, of each pair."""
    left, top, right, bottom = boxes.unbind(1)

    def shared(low: Tensor, high: Tensor) -> Tensor:
        return (high[:, None].minimum(high[None]) - low[:, None].maximum(low[None])).relu()

    both, areas = shared(left, right) * shared(top, bottom), (right - left) * (bottom - top)
    return both / (areas[:, None] + areas[None] - both)


def _filled(rows: Tensor, count: int) -> Tensor:
    """With zeros after it, to a length that does not depend on the data."""
    longer = torch.cat([rows, torch.zeros(count, *rows.shape[1:], dtype=rows.dtype)])
    return longer.index_select(0, torch.arange(count))


def survivors(most: int, boxes: Tensor, scores: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """The places of at most so many boxes by falling score, and which of them stay.

    In each round, a box stays unless one that stayed covers it. Each settles one link of a chain.
    """
    exists = torch.ones_like(scores)
    if not isinstance(scores.shape[0], int):
        boxes, scores, exists = (_filled(rows, most) for rows in (boxes, scores, exists))
    places = torch.arange(most, dtype=scores.dtype)
    is_tied = (scores[:, None] == scores[None]) & (places[:, None] < places[None])
    is_before = (scores[:, None] > scores[None]) | is_tied
    # torchvision compares in float64, where a rounded-up threshold is already past it.
    passes = torch.ge if float(np.float32(threshold)) > threshold else torch.gt
    covers = (is_before & passes(_overlaps(boxes), threshold)).to(scores.dtype)
    stays = exists = exists[None]
    for _ in range(min(most - 1, _ROUNDS)):
        stays = (exists - stays.mm(covers)).relu()
    has_rank = (is_before.to(scores.dtype).sum(0)[:, None] == places[None]).to(scores.dtype)
    return places[None].mm(has_rank)[0].long(), stays.mm(has_rank)[0] > 0


def _corners() -> Tensor:
    importlib.import_module("torchvision")  # which defines the operator
    return torch.randn(8, 2)


def _best_boxes(corners: Tensor, scores: Tensor) -> Tensor:
    return torch.ops.torchvision.nms(torch.cat([corners, corners + 2], 1), scores, 0.3)


class Suppression(Rule):
    """torchvision's `nms` and `batched_nms` have no kernel in ExecuTorch.

    The fix compares all pairs of up to 2,048 boxes, in float on the CPU, since their areas pass
    what fp16 holds. It equals torchvision for scores that are not NaN, unless more than 33 boxes
    form a chain in which each covers the next and has a higher score.
    """

    code: str = "DAT006"
    effect: Effect = Effect.CRASH
    stops_lowering: bool = True
    remedy: str = "compares all pairs of boxes"
    exact: bool = False
    help: str = "Take the best 2,048 boxes or fewer with topk first, or suppress in the app."
    witness = Witness(_best_boxes, _corners, (8,), target="portable")

    def check(self, call: Call) -> Violation | None:
        return Violation("nms has no kernel") if str(call.node.target) == NMS else None

    def rewrite(self, call: Call) -> Rewrite:
        most = largest_size(call.scores.shape[0])
        if most > _MOST_BOXES:
            raise Declined(f"it may get {most:,.0f} boxes")
        for mark in (Mark.CPU, Mark.FLOAT):
            mark.set(call.node, "boxes are suppressed in fp32")
        return Rewrite(survivors, int(most), *call.node.args).selecting()
