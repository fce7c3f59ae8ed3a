"""An operator of fxmend's own for causal attention that reads only the filled rows of a cache.

It stands in the draft, where any process can compute it. XNNPACK's backend replaces it with
ExecuTorch's kernel, which only the worker may load.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _attend(query: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float) -> Tensor:
    """`query` is [KV heads, length, group, size], and the caches are [1, KV heads, room, size]."""
    rows = positions[0] + torch.arange(len(positions))
    filled = int(rows[-1]) + 1
    keys, values = (cache[0, :, None, :filled] for cache in (keys, values))
    mask = torch.arange(filled) <= rows[:, None]
    result = F.scaled_dot_product_attention(
        query.transpose(1, 2), keys, values, mask, scale=scale, enable_gqa=True
    )
    return result.transpose(1, 2).contiguous()


_OPERATOR = torch.library.custom_op("fxmend::attend_to_cache", _attend, mutates_args=())


@_OPERATOR.register_fake
def _shape(query: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float) -> Tensor:
    return query.new_empty(query.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.inputs = inputs


def _gradients(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
    """Mixed precision ranks tensors by gradients, and would have to guess without them."""
    tensors = [tensor.detach().requires_grad_() for tensor in ctx.inputs[:3]]
    with torch.enable_grad():
        result = _attend(*tensors, *ctx.inputs[3:])
    return (*torch.autograd.grad(result, tensors, slope), None, None)


def _for_many_texts(batch: Any, axes: tuple[int | None, ...], *operands: Any) -> tuple[Tensor, int]:
    """Under `torch.vmap`, texts at the same positions count as further KV heads."""
    query, keys, values = (
        tensor.expand(batch.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(operands[:3], axes, strict=False)
    )
    caches = (cache.flatten(0, 2)[None] for cache in (keys, values))
    return _attend(query.flatten(0, 1), *caches, *operands[3:]).view(query.shape), 0


_OPERATOR.register_autograd(_gradients, setup_context=_remember)
_OPERATOR.register_vmap(_for_many_texts)
ATTEND_TO_CACHE = torch.ops.fxmend.attend_to_cache.default


def over_filled_rows(
    query: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float
) -> Tensor:
    """Attend causally from consecutive `positions`. `query` is [1, heads, length, size].

    The kernel wants the length before the heads. Each KV head is a batch of its own to it, so
    that the caches are read as they lie.
    """
    (_, heads, _, size), groups = query.shape, keys.shape[1]
    grouped = query.reshape(groups, heads // groups, -1, size).permute(0, 2, 1, 3)
    result = ATTEND_TO_CACHE(grouped, keys, values, positions, scale)
    return result.permute(0, 2, 1, 3).reshape(1, heads, -1, size)
