"""Encodings that QNN's quantizer takes from one tensor, and gives to another."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import Pass
from fxmend.passes.checking.rule import QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.folding import with_own_constants
from fxmend.passes.graph.ops import CONVOLUTIONS, Ops, aten, ops
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rewriting.rewrite import Rewrite
from fxmend.passes.rules.quantizer import by_loss, clipped_share


class RangeOfNewRows(Rule):
    """The result of `index_put` gets the range of the new values, by a moving average.

    Larger values of the old tensor are clipped, and so are the sums of `accumulate`.
    """

    code: str = "QNT005"
    ops: Ops = ops("index_put index_copy")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    help: str = "Calibrate with MinMaxObserver, as `fxmend lower` does."
    witness = Witness(
        lambda x, table, at: table.index_put((at,), x.tanh()),
        (1, 6),
        lambda: torch.randn(9, 6) * 8,
        lambda: torch.tensor([4]),
    )

    def check(self, call: Call) -> Violation | None:
        if call.own_passes or not (call.will_be_quantized and is_float(call.node)):
            return None
        new = call.producer("source" if call.op is aten.index_copy else "values")
        clipped = clipped_share(call.values(), *new.value_range())
        found = by_loss(f"{call.name} clips its result to the range of the new values", clipped)
        return None if found.quiet or new.is_constant else found


class SharedBias(Rule):
    """A bias gets its scale from the convolution's input, once for all uses of the layer.

    On an input of another range, as on another level of a pyramid, it is scaled wrongly.
    """

    code: str = "QNT006"
    ops: Ops = CONVOLUTIONS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    remedy: str = "gives each use its own copy of the weights"
    witness = Witness(
        lambda x, y, w, b: (F.conv2d(x / 10, w, b), F.conv2d(y * 3, w, b)),
        *[(1, 4, 6, 6)] * 2,
        w=(2, 4, 1, 1),
        b=(2,),
    )

    def check(self, call: Call) -> Violation | None:
        if (
            not call.will_be_quantized
            or call["bias"] is None
            or not call.producer("bias").is_stored
        ):
            return None
        uses = [user for user in call.producer("bias").users if user.op in CONVOLUTIONS]
        if len(uses) < 2:
            return None
        first = min(uses, key=lambda use: use.node)
        ratio = _span(call.producer()) / max(_span(first.producer()), 1e-30)
        bias, result = call.producer("bias").values(), call.values()
        error = abs(ratio - 1) * float((bias.square().mean() / result.square().mean()).sqrt())
        return (
            by_loss("a shared bias has the scale of its first use", error) if error > 0.01 else None
        )

    def rewrite(self, call: Call) -> Rewrite:
        return with_own_constants(call)


def _span(call: Call) -> float:
    low, high = call.value_range()
    return max(high, 0) - min(low, 0)


class Observers(Pass):
    preconditions: tuple[Rule, ...] = (RangeOfNewRows(), SharedBias())
