"""Patterns that QNN's passes take for one of its operators, without checking that they are."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.pieces import raised
from fxmend.passes.graph.ops import CASTS, Ops, aten, ops
from fxmend.passes.graph.tensors import is_static
from fxmend.passes.rewriting.rewrite import Rewrite


def _uncast(call: Call) -> Call:
    while call.op in CASTS:
        call = call.producer()
    return call


def _is_same(first: Node, second: Node) -> bool:
    """A layer norm that is written out may compute `x - mean` twice."""
    return (first.target, first.args, first.kwargs) == (second.target, second.args, second.kwargs)


def _squared_behind(root: Call) -> Call | None:
    """The tensor whose mean square this is the inverse root of."""
    for op in (aten.rsqrt, aten.add, aten.mean):
        if root.op is not op:
            return None
        root = root.producer()
    return root if root.op in ops("pow mul") else None


class _Lookalike(NamedTuple):
    x: Call
    gain: Call
    eps: Any
    is_one: bool


def _taken_for_rms_norm(call: Call) -> _Lookalike | None:
    """What RecomposeRmsNorm would fuse, where `call` is the product with the gain."""
    operands = sorted(call.producers, key=lambda operand: operand.node.op != "placeholder")
    if len(operands) != 2 or operands[0].node.op != "placeholder":
        return None
    gain, scaled = operands[0], _uncast(operands[1])
    if (
        scaled.op is not aten.mul
        or call.result.dim() < 2
        or gain.result.shape != call.result.shape[-1:]
    ):
        return None
    for root, other in zip(scaled.producers, scaled.producers[::-1], strict=True):
        if not (squared := _squared_behind(root)):
            continue
        mean, x = root.producer().producer(), squared.producer()
        if mean.get("keepdim") and mean.dim in ((-1,), (call.result.dim() - 1,)):
            is_square = len(squared.node.all_input_nodes) == 1 and (
                squared.exponent == 2
                if squared.op is aten.pow
                else squared["other"] is squared["input"]
            )
            is_one = is_square and _is_same(_uncast(x).node, _uncast(other).node)
            return _Lookalike(x, gain, root.producer()["other"], is_one)
    return None


class GatedRmsNorm(Rule):
    """RecomposeRmsNorm does not check that what is scaled is what was squared, nor the power.

    It takes `gain * (y * rsqrt(mean(x ** p) + eps))` for the RMS norm of `x`.
    """

    code: str = "NRM007"
    ops: Ops = ops("mul")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "gives the gain its operand's rank, which the pass leaves alone"
    witness = Witness(
        lambda x, z, gain: gain * (x * z * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5)),
        *[(1, 3, 12)] * 2,
        gain=(12,),
    )

    def check(self, call: Call) -> Violation | None:
        found = _taken_for_rms_norm(call)
        if not found or found.is_one:
            return None
        return Violation("this looks like an RMS norm, and scales another tensor than it squares")

    @staticmethod
    def fix(x: Tensor, y: Tensor) -> Tensor:
        rank = max(x.dim(), y.dim())
        return raised(x, rank) * raised(y, rank)


class TallRmsNorm(Rule):
    """HTP's RMS norm gives garbage where the third axis from the end is longer than 8.

    The norms of queries and keys have that shape from 9 tokens on. Sixteen-bit integers are spared,
    and so are some shapes with 16 tokens or more and over 8 heads.
    """

    code: str = "NRM008"
    ops: Ops = ops("rms_norm mul")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "normalizes the tensor as a matrix of rows"
    witness = Witness(lambda x, gain: F.rms_norm(x, (16,), gain), (1, 12, 4, 16), gain=(16,))

    def check(self, call: Call) -> Violation | None:
        result = call.result
        if not (isinstance(result, Tensor) and result.dim() in (3, 4) and is_static(result)):
            return None
        height, width = result.shape[-3:-1]
        if height <= 8 or call.is_constant:
            return None
        if call.op is aten.rms_norm:
            is_norm = len(call.normalized_shape) == 1
        else:
            is_norm = bool((found := _taken_for_rms_norm(call)) and found.is_one)
        is_spared = call.precision.activation_bits == 16
        quiet = is_spared or (height >= 16 and width > 8)
        return (
            Violation(f"an RMS norm reads {list(result.shape)}", quiet=quiet) if is_norm else None
        )

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is not aten.rms_norm and (found := _taken_for_rms_norm(call)):
            return Rewrite(_by_rows, found.x.node, found.gain.node, found.eps)
        return Rewrite(_by_rows, call["input"], call["weight"], call["eps"])


def _by_rows(x: Tensor, gain: Tensor | None, eps: float | None) -> Tensor:
    return F.rms_norm(x.reshape(-1, x.shape[-1]), x.shape[-1:], gain, eps).reshape(x.shape)


class Recomposed(RuleSet):
    preconditions: tuple[Rule, ...] = (GatedRmsNorm(), TallRmsNorm())
