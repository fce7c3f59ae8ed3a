"""Vulkan packs weights once, as it loads the program, so they must be stored in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import VULKAN, Rule, Scope, Violation
from fxmend.passes.checking.witness import IMAGE, Witness
from fxmend.passes.forms.convolving import by_geometry, by_products, is_transposed
from fxmend.passes.forms.folding import with_operands, with_stored_constants
from fxmend.passes.forms.low_rank import lowered_rank
from fxmend.passes.forms.pieces import behind_an_axis
from fxmend.passes.graph.ops import CASTS, CONVOLUTIONS, PERMUTES, Ops, aten, ops
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.norms import BATCH_NORMS, GROUP_NORMS, affine, by_running_statistics

_LAYER_NORMS = ops("layer_norm native_layer_norm")
_NAMES = ("weight", "bias", "running_mean", "running_var")


def _is_packed(weight: Call) -> bool:
    """A buffer that is written is stored too, and would be packed at its first value."""
    return weight.is_stored and weight.is_constant


def _unstored(call: Call) -> dict[str, Call]:
    given = {name: call.producer(name) for name in _NAMES if call.get(name) is not None}
    return {name: weight for name, weight in given.items() if not _is_packed(weight)}


def stays_on_cpu(call: Call) -> bool:
    """Whether the partitioner leaves a convolution, which is then right."""
    axes = call.weight.dim() - 2
    is_batched = axes == 2 and call.input.dim() == 4 and call.input.shape[0] != 1
    return axes == 3 or is_batched or (axes == 1 and is_transposed(call))


class UnstoredWeight(Rule):
    """The weight and bias of a convolution, linear layer or embedding must be stored.

    One that is computed, as by weight normalization, or that is an input or state, ends in
    "Expected value to have type TensorRef" as the program is loaded.
    """

    code: str = "VLK001"
    ops: Ops = CONVOLUTIONS | ops("linear embedding")
    effect: Effect = Effect.CRASH
    scope: Scope = VULKAN
    remedy: str = "computes the weight ahead of time, or else uses a batched product or a gather"
    witness = Witness(lambda x, w: F.conv2d(x, w.flip(2)), IMAGE, w=(4, 3, 2, 2))

    def check(self, call: Call) -> Violation | None:
        if call.is_quantized or (call.op in CONVOLUTIONS and stays_on_cpu(call)):
            return None
        name = next(iter(_unstored(call)), None)
        return Violation(f"the {name} of {call.name} is not a stored weight") if name else None

    def rewrite(self, call: Call) -> Rewrite:
        if all(weight.is_constant for weight in _unstored(call).values()):
            return with_stored_constants(call)
        if call.op is aten.linear:
            return Rewrite(_linear, call["input"], call["weight"], call["bias"])
        if call.op is aten.embedding:
            return Rewrite(_rows, call["weight"], call["indices"])
        if is_transposed(call):
            raise Declined("it is transposed")
        return by_geometry(by_products, call)


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    rows = x.reshape(1, -1, x.shape[-1]).bmm(matrix.reshape(1, matrix.shape[0], -1))
    return rows.reshape(*x.shape[:-1], *matrix.shape[1:])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _product(x, weight.t()) if bias is None else _product(x, weight.t()) + bias


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.reshape(-1)).reshape(*indices.shape, table.shape[1])


class NormArguments(Rule):
    """Vulkan's norms need a stored weight and a stored bias, and layer norm takes one axis.

    Group norm takes any tensor for an image, so below rank 4 it is wrong.
    """

    code: str = "VLK002"
    ops: Ops = _LAYER_NORMS | GROUP_NORMS | BATCH_NORMS | ops("instance_norm")
    effect: Effect = Effect.CRASH
    scope: Scope = VULKAN
    remedy: str = "normalizes in the form that Vulkan has, and then multiplies and adds"
    witness = Witness(lambda x: F.layer_norm(x, (4, 6)), (2, 4, 6))

    def check(self, call: Call) -> Violation | None:
        rank = call.input.dim()
        if call.get("training") or call.get("use_input_stats") or rank > 4:
            return None
        if "running_mean" in call and rank != 4:
            return None
        if call.op is aten.instance_norm and call["weight"] is not None:
            return Violation("instance_norm repeats its weights for the batch, as it runs")
        if missing := next((name for name in _NAMES[:2] if call[name] is None), None):
            return Violation(f"{call.name} has no {missing}")
        if name := next(iter(_unstored(call)), None):
            return Violation(f"the {name} of {call.name} is not a stored weight")
        if call.op in _LAYER_NORMS and len(call.normalized_shape) > 1:
            return Violation(f"layer_norm is over {len(call.normalized_shape)} axes")
        if call.op in GROUP_NORMS and rank < 4:
            return Violation(f"group_norm reads a tensor of rank {rank}", Effect.WRONG_RESULT)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if not isinstance(call.result, Tensor) and any(map(call.uses_result, (1, 2))):
            raise Declined("its statistics are read")
        if call.get("training") or call.get("use_input_stats"):
            raise Declined("it normalizes by its operand's own statistics")
        operands = call["input"], call["weight"], call["bias"], call.eps
        if "running_mean" in call:
            return by_running_statistics(call)
        if call.op in GROUP_NORMS:
            return Rewrite(_group_norm, *operands, call.get("num_groups") or call.group)
        return Rewrite(_layer_norm, *operands, call.normalized_shape)


def _unit(size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ones(size, dtype=like.dtype), torch.zeros(size, dtype=like.dtype)


def _layer_norm(x: Tensor, weight: Any, bias: Any, eps: float, shape: Sequence[int]) -> Tensor:
    rows = x.flatten(-len(shape))
    size = int(rows.shape[-1])
    x = F.layer_norm(rows, (size,), *_unit(size, x), eps).reshape(x.shape)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _group_norm(x: Tensor, weight: Any, bias: Any, eps: float, groups: int) -> Tensor:
    image = x if x.dim() == 4 else x.reshape(*x.shape[:2], 1, -1)
    normal = torch.group_norm(image, groups, *_unit(int(x.shape[1]), x), eps)
    return affine(normal.reshape(x.shape), weight, bias)


class TransposedOperand(Rule):
    """A product with a transposed matrix becomes a linear layer, whose weight must be stored."""

    code: str = "VLK003"
    ops: Ops = ops("matmul mm addmm")
    effect: Effect = Effect.CRASH
    scope: Scope = VULKAN
    remedy: str = "uses a batched product"
    witness = Witness(lambda x, y: x @ y.t(), (4, 5), (3, 5))

    def check(self, call: Call) -> Violation | None:
        matrix = call.at(call.node.args[2 if call.op is aten.addmm else 1])  # type: ignore[arg-type]
        if matrix.op not in PERMUTES or matrix.result.dim() != 2 or call.is_quantized:
            return None
        operands = [matrix.producer(), *([call.producer()] if call.op is aten.addmm else [])]
        if all(map(_is_packed, operands)):
            return None
        return Violation(f"{call.name} becomes a linear layer whose weights are not stored")

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is not aten.addmm:
            return call.rewritten(_product)
        if (call.alpha, call.beta) != (1, 1):
            raise Declined("it scales its operands")
        return Rewrite(lambda bias, x, matrix: _product(x, matrix) + bias, *call.node.args)


class WeightOfRankFive(Rule):
    """A stored tensor of more than four axes cannot be packed."""

    code: str = "VLK026"
    ops: Ops = ops("add sub mul div minimum")
    effect: Effect = Effect.CRASH
    scope: Scope = VULKAN
    remedy: str = "merges its axes"
    witness = Witness(lambda x, w: (x + w).flip(2), (2, 3, 2, 3, 4), w=(2, 3, 2, 3, 4))

    def check(self, call: Call) -> Violation | None:
        ranks = [operand.result.dim() for operand in call.producers if _is_packed(operand)]
        rank = max(ranks, default=0)
        return Violation(f"{call.name} reads a weight of rank {rank}") if rank > 4 else None

    def rewrite(self, call: Call) -> Rewrite:
        return lowered_rank(call)


class ScaledRmsNorm(Rule):
    """`x * rsqrt(mean(x ** 2) + eps) * w` is fused into one operator, whose `w` must be stored.

    Gemma's `1 + weight` is not, and neither is a gate.
    """

    code: str = "VLK004"
    ops: Ops = ops("mul")
    effect: Effect = Effect.CRASH
    scope: Scope = VULKAN
    remedy: str = "stores the factor, or keeps its product apart from the norm"
    witness = Witness(
        lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5) * (1 + w), (2, 3, 4), w=(4,)
    )

    def check(self, call: Call) -> Violation | None:
        norms = list(map(_is_rms_norm, call.producers))
        if len(norms) != 2 or not any(norms) or any(map(_is_packed, call.producers)):
            return None
        return Violation("an RMS norm is multiplied by what is not a stored weight")

    def rewrite(self, call: Call) -> Rewrite:
        if any(operand.is_constant for operand in call.producers):
            return with_stored_constants(call)
        return with_operands(call, behind_an_axis, list(map(_is_rms_norm, call.producers)))


def _is_rms_norm(call: Call) -> bool:
    found = [call.producer() if call.op in CASTS else call]
    for op in (aten.mul, aten.rsqrt, aten.add, aten.mean):
        found = [operand for each in found if each.op is op for operand in each.producers]
    return any(each.op is aten.pow for each in found)
