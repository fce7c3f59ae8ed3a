"""Outputs that an app reads as choices: integers, and logits by their top class."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from fxmend.lowering.verification import policy


class Tally(NamedTuple):
    """Of `total` choices, `same` are the model's. `changed` of the others are not ties."""

    total: int = 0
    same: int = 0
    changed: int = 0

    @classmethod
    def sum(cls, tallies: Iterable[Tally]) -> Tally:
        return cls(*map(sum, zip(*tallies, strict=True)))


def equal_integers(want: Tensor, got: Tensor) -> Tally:
    """Those that differ are judged as near-ties or errors, and not counted here again."""
    return Tally(want.numel(), int((want == got).sum()))


def top_classes(want: Tensor, got: Tensor, axis: int, kept: Tensor, is_classifier: bool) -> Tally:
    """`kept` are the places that hold neither a fill nor NaN."""
    want, got = want.double().nan_to_num(), got.double().nan_to_num()
    chosen = got.argmax(axis, keepdim=True)
    gap = want.amax(axis, keepdim=True) - want.gather(axis, chosen)
    count = kept.sum(axis, keepdim=True).clamp_min(1)
    centred = (want - (want * kept).sum(axis, keepdim=True) / count) * kept
    spread = (centred.square().sum(axis, keepdim=True) / count).sqrt()
    margin = policy.TIED_LOGITS if is_classifier else policy.CLEAR_LOGITS
    return Tally(gap.numel(), int((gap == 0).sum()), int((gap > margin * spread).sum()))
