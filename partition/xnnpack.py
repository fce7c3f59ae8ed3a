"""Everyday operators that XNNPACK takes only in some forms or in none, and forms that it takes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.folding import LARGEST_CONSTANT
from fxmend.passes.graph.functional import permutation_of
from fxmend.passes.graph.ops import PERMUTES, SPLITS, Ops, aten, ops
from fxmend.passes.graph.tensors import is_float, is_static, tensors_of
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.caches import AttentionCopiesCache, by_products


def _is_over_image(call: Call) -> bool:
    return call.input.dim() == 4 and {dim % 4 for dim in call.get("dim") or ()} == {2, 3}


def _changes_shape(call: Call) -> bool:
    return call.input.shape != call.result.shape


_LEFT: dict[Any, Callable[[Call], Any]] = {
    **dict.fromkeys(
        ops(
            "layer_norm group_norm conv3d avg_pool1d max_pool1d adaptive_avg_pool1d flip select"
            " index_select split split_with_sizes chunk unbind lstm gru"
            " scaled_dot_product_attention"
        ),
        lambda _: True,
    ),
    **dict.fromkeys(ops("squeeze expand repeat tile"), _changes_shape),
    aten.adaptive_avg_pool2d: lambda call: call.output_size != (1, 1) or call.input.dim() != 4,
    aten.mean: lambda call: not (_is_over_image(call) and call.keepdim),
    aten.pad: lambda call: call.mode != "constant",
    aten.pow: lambda call: call.node.args[1] != 2,
    aten.slice: lambda call: call.step != 1,
    aten.softmax: lambda call: call.dim not in (-1, call.input.dim() - 1),
}


def is_left(call: Call) -> bool:
    return call.op in _LEFT and not call.is_constant and bool(_LEFT[call.op](call))


def _is_plain(call: Call) -> bool:
    """Whether it computes float32 tensors of fixed shapes that hold something."""
    tensors = [*tensors_of(call.node), *tensors_of(call.node.all_input_nodes[0])]
    are_plain = (t.dtype is torch.float32 and is_static(t) and t.numel() for t in tensors)
    return not call.is_constant and all(are_plain)


class WholeNumber(Rule):
    """Export makes an integer tensor of the `1` in `x + 1`, and the CPU casts that at each call."""

    code: str = "OPS006"
    ops: Ops = ops("add sub mul div")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = Scope(backend="xnnpack")
    remedy: str = "writes the number as a float"
    witness = Witness(lambda x: x.relu() + 1, (3, 7))

    def check(self, call: Call) -> Violation | None:
        number = call.node.args[1]
        if type(number) is not int or call.is_constant or not is_float(call.at(call["input"]).node):
            return None
        return Violation(f"xnnpack does not take this {call.name} with the whole number {number}")

    def rewrite(self, call: Call) -> Rewrite:
        op, (x, number, *rest), options = call.node.target, call.node.args, call.node.kwargs
        if not (callable(op) and isinstance(number, int)):
            raise Declined("it has no whole number")
        return Rewrite(lambda x: op(x, float(number), *rest, **options), x)


class SplitAsSlices(Rule):
    """XNNPACK takes a slice and a view, and leaves a split or an unbind to the CPU."""

    code: str = "OPS007"
    ops: Ops = SPLITS | ops("unbind")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = Scope(backend="xnnpack")
    remedy: str = "takes each piece as a slice"
    witness = Witness(lambda x: torch.mul(*x.relu().chunk(2, 1)), (3, 8))

    def check(self, call: Call) -> Violation | None:
        if call.op is aten.unbind and call.input.dim() < 2:
            return None
        return Violation(f"xnnpack does not take {call.name}") if _is_plain(call) else None

    def rewrite(self, call: Call) -> Rewrite:
        dim = call.dim % call.input.dim()
        if call.op is aten.unbind:
            return Rewrite(_unbound, call["input"], dim, list(call.result[0].shape))
        return Rewrite(_slices, call["input"], dim, [piece.shape[dim] for piece in call.result])


def _slices(x: Tensor, dim: int, sizes: list[int]) -> list[Tensor]:
    ends = itertools.accumulate(sizes)
    return [
        aten.slice.Tensor(x, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)
    ]


def _unbound(x: Tensor, dim: int, shape: list[int]) -> list[Tensor]:
    return [_selected(x, dim, index, shape) for index in range(x.shape[dim])]


class FloatRespelling(Rule):
    """A form in float of an operator that XNNPACK's quantizer leaves in float.

    It waits until the graph is quantized, since the quantizer would round inside it.
    """

    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = Scope(backend="xnnpack")

    def fits(self, call: Call) -> bool:
        raise NotImplementedError

    def waits(self, call: Call) -> bool:
        return call.will_be_quantized

    def check(self, call: Call) -> Violation | None:
        is_due = not self.waits(call) and self.fits(call)
        return Violation(f"xnnpack does not take {call.name}") if is_due else None


class HardSigmoid(FloatRespelling):
    """A hard sigmoid falls apart into five operators, whose whole numbers the CPU casts."""

    code: str = "OPS011"
    ops: Ops = ops("hardsigmoid")
    remedy: str = "writes it as a sum, a clamp and a product, with floats"
    witness = Witness(lambda x: F.hardsigmoid(x * 3), (3, 7))

    def fits(self, call: Call) -> bool:
        return _is_plain(call)

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(_hard_sigmoid, call["input"]).in_float()


def _hard_sigmoid(x: Tensor) -> Tensor:
    return F.hardtanh(x + 3.0, 0.0, 6.0) * (1 / 6)


class NearForm(Rule):
    """XNNPACK takes a slice, a view and an image's mean with `keepdim`, and not their near kin."""

    code: str = "OPS008"
    ops: Ops = ops("select squeeze mean")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = Scope(backend="xnnpack")
    remedy: str = "writes the form that XNNPACK takes, and reshapes the result"
    witness = Witness(lambda x: x.relu()[:, 0].tanh(), (2, 3, 8))

    def check(self, call: Call) -> Violation | None:
        if not (is_left(call) and _is_plain(call) and call.result.dim()) or call.target.quantized:
            return None
        if call.op is aten.mean and not _is_over_image(call):
            return None
        return Violation(f"xnnpack does not take this {call.name}")

    def rewrite(self, call: Call) -> Rewrite:
        shape = list(call.result.shape)
        if call.op is aten.select:
            dim = call.dim % call.input.dim()
            return Rewrite(_selected, call["input"], dim, call.index % call.input.shape[dim], shape)
        if call.op is aten.mean:
            return Rewrite(lambda x: x.mean((-1, -2), True).reshape(shape), call["input"])
        return Rewrite(torch.reshape, call["input"], shape)


def _selected(x: Tensor, dim: int, index: int, shape: list[int]) -> Tensor:
    return aten.slice.Tensor(x, dim, index, index + 1).reshape(shape)


class AttentionInParts(FloatRespelling):
    """Attention falls apart into eight operators on the CPU, most for rows that see nothing.

    In the fix an infinite score gives NaN, where PyTorch may give zero.
    """

    code: str = "OPS009"
    ops: Ops = ops("scaled_dot_product_attention")
    remedy: str = "writes it as two products and a softmax"
    exact: bool = False
    witness = Witness(F.scaled_dot_product_attention, *[(1, 2, 6, 8)] * 3)

    def waits(self, call: Call) -> bool:
        """With dynamic ranges, only linear layers and convolutions are quantized."""
        return call.will_be_quantized and not call.target.numbers.dynamic

    def fits(self, call: Call) -> bool:
        tensors = query, key, value = call.query, call.key, call.value
        if call.is_constant or call.dropout_p:
            return False
        if any(t.dtype is not torch.float32 or t.dim() != query.dim() for t in tensors):
            return False
        # Only the batch may be dynamic.
        if query.dim() not in (3, 4) or not all(
            type(n) is int and n for t in tensors for n in t.shape[1:]
        ):
            return False
        if str(key.shape[:-1]) != str(value.shape[:-1]) or str(query.shape[0]) != str(key.shape[0]):
            return False
        if query.dim() == 4 and (
            query.shape[1] < key.shape[1] or AttentionCopiesCache().check(call)
        ):
            return False
        return not (call.is_causal and query.shape[-2] * key.shape[-2] > LARGEST_CONSTANT)

    def rewrite(self, call: Call) -> Rewrite:
        scale = call.query.shape[-1] ** -0.5 if call.scale is None else call.scale
        mask = call["attn_mask"]
        if call.is_causal:
            mask = torch.ones(call.query.shape[-2], call.key.shape[-2], dtype=torch.bool).tril()
        attend = by_products if call.query.dim() == 4 else _without_heads
        return Rewrite(attend, call["query"], call["key"], call["value"], mask, scale).in_float()


def _without_heads(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float) -> Tensor:
    def with_one_head(x: Tensor) -> Tensor:
        return x.reshape(-1, 1, *x.shape[1:]) if x.dim() == 3 else x

    query, key, value = map(with_one_head, (query, key, value))
    result = by_products(query, key, value, None if mask is None else with_one_head(mask), scale)
    return result.reshape(-1, *result.shape[2:])


class LayerNormInParts(FloatRespelling):
    """XNNPACK has no layer norm, so each one splits the program.

    The fix takes its means as products, and overflows where a square does in float32.
    """

    code: str = "OPS010"
    ops: Ops = ops("layer_norm")
    remedy: str = "writes it with linear layers or convolutions for the means"
    exact: bool = False
    witness = Witness(lambda x: F.layer_norm(x, (8,)), (2, 3, 8))

    def fits(self, call: Call) -> bool:
        return len(call.normalized_shape) == 1 and _is_plain(call) and call.input.dim() > 1

    def rewrite(self, call: Call) -> Rewrite:
        affine, before = (call["weight"], call["bias"], call.eps), call.producer()
        after = call.users[0] if len(call.users) == 1 else None
        if after and _permutes(before, [0, 2, 3, 1]) and _permutes(after, [0, 3, 1, 2]):
            # XNNPACK keeps an image's channels last anyway, and would carry out both permutes.
            return Rewrite(_normalized_channels, before["input"], *affine).at(after.node).in_float()
        return Rewrite(normalized, call["input"], *affine).in_float()


def _permutes(call: Call, order: list[int]) -> bool:
    return call.op in PERMUTES and permutation_of(call.node) == order


def _normalized_channels(image: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    shares = torch.full((1, image.shape[1], 1, 1), 1 / image.shape[1])
    affine = (each if each is None else each.reshape(shares.shape) for each in (weight, bias))
    return _by_means(lambda x: F.conv2d(x, shares), image, eps, *affine)


def normalized(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Compute a layer norm over the last axis, with linear layers for its means."""
    shares = torch.full((1, x.shape[-1]), 1 / x.shape[-1])
    return _by_means(lambda x: F.linear(x, shares), x, eps, weight, bias)


def _by_means(
    mean: Callable[[Tensor], Tensor], x: Tensor, eps: float, weight: Any, bias: Any
) -> Tensor:
    centred = x - mean(x)
    y = centred * (mean(centred * centred) + eps).rsqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


RESPELLINGS = (
    WholeNumber(),
    SplitAsSlices(),
    HardSigmoid(),
    NearForm(),
    AttentionInParts(),
    LayerNormInParts(),
)


def is_respelled(call: Call) -> bool:
    return any(call.op in rule.ops and rule.check(call) for rule in RESPELLINGS)


def is_respelled_once_quantized(call: Call) -> bool:
    waiting = (rule for rule in RESPELLINGS if isinstance(rule, FloatRespelling))
    return any(call.op in rule.ops and rule.fits(call) for rule in waiting)
