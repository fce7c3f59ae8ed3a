"""How near a program's outputs are to a reference's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

EQUAL_DB, UNRELATED_DB = 199.0, -99.0
_FP16_MAX = torch.finfo(torch.float16).max


def sqnr(want: Any, got: Any) -> float:
    """The signal-to-noise ratio in dB. Another shape, or a NaN on one side only, is unrelated."""
    if not isinstance(want, Tensor) or not isinstance(got, Tensor):
        same = not isinstance(got, Tensor) and not isinstance(want, Tensor) and want == got
        return EQUAL_DB if same else UNRELATED_DB
    if want.shape != got.shape:
        return UNRELATED_DB
    want, got = (torch.view_as_real(t) if t.is_complex() else t for t in (want, got))
    want, got = want.detach().double(), got.detach().double()
    # An accelerator saturates where PyTorch has an infinity.
    saturated = want.isinf() & (got * want.sign() >= _FP16_MAX)
    same = (want == got) | (want.isnan() & got.isnan()) | saturated
    noise = torch.where(same, 0.0, want - got).square().sum().item()
    if noise == 0:
        return EQUAL_DB
    if not math.isfinite(noise):
        return UNRELATED_DB
    signal = max(want.nan_to_num(0, 0, 0).square().sum().item(), 1e-12 * want.numel())
    return round(min(EQUAL_DB, max(UNRELATED_DB, 10 * math.log10(signal / noise))), 1)


def ratios(want: Sequence[Any], got: Sequence[Any]) -> list[float]:
    """One ratio for each wanted output. A program returns its mutated inputs before them."""
    if len(got) < len(want):
        return [UNRELATED_DB] * len(want)
    return list(map(sqnr, want, got[len(got) - len(want) :]))


def is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def distance(one: Tensor, other: Tensor) -> Tensor:
    apart = one - other if one.is_complex() else one.double() - other.double()
    same = (one == other) | (one.isnan() & other.isnan())
    return torch.where(same, 0.0, apart.abs().double().nan_to_num(math.inf, math.inf))
