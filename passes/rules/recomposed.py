"""Patterns that QNN's passes take for one of its operators, without checking that they are."""

from __future__ import annotations

import torch
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import Pass
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.pieces import raised
from fxmend.passes.graph.ops import CASTS, Ops, aten, ops


def _uncast(call: Call) -> Call:
    while call.op in CASTS:
        call = call.producer()
    return call


def _squared_behind(root: Call) -> Call | None:
    """The tensor whose mean square this is the inverse root of."""
    for op in (aten.rsqrt, aten.add, aten.mean):
        if root.op is not op:
            return None
        root = root.producer()
    return root if root.op in ops("pow mul") else None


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
            if squared := _squared_behind(root):
                mean, same = root.producer().producer(), len(squared.node.all_input_nodes) == 1
                is_last = mean.get("keepdim") and mean.dim in ((-1,), (call.result.dim() - 1,))
                is_square = same and (
                    squared.exponent == 2
                    if squared.op is aten.pow
                    else squared["other"] is squared["input"]
                )
                if is_last and not (
                    is_square and _uncast(squared.producer()).node is _uncast(other).node
                ):
                    return Violation(
                        "this looks like an RMS norm, and scales another tensor than it squares"
                    )
        return None

    @staticmethod
    def fix(x: Tensor, y: Tensor) -> Tensor:
        rank = max(x.dim(), y.dim())
        return raised(x, rank) * raised(y, rank)


class Recomposed(Pass):
    preconditions: tuple[Rule, ...] = (GatedRmsNorm(),)
