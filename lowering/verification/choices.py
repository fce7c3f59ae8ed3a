"""Outputs that an app reads as choices: integers, and logits by their top class."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from fxmend.lowering.verification import policy


class ChoiceCount(NamedTuple):
    """Of `total` choices, `same` are the model's. `changed` of the others are not ties."""

    total: int = 0
    same: int = 0
    changed: int = 0

    @classmethod
    def sum(cls, tallies: Iterable[ChoiceCount]) -> ChoiceCount:
        return cls(*map(sum, zip(*tallies, strict=True)))


def equal_integers(want: Tensor, got: Tensor) -> ChoiceCount:
    """Count the equal integers. The others are judged as near-ties or errors elsewhere."""
    return ChoiceCount(want.numel(), int((want == got).sum()))


def top_classes(
    want: Tensor, got: Tensor, axis: int, kept: Tensor, is_classifier: bool
) -> ChoiceCount:
    """Count the rows with the same top class. `kept` marks what is neither a fill nor NaN."""
    want, got = want.double().nan_to_num(), got.double().nan_to_num()
    chosen = got.argmax(axis, keepdim=True)
    gap = want.amax(axis, keepdim=True) - want.gather(axis, chosen)
    count = kept.sum(axis, keepdim=True).clamp_min(1)
    centred = (want - (want * kept).sum(axis, keepdim=True) / count) * kept
    spread = (centred.square().sum(axis, keepdim=True) / count).sqrt()
    margin = policy.TIED_LOGITS if is_classifier else policy.CLEAR_LOGITS
    return ChoiceCount(gap.numel(), int((gap == 0).sum()), int((gap > margin * spread).sum()))
