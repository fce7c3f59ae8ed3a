"""Values that lie far from all others, such as a mask's -1e4. They are measured one by one."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from fxmend.diagnostics.capabilities import Precision
from fxmend.lowering.verification import policy

_FP16_MAX = torch.finfo(torch.float16).max


def fills_of(tensor: Tensor) -> Tensor:
    """Where a tensor is infinite, or holds values that a wide gap parts from all others."""
    size = tensor.detach().abs().float().nan_to_num(0, math.inf)
    if size.numel() and size.max() >= 64:
        octaves = size.log2().floor().clamp(-20, 20).long()
        present = (torch.bincount(octaves.flatten() + 20).nonzero().flatten() - 20).tolist()
        for below, above in itertools.pairwise(present):
            if above >= 6 and above - below > 4:
                far = size[octaves == above]
                repeats = len(far) > 1 and far.min() >= 0.98 * far.max()
                if repeats or (above >= 13 and above - below > 8 and below > -20):
                    return octaves >= above
    return size.isinf()


def spread_of(tensor: Tensor) -> float:
    """About the standard deviation of a float tensor, which fills and outliers do not set."""
    values = tensor[tensor.isfinite() & ~fills_of(tensor)].double()
    centre = values.median() if len(values) >= 8 else 0
    return 1.25 * (values - centre).abs().mean().item() if len(values) else 0.0


def worst_fill_error(want: Tensor, got: Tensor, fills: Tensor) -> float:
    """The largest relative error at `fills`."""
    want, got = want[fills].double(), got[fills].double()
    errors = torch.where(want == got, 0.0, ((got - want) / want).abs().nan_to_num(math.inf))
    return errors.max().item() if len(errors) else 0.0


def still_masking(want: Tensor, got: Tensor, numbers: Precision, is_mask: bool) -> Tensor:
    """Where a narrow format stands in for an infinity or, with `is_mask`, for a mask's fill."""
    if numbers.float_bits == 32:
        return torch.zeros(want.shape, dtype=torch.bool)
    found = want.isinf() & (got * want.sign() >= _FP16_MAX)
    if is_mask and (masks := want <= policy.MASK).any():
        others = want.masked_fill(masks, 0).nan_to_num(0).min().item()
        in_codes = min(policy.WEAKEST_MASK, policy.MASK_MARGIN * others)
        found |= masks & (got <= (in_codes if numbers.quantized else policy.MASK))
    return found & (want != got)
