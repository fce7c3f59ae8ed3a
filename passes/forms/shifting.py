"""Shifts by a tensor of bit counts, as products and quotients."""

from __future__ import annotations

import torch
from torch import Tensor


def _powers_of_two(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """They wrap around as the type does, and end in a zero."""
    width = torch.iinfo(dtype).bits
    table = torch.tensor([2**n if n < 63 else -(2**63) for n in range(width)] + [0]).to(dtype)
    return table.index_select(0, bits.reshape(-1)).reshape(bits.shape)


def _at_most(bits: Tensor, most: int) -> Tensor:
    """PyTorch takes a negative count for too large a one."""
    bits = bits.long()
    return torch.where(bits < 0, most, bits.clamp(max=most))


def shifted_left(x: Tensor | int, bits: Tensor) -> Tensor:
    dtype = torch.result_type(x, bits)
    return _powers_of_two(_at_most(bits, torch.iinfo(dtype).bits), dtype) * x


def shifted_right(x: Tensor | int, bits: Tensor) -> Tensor:
    """In two steps, since the type cannot hold the divisor of its longest shift."""
    dtype = torch.result_type(x, bits)
    bits = _at_most(bits, torch.iinfo(dtype).bits)
    x = x if isinstance(x, Tensor) else torch.tensor(x, dtype=dtype)
    for part in (bits // 2, bits - bits // 2):
        x = torch.floor_divide(x, _powers_of_two(part, dtype))
    return x
