"""Quantize and dequantize activations as the operators do, without their general Python code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@functools.cache
def direct_form(operator: Any) -> Callable[..., Any]:
    """Give a function with the operator's results. For most that is the operator itself."""
    form = _FORMS.get(str(operator))
    return functools.partial(form, operator) if form else operator


def _quantize(_: Any, x: Tensor, scale: float, zero: int, least: int, most: int, to: Any) -> Tensor:
    return (x.float() * (1.0 / scale)).round_().add_(zero).clamp_(least, most).to(to)


def _dequantize(_: Any, codes: Tensor, scale: float, zero: int, *_limits: Any) -> Tensor:
    return (codes.float() - zero).mul_(scale)


def _encoding_of_rows(general: Any, x: Tensor, *how: Any) -> Any:
    mapping, block, *formats = how
    is_usual = mapping == "ASYMMETRIC" and formats == [
        torch.int8,
        -128,
        127,
        None,
        None,
        torch.int8,
    ]
    if not (is_usual and x.dtype is torch.float32 and is_a_row(block, x)):
        return general(x, *how)
    low, high = x.amin(-1).clamp_max_(0), x.amax(-1).clamp_min_(0)
    scales = ((high - low) / 255.0).clamp_min_(torch.finfo(x.dtype).smallest_normal)
    return scales, (-128 - (low / scales).round_()).clamp_(-128, 127).to(torch.int8)


def _quantize_rows(general: Any, x: Tensor, *how: Any) -> Tensor:
    if not (_has_int8_rows(x, *how) and x.dtype is torch.float32):
        return general(x, *how)
    scales, zeros = (each.view(*x.shape[:-1], 1) for each in how[1:3])
    return (x * scales.reciprocal()).round_().add_(zeros).clamp_(-128, 127).to(torch.int8)


def _dequantize_rows(general: Any, codes: Tensor, *how: Any) -> Tensor:
    if not _has_int8_rows(codes, *how):
        return general(codes, *how)
    scales, zeros = (each.view(*codes.shape[:-1], 1) for each in how[1:3])
    return (codes.float() - zeros).mul_(scales)


def _has_int8_rows(x: Tensor, block: Any, scales: Tensor, zeros: Any, *formats: Any) -> bool:
    is_usual = formats == (torch.int8, -128, 127) and scales.dtype is torch.float32
    return is_usual and zeros is not None and zeros.dtype is torch.int8 and is_a_row(block, x)


def is_a_row(block: Any, x: Tensor) -> bool:
    """Whether each scale is for one row along the last axis."""
    return x.dim() > 1 and x.shape[-1] > 1 and list(block) == [*[1] * (x.dim() - 1), x.shape[-1]]


_FORMS: dict[str, Callable[..., Any]] = {
    "quantized_decomposed.quantize_per_tensor.default": _quantize,
    "quantized_decomposed.dequantize_per_tensor.default": _dequantize,
    "torchao.choose_qparams_affine.default": _encoding_of_rows,
    "torchao.quantize_affine.default": _quantize_rows,
    "torchao.dequantize_affine.default": _dequantize_rows,
}
