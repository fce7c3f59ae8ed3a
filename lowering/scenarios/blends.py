"""New calls that are like the user's, where repeating those would understate a sum or a maximum."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxmend.passes.graph.domain import Inputs
from fxmend.passes.graph.tensors import is_float_tensor

MOST_IN_A_ROW, _MOST_BLENDED = 256, 16
ENOUGH_VALUES = 2048
"""The extremes of so many values are taken for those of the app's."""


def blends(calls: Sequence[Inputs], with_tails: bool = False) -> Iterator[Inputs]:
    """The calls in turn and without end, each with its floats drawn anew.

    A random sum of the samples' deviations has their mean and covariance. It stays in their range
    or, `with_tails`, in the range that more samples would be expected to have.
    """
    generator = torch.Generator().manual_seed(0)
    some = calls[:: math.ceil(len(calls) / _MOST_BLENDED)]
    for call in itertools.cycle(calls):
        weights = torch.randn(len(some), generator=generator)
        columns = zip(call, zip(*some, strict=True), strict=True)
        yield tuple(_blend(own, others, weights, with_tails) for own, others in columns)


def missing_calls(calls: Sequence[Inputs]) -> int:
    """Count the further calls after which each float input would have shown enough values."""
    columns = (values for values in zip(*calls, strict=True) if is_float_tensor(values[0]))
    seen = (sum(map(Tensor.numel, values)) for values in columns if _has_fractions(values[0]))
    return max(0, len(calls) * ENOUGH_VALUES // min(seen, default=ENOUGH_VALUES) - len(calls))


def _has_fractions(values: Tensor) -> bool:
    """Masks, flags and counts have no values between their own."""
    return bool(values.isfinite().all()) and not values.equal(values.round())


def _blend(own: Any, others: Sequence[Any], weights: Tensor, with_tails: bool) -> Any:
    if not is_float_tensor(own) or not own.numel():
        return own
    alike = [at for at, other in enumerate(others) if other.shape == own.shape]
    values = torch.stack([others[at] for at in alike] or [own]).float()
    if len(values) < 2 or not _has_fractions(values):
        return own
    mean = values.mean(0)
    deviation = torch.tensordot(weights[alike], values - mean, 1) / (len(values) - 1) ** 0.5
    greatest = _expected_greatest if with_tails and values.numel() < ENOUGH_VALUES else torch.max
    blend = (mean + deviation).clamp(-greatest(-values), greatest(values))
    return torch.empty_like(own).copy_(blend)


def _expected_greatest(values: Tensor) -> Tensor:
    """Continue the largest values as an exponential tail. Values of one sign keep it."""
    largest = values.flatten().topk(count := math.isqrt(values.numel()) + 1).values
    excess = largest[:-1].mean() - largest[-1]
    reach = largest[-1] + excess * math.log(count * ENOUGH_VALUES / values.numel())
    return reach.clamp(largest[0], largest[0] / 2 if largest[0] <= 0 else None)
