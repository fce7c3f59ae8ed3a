"""Quantize and dequantize nodes, and the encodings that they carry."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.ops import CASTS, IDENTITIES, Ops, arguments_of, family_of, op_name

quantized: Any = torch.ops.quantized_decomposed
QUANTIZE: Ops = frozenset({quantized.quantize_per_tensor, quantized.quantize_per_channel})
DEQUANTIZE: Ops = frozenset({quantized.dequantize_per_tensor, quantized.dequantize_per_channel})
QDQ = QUANTIZE | DEQUANTIZE


def is_q(node: Node) -> bool:
    return family_of(node.target) in QUANTIZE


def is_dq(node: Node) -> bool:
    return family_of(node.target) in DEQUANTIZE


def is_qdq(node: Node) -> bool:
    return family_of(node.target) in QDQ


def operand_of(node: Node) -> Node:
    """A node's first operand."""
    return node.args[0]  # type: ignore[return-value]


def behind_qdq(node: Node) -> Node:
    """The node that computes the tensor which `node` quantizes or dequantizes."""
    while is_qdq(node):
        node = operand_of(node)
    return node


def is_transparent(node: Node) -> bool:
    """Whether ExecuTorch takes the node out: a q, a dq, or a copy that changes nothing."""
    op = family_of(node.target)
    if op in CASTS:
        return bool(node.meta["val"].dtype == operand_of(node).meta["val"].dtype)
    return op in QDQ or op in IDENTITIES


def readers_of(node: Node) -> list[Node]:
    """The nodes that read a tensor, directly or through transparent ones."""
    found, pending = [], list(node.users)
    for user in pending:
        if is_transparent(user):
            pending += user.users
        elif user.target is not torch.ops.aten._assert_tensor_metadata.default:
            found.append(user)
    return list(dict.fromkeys(found))


def is_quantized(draft: Draft) -> bool:
    return any(is_qdq(node) or is_blockwise(node) for node in draft.graph.nodes)


def is_blockwise(node: Node) -> bool:
    """Whether this quantizes or dequantizes by blocks or tokens, as torchao's `quantize_` does."""
    return node.op == "call_function" and "quantize_" in op_name(node) and not is_qdq(node)


def dequantizes(node: Node) -> bool:
    """Say whether the node dequantizes, by tensors, channels or blocks."""
    return is_dq(node) or op_name(node) == "dequantize_affine"


def bits_of(node: Node) -> int:
    """Give the width of the codes of a node that quantizes or dequantizes."""
    least, most = (arguments_of(node)[key] for key in ("quant_min", "quant_max"))
    return 8 if most is None else int(most - least).bit_length()


def is_of_pair(node: Node) -> bool:
    """Say whether the node is one half of a q/dq pair, which only rounds an activation."""
    q = operand_of(node) if dequantizes(node) else node
    quantizes = is_q(q) or op_name(q) == "quantize_affine"
    return quantizes and (q is not node or all(map(dequantizes, node.users)))


def readers_behind(tensor: Node) -> list[Node]:
    """Find the nodes that read what a q or dq node stands for."""
    near = readers_of(tensor)
    return [r for node in near for r in (readers_of(node) if dequantizes(node) else [node])]


@dataclass(frozen=True)
class Encoding:
    """How integer codes stand for real values: value = (code - zero_point) * scale.

    With an `axis`, scale and zero point are the nodes that hold one for each channel.
    """

    scale: Any
    zero_point: Any
    quant_min: int
    quant_max: int
    dtype: torch.dtype
    axis: int | None = None

    @classmethod
    def of(cls, node: Node) -> Encoding:
        """The encoding of a quantize or dequantize node."""
        given = arguments_of(node)
        return cls(
            given.get("scale", given.get("scales")),
            given.get("zero_point", given.get("zero_points")),
            given["quant_min"],
            given["quant_max"],
            given["dtype"],
            given.get("axis"),
        )

    @property
    def is_plain(self) -> bool:
        """Whether one fixed scale serves the whole tensor."""
        return isinstance(self.scale, int | float)

    @property
    def is_wide(self) -> bool:
        """Whether the codes have more than 8 bits."""
        return self.quant_max - self.quant_min > 255

    @property
    def range(self) -> tuple[float, float]:
        low, high = (code - self.zero_point for code in (self.quant_min, self.quant_max))
        return low * self.scale, high * self.scale

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What follows the tensor in a call of quantize or dequantize."""
        axis = () if self.axis is None else (self.axis,)
        return self.scale, self.zero_point, *axis, self.quant_min, self.quant_max, self.dtype

    @property
    def operators(self) -> tuple[Any, Any]:
        """The ATen operators that quantize and dequantize with this encoding."""
        return _operators(self.axis is not None, self.is_plain)

    def fitted(self, low: float, high: float) -> Encoding:
        """An encoding with the same codes that spans these values and zero."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = (high - low) / (self.quant_max - self.quant_min) or 1.0
        zero_point = self.quant_min - round(low / scale)
        return Encoding(scale, zero_point, self.quant_min, self.quant_max, self.dtype)


@functools.cache
def _operators(per_channel: bool, plain: bool) -> tuple[Any, Any]:
    if per_channel:
        return quantized.quantize_per_channel.default, quantized.dequantize_per_channel.default
    pair = quantized.quantize_per_tensor, quantized.dequantize_per_tensor
    return tuple(op.default if plain else op.tensor for op in pair)
