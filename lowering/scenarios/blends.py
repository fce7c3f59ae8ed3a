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


def blends(calls: Sequence[Inputs]) -> Iterator[Inputs]:
    """The calls in turn and without end, each with its floats drawn anew.

    A random sum of the samples' deviations has their mean and covariance. It stays in their range.
    """
    generator = torch.Generator().manual_seed(0)
    some = calls[:: math.ceil(len(calls) / _MOST_BLENDED)]
    for call in itertools.cycle(calls):
        weights = torch.randn(len(some), generator=generator)
        columns = zip(call, zip(*some, strict=True), strict=True)
        yield tuple(_blend(own, others, weights) for own, others in columns)


def _blend(own: Any, others: Sequence[Any], weights: Tensor) -> Any:
    if not is_float_tensor(own) or not own.numel():
        return own
    alike = [at for at, other in enumerate(others) if other.shape == own.shape]
    values = torch.stack([others[at] for at in alike] or [own]).float()
    # Masks, flags and counts have no values between their own.
    if len(values) < 2 or not values.isfinite().all() or values.equal(values.round()):
        return own
    mean = values.mean(0)
    deviation = torch.tensordot(weights[alike], values - mean, 1) / (len(values) - 1) ** 0.5
    return torch.empty_like(own).copy_((mean + deviation).clamp(values.min(), values.max()))
