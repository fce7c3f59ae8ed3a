"""A convolution of any rank and spelling as its geometry, and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.passes.checking.call import Call
from fxmend.passes.forms.pieces import gathered, raised
from fxmend.passes.graph.tensors import per_axis
from fxmend.passes.rewriting.rewrite import Rewrite

# A form that ignores the stride computes more than it keeps. Past this factor another is taken.
MOST_WASTE = 8


def spatial(call: Call, name: str) -> tuple[int, ...]:
    return per_axis(call.get(name, 0), call.weight.dim() - 2)


def is_transposed(call: Call) -> bool:
    return bool(call.get("transposed", "transpose" in call.name))


def is_depthwise(call: Call) -> bool:
    return call.groups > 2 and call.weight.shape[1] == 1 and not is_transposed(call)


def margins_of(call: Call) -> list[tuple[int, int]]:
    """The padding before and after each spatial axis."""
    if not isinstance(call.padding, str):
        return [(amount, amount) for amount in spatial(call, "padding")]
    spans = [
        d * (k - 1) for d, k in zip(spatial(call, "dilation"), call.weight.shape[2:], strict=True)
    ]
    return [(span // 2, span - span // 2) if call.padding == "same" else (0, 0) for span in spans]


class Geometry(NamedTuple):
    """How a convolution's windows lie, with one entry for each spatial axis."""

    stride: Sequence[int]
    margins: Sequence[tuple[int, int]]
    dilation: Sequence[int]
    groups: int


def geometry_of(call: Call) -> Geometry:
    stride, dilation = spatial(call, "stride"), spatial(call, "dilation")
    return Geometry(stride, margins_of(call), dilation, call.groups)


def by_geometry(function: Callable[..., Tensor], call: Call, *extra: Any) -> Rewrite:
    return Rewrite(function, call["input"], call["weight"], call["bias"], geometry_of(call), *extra)


def padded(x: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    amounts = [amount for margin in reversed(margins) for amount in margin]
    return F.pad(x, amounts) if any(amounts) else x


def convolved(x: Tensor, weight: Tensor, bias: Any, geometry: Geometry) -> Tensor:
    stride, margins, dilation, groups = geometry
    x = padded(x, [(0, after - before) for before, after in margins])
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(margins) - 1]
    return convolve(x, weight, bias, stride, [before for before, _ in margins], dilation, groups)


def biased(result: Tensor, bias: Tensor | None, axes: int) -> Tensor:
    return result if bias is None else result + raised(bias.reshape(-1, *[1] * axes), result.dim())


def with_explicit_padding(call: Call) -> Rewrite:
    return by_geometry(convolved, call)


def by_products(x: Tensor, weight: Tensor, bias: Any, geometry: Geometry) -> Tensor:
    """A 1-D or 2-D convolution as one batched product of each group's filters and its windows."""
    stride, margins, dilation, groups = geometry
    axes, kernel = len(stride), weight.shape[2:]
    batch, x = x.shape[: -axes - 1], padded(x, margins)
    counts = []
    for dim in range(-axes, 0):
        starts = torch.arange(0, int(x.shape[dim]) - dilation[dim] * (kernel[dim] - 1), stride[dim])
        x = gathered(x, dim, dilation[dim] * torch.arange(kernel[dim])[:, None] + starts)
        counts.append(len(starts))
    if axes == 2:
        x = x.reshape(-1, counts[0], kernel[1], counts[1]).transpose(1, 2)
    windows = x.reshape(math.prod(batch) * groups, -1, math.prod(counts))
    filters = weight.reshape(groups, -1, windows.shape[1])
    filters = filters if math.prod(batch) == 1 else filters.repeat(math.prod(batch), 1, 1)
    return biased(filters.bmm(windows).reshape(*batch, -1, *counts), bias, axes)
