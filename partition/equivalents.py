"""Operators that a backend lacks, in operators that it has, with the same arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxmend.passes.forms import kernels, scattering, shifting, uncommon
from fxmend.passes.forms.pieces import around_axis, one_hot, take, triangle
from fxmend.passes.graph.ops import aten
from fxmend.passes.rules.sorting import bucketize, sort_by_topk


def _windows(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    dim = dimension % x.dim()
    starts = range(0, x.shape[dim] - size + 1, step)
    taps = take(around_axis(x, dim), 1, [start + tap for start in starts for tap in range(size)])
    framed = taps.reshape(-1, size, math.prod(x.shape[dim + 1 :]))
    return (framed.transpose(1, 2) if framed.shape[2] > 1 else framed).reshape(
        x.unfold(dim, size, step).shape
    )


def _clamp(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


def _truth(x: Tensor) -> Tensor:
    return x if x.dtype is torch.bool else x != 0


def _spread(x: Tensor, dim: Any, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
    dims = list(dim or range(x.dim()))
    count, mean = math.prod(x.shape[d] for d in dims), x.mean(dims, True)
    centred = x - mean
    variance = (centred * centred).mean(dims, keepdim) * (
        count / (count - (1 if correction is None else correction))
    )
    return variance, mean.reshape(variance.shape)


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    dims, limits = list(dim or range(x.dim())), torch.finfo(x.dtype)
    # PyTorch's own form compares with infinity, which has no quantized value.
    top = x.amax(dims, True)
    result = (x - top.clamp(limits.min, limits.max)).exp().sum(dims, True).log() + top
    return result if keepdim else result.reshape(x.sum(dims).shape)


def _fmod(x: Tensor, other: Any) -> Tensor:
    return x - (x / other).trunc() * other


EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    aten.__lshift__.Scalar: lambda x, bits: x * 2**bits,
    aten.__rshift__.Scalar: lambda x, bits: torch.div(x, 2**bits, rounding_mode="floor"),
    aten.__lshift__.Tensor: shifting.shifted_left,
    aten.__rshift__.Tensor: shifting.shifted_right,
    aten.bitwise_left_shift.Scalar_Tensor: shifting.shifted_left,
    aten.bitwise_left_shift.Tensor: shifting.shifted_left,
    aten.bitwise_left_shift.Tensor_Scalar: lambda x, bits: x * 2**bits,
    aten.bitwise_right_shift.Scalar_Tensor: shifting.shifted_right,
    aten.bitwise_right_shift.Tensor: shifting.shifted_right,
    aten.bitwise_right_shift.Tensor_Scalar: lambda x, bits: x // 2**bits,
    aten._grouped_mm.default: kernels.grouped_product,
    aten.addbmm.default: uncommon.addbmm,
    aten.addmv.default: uncommon.addmv,
    aten.angle.default: lambda x: torch.where(x != x, x, (x < 0).to(x.dtype) * math.pi),
    aten.bilinear.default: uncommon.bilinear,
    aten.bitwise_not.default: lambda x: x.logical_not() if x.dtype is torch.bool else -1 - x,
    aten.bucketize.Tensor: bucketize,
    aten.clamp.Tensor: _clamp,
    aten.copysign.Scalar: uncommon.copysign,
    aten.copysign.Tensor: uncommon.copysign,
    aten.cummax.default: functools.partial(uncommon.running_extreme, True),
    aten.cummin.default: functools.partial(uncommon.running_extreme, False),
    aten.cumprod.default: uncommon.cumprod,
    aten.diagonal_scatter.default: uncommon.diagonal_scatter,
    aten.dist.default: lambda x, other, p: torch.linalg.vector_norm(x - other, p),
    aten.embedding_bag.default: kernels.embedding_bag,
    aten.embedding_bag.padding_idx: kernels.embedding_bag,
    aten.exp2.default: lambda x: (x * math.log(2)).exp(),
    aten.fmax.default: functools.partial(uncommon.extreme_of_numbers, True),
    aten.fmin.default: functools.partial(uncommon.extreme_of_numbers, False),
    aten.histc.default: kernels.histogram,
    aten.hypot.default: uncommon.hypot,
    aten.index_reduce.default: scattering.index_reduce,
    aten.kthvalue.default: kernels.kth_value,
    aten.ldexp.Tensor: lambda x, exponent: x * (exponent * math.log(2)).exp(),
    aten.logcumsumexp.default: uncommon.logcumsumexp,
    aten.logical_or.default: lambda x, other: _truth(x) | _truth(other),
    aten.logical_xor.default: lambda x, other: _truth(x) ^ _truth(other),
    aten.logsumexp.default: _logsumexp,
    aten.median.default: lambda x: kernels.median(x.reshape(-1), 0, False)[0],
    aten.median.dim: kernels.median,
    aten.one_hot.default: one_hot,
    aten.quantile.default: kernels.quantile,
    aten.quantile.scalar: kernels.quantile,
    aten.round.decimals: uncommon.rounded,
    aten.scatter_reduce.two: scattering.scatter_reduce,
    aten.searchsorted.Tensor: uncommon.searchsorted,
    aten.signbit.default: lambda x: (x < 0) | (1 / x < 0),
    aten.softshrink.default: lambda x, lambd: x - x.clamp(-lambd, lambd),
    aten.sort.default: sort_by_topk,
    aten.sort.stable: lambda x, *, stable, dim, descending: sort_by_topk(x, dim, descending),
    aten.tril.default: functools.partial(triangle, torch.tril),
    aten.triu.default: functools.partial(triangle, torch.triu),
    aten.unfold.default: _windows,
}

# These round, or cancel, where the operator does not. OPS005 gives the bounds.
NEAR_EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    aten.erfc.default: lambda x: x.erf() * -1 + 1,
    aten.fmod.Scalar: _fmod,
    aten.fmod.Tensor: _fmod,
    aten.log_sigmoid.default: lambda x: x.clamp(max=0) + x.abs().sigmoid().log(),
    aten.var_mean.correction: lambda x, dim, *, correction, keepdim: _spread(
        x, dim, correction, keepdim
    ),
}
