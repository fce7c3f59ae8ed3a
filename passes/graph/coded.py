"""Simulate large quantized weights without a float copy."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.isolation import on_threads
from fxmend.passes.graph.ops import arguments_of, aten
from fxmend.passes.graph.qdq import quantized

TILE = 2**17
"""So many weights are dequantized at a time, since they then stay in the processor's cache."""
LARGE_MODEL = 2**28
"""A model with more weights than this gets no float copy of them in memory."""
WEIGHT_PLACES = {aten.linear.default: 1, aten.embedding.default: 0}
"""The operators that take a `CodedWeight`, each with the place of that argument."""
_ROWS_FOR_A_THREAD = 64
_in_use: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class CodedWeight:
    """A matrix in integer codes. All three tensors have the axes row, block and place in block."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None

    def rows(self, which: slice | Tensor) -> Tensor:
        """Dequantize some rows."""
        values = self.codes[which].to(torch.float32, copy=True)
        if self.zeros is not None:
            values -= self.zeros[which]
        return values.mul_(self.scales[which]).flatten(-2)

    def apply(self, target: Any, args: Any) -> Tensor:
        """Compute `linear` or `embedding` on `args`, in which this weight has its usual place."""
        if target is aten.embedding.default:
            if args[1].numel() and args[1].min() < 0:
                raise IndexError("index out of range in self")
            return self.rows(args[1].long().flatten()).view(*args[1].shape, self.codes[0].numel())
        x, bias, count = args[0], args[2] if args[2:] else None, self.rows_in_a_tile
        if self.scales_results:
            tiles = (tile.float() for tile in self.codes[:, 0].split(count))
        else:
            tiles = (self.rows(slice(at, at + count)) for at in range(0, len(self.codes), count))
        with on_threads(1 + x.shape[:-1].numel() // _ROWS_FOR_A_THREAD):
            product = torch.cat([F.linear(x, tile) for tile in tiles], -1)
        product = product * self.scales.flatten() if self.scales_results else product
        return product if bias is None else product + bias

    def stands_for(self, weight: Tensor) -> bool:
        """Say whether these codes were rounded from `weight`, judging by some of its rows."""
        some = slice(None, None, max(1, len(weight) // self.rows_in_a_tile))
        errors = (self.rows(some) - weight[some]).reshape(self.codes[some].shape)
        return bool(errors.abs().mean() <= self.scales[some].abs().mean())

    @property
    def scales_results(self) -> bool:
        """Whether a row has one scale, so that a product is as quick on codes as on floats."""
        return self.zeros is None and self.scales.shape[1] == 1

    @property
    def rows_in_a_tile(self) -> int:
        return max(1, TILE // self.codes[0].numel())


def coded_weights(draft: Draft) -> dict[Node, CodedWeight]:
    """Find the dequantize nodes of large matrices that only products and look-ups read."""
    fixed = draft.stored.keys() - written_placeholders(draft)
    found = {}
    for node in draft.operations:
        if fixed.issuperset(node.all_input_nodes) and _is_only_a_weight(node):
            weight = _coded(node, draft.stored)
            if weight and weight.codes.numel() >= TILE:
                found[node] = weight
    return found


def interned(codes: Tensor, keep: Callable[[Tensor], Tensor]) -> Tensor:
    """Give an equal tensor that is already in use, or else `keep` this one. Neither may be changed.

    Each round of mixed precision quantizes all weights again, and most come out as before.
    """
    if codes.numel() < TILE:
        return codes
    key = hashlib.sha256(codes.numpy().data).digest(), codes.shape, codes.dtype
    found = _in_use.get(key)
    return _in_use.setdefault(key, keep(codes)) if found is None else found


def _is_only_a_weight(node: Node) -> bool:
    return bool(node.users) and all(
        [place for place, argument in enumerate(user.args) if argument is node]
        == [WEIGHT_PLACES.get(user.target)]
        and not user.kwargs
        for user in node.users
    )


def _coded(node: Node, stored: Mapping[Node, Tensor]) -> CodedWeight | None:
    given = arguments_of(node)
    if node.target is quantized.dequantize_per_channel.default and given["axis"] == 0:
        scales, zeros = given["scales"], given["zero_points"]
    elif str(node.target) == "torchao.dequantize_affine.default" and given["block_size"][0] == 1:
        scales, zeros = given["scale"], given["zero_point"]
    else:
        return None
    codes = stored[given["input"]]
    if codes.dim() != 2 or not codes.numel() or codes.is_meta:
        return None
    if node.meta["val"].dtype is not torch.float32:
        return None
    scales = stored[scales].detach().float().reshape(len(codes), -1, 1)
    zeros = stored[zeros].reshape(scales.shape) if zeros and stored[zeros].any() else None
    return CodedWeight(codes.reshape(*scales.shape[:2], -1), scales, zeros)
