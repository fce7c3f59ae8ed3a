"""Weights that QNN's quantizer takes for a Hadamard transform."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.ops import Ops, aten, ops
from fxmend.passes.rewriting.rewrite import Rewrite

_TOLERANCE = 1e-4


class TakenForHadamard(Rule):
    """RecomposeHadamard replaces a product whose weight is within 0.0001 of a Hadamard matrix.

    Any positive 1x1 weight is one to it, and so is a square one of tiny values, whose results are
    then wrong. The lowering ends in "Missing out variants". `fxmend lower` switches the pass off.
    """

    code: str = "QNT007"
    ops: Ops = ops("linear matmul conv2d")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend="qnn", quantized=True, since="1.5")
    handled_by: Feature | None = Feature.NO_HADAMARD
    remedy: str = "gives it a bias of zeros, at which the pass stops"
    witness = Witness(F.linear, (6, 1), weight=lambda: torch.full((1, 1), 0.7))

    def check(self, call: Call) -> Violation | None:
        if not call.will_be_quantized or call.get("bias") is not None:
            return None
        weight = call.producer("other" if call.op is aten.matmul else "weight")
        shape = tuple(weight.result.shape)
        if not weight.is_stored or not shape or shape[0] & (shape[0] - 1):
            return None
        is_convolution = call.op is aten.conv2d
        if shape != (shape[0], shape[0], *[1, 1] * is_convolution):
            return None
        if is_convolution and (call.result.shape != call.input.shape or call.groups > 1):
            return None
        if not _is_hadamard(weight.constant().reshape(shape[:2])):
            return None
        return Violation(f"the weight of {call.name} is taken for a Hadamard matrix")

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is aten.matmul:
            return Rewrite(lambda x, w: _with_bias(F.linear, x, w.T), call["input"], call["other"])
        product = F.conv2d if call.op is aten.conv2d else F.linear
        return Rewrite(_with_bias, product, call["input"], call["weight"])


def _is_hadamard(weight: Tensor) -> bool:
    # The first row tells most weights apart, before a matrix is made.
    scale = weight[0, 0].abs()
    if (weight[0] - scale).abs().max() > _TOLERANCE or not weight.any():
        return False
    pairs = [torch.tensor([[1.0, 1], [1, -1]])] * (len(weight).bit_length() - 1)
    signs = functools.reduce(torch.kron, pairs, torch.ones(1, 1))
    return bool((weight - signs * scale).abs().max() <= _TOLERANCE)


def _with_bias(product: Callable[..., Tensor], x: Tensor, weight: Tensor) -> Tensor:
    return product(x, weight, torch.zeros(len(weight), dtype=weight.dtype))
