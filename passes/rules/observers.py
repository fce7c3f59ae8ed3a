"""Encodings that QNN's quantizer takes from one tensor, and gives to another."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.folding import with_own_constants
from fxmend.passes.graph.ops import CONVOLUTIONS, Ops, aten, call_by_name, ops
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rewriting.rewrite import Rewrite
from fxmend.passes.rules.quantizer import by_loss, clipped_share

_UPDATES = ops("index_put index_copy")


class RangeOfNewRows(Rule):
    """The result of `index_put` gets the range of the new values, by a moving average.

    Larger values of the old tensor are clipped, and so are the sums of `accumulate`.
    """

    code: str = "QNT005"
    ops: Ops = _UPDATES
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    handled_by: Feature | None = Feature.QUANTIZER
    help: str = "Calibrate with MinMaxObserver, as `fxmend lower` does."
    witness = Witness(
        lambda x, table, at: table.index_put((at,), x.tanh()),
        (1, 6),
        lambda: torch.randn(9, 6) * 8,
        lambda: torch.tensor([4]),
    )

    def check(self, call: Call) -> Violation | None:
        if not (call.will_be_quantized and is_float(call.node)):
            return None
        new = call.producer("source" if call.op is aten.index_copy else "values")
        clipped = clipped_share(call.values(), *new.value_range())
        found = by_loss(f"{call.name} clips its result to the range of the new values", clipped)
        return None if found.quiet or new.is_constant else found


class TensorUpdatedTwice(Rule):
    """The builder of `index_put` gives the old tensor the encoding of the result.

    Where two updates read one tensor, one of them then copies codes of another scale.
    """

    code: str = "QNT008"
    ops: Ops = _UPDATES
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    remedy: str = "gives the update its own copy of the tensor"
    witness = Witness(
        lambda x, at: ((y := x.tanh()).index_put((at,), x[:2] * 4), y.index_put((at,), x[2:4])),
        (6, 8),
        lambda: torch.tensor([4, 1]),
    )

    def check(self, call: Call) -> Violation | None:
        if not (call.will_be_quantized and is_float(call.node)) or call.producer().is_constant:
            return None
        old = call["input"]
        updates = [u.node for u in call.producer().users if u.op in _UPDATES and u["input"] is old]
        if call.node in updates[1:]:
            return Violation(f"{call.name} is not the only update of its tensor")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(_on_a_copy, call.node.target, call.arguments)


def _on_a_copy(target: Any, arguments: dict[str, Any]) -> Any:
    return call_by_name(target, arguments | {"input": arguments["input"] * 1.0})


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


class Observers(RuleSet):
    preconditions: tuple[Rule, ...] = (RangeOfNewRows(), TensorUpdatedTwice(), SharedBias())
