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
    strays: float = 0.0
    """How many tokens are to be expected that the model does not have among its likeliest."""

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
    strays = _expected_strays(want, got, axis) if want.shape[axis] > policy.VOCABULARY else 0.0
    changed = int((gap > margin * spread).sum())
    return ChoiceCount(gap.numel(), int((gap == 0).sum()), changed, strays)


def _expected_strays(want: Tensor, got: Tensor, axis: int) -> float:
    """Add up each row's chance that a token wins which is not among the model's likeliest.

    Which token got which error is luck, so the errors are dealt to the contenders in turn.
    """
    logits, tokens = want.movedim(axis, -1).topk(policy.CONTENDERS)
    errors = got.movedim(axis, -1).gather(-1, tokens) - logits
    # A token that ties with the last of the likeliest is as good as that one.
    least, count = logits[..., policy.LIKELIEST - 1, None], 0
    for turn in range(policy.CONTENDERS):
        winners = (logits + errors.roll(turn, -1)).argmax(-1, keepdim=True)
        count += int((logits.gather(-1, winners) < least).sum())
    return count / policy.CONTENDERS
