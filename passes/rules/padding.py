"""Padding."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.pieces import joined, pad_amounts, take, take_each, with_size
from fxmend.passes.graph.bounds import is_integer
from fxmend.passes.graph.ops import Ops, ops
from fxmend.passes.graph.qdq import Encoding, is_dq
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.integers import goes_to_cpu

CONSTANT_PADS = ops("pad constant_pad_nd")
_BY_MODE = {
    "reflect": ops("reflection_pad1d reflection_pad2d reflection_pad3d"),
    "replicate": ops("replication_pad1d replication_pad2d replication_pad3d"),
}
PADS = CONSTANT_PADS | _BY_MODE["reflect"] | _BY_MODE["replicate"]


def mode_of(call: Call) -> str:
    return next(
        (m for m, some in _BY_MODE.items() if call.op in some), call.get("mode", "constant")
    )


def amounts_of(call: Call) -> dict[int, tuple[int, int]]:
    return pad_amounts(call.get("pad") or call.get("padding", ()), call.input.dim())


def behind_zero_pad(call: Call, axes: int) -> tuple[Node, list[tuple[int, int]]]:
    """The operand before a zero pad of its last axes, and the amounts. HTP merges such a pad."""
    pad, rank = call.producer(), call.input.dim()
    amounts = amounts_of(pad) if pad.op in CONSTANT_PADS else {}
    spatial = all(dim >= rank - axes and min(pair) >= 0 for dim, pair in amounts.items())
    if not amounts or not spatial or mode_of(pad) != "constant" or pad.value:
        return call["input"], [(0, 0)] * axes
    return pad["input"], [amounts.get(dim, (0, 0)) for dim in range(rank - axes, rank)]


def by_cat(call: Call) -> Rewrite:
    """A constant pad as slices, and concatenations with constants."""
    if mode_of(call) != "constant":
        raise Declined("it does not pad with a constant")
    return Rewrite(_by_cat, call["input"], list(amounts_of(call).items()), call.value or 0)


def _by_cat(x: Tensor, amounts: list[tuple[int, tuple[int, int]]], value: float) -> Tensor:
    for dim, (before, after) in amounts:
        kept = take(x, dim, range(max(0, -before), x.shape[dim] + min(0, after)))
        margins = [
            torch.full(with_size(x.shape, dim, max(0, n)), value, dtype=x.dtype)
            for n in (before, after)
        ]
        x = joined([margins[0], kept, margins[1]], dim)
    return x


def by_index(call: Call) -> Rewrite:
    """Any other pad, by letting it pad the places of each axis."""
    picks = [
        (
            dim,
            F.pad(torch.arange(float(call.input.shape[dim]))[None], pair, mode_of(call))[0]
            .long()
            .tolist(),
        )
        for dim, pair in amounts_of(call).items()
    ]
    return Rewrite(take_each, call["input"], picks)


class NegativePad(Rule):
    """The pad builder casts its amounts to unsigned integers, so a crop becomes a huge pad."""

    code: str = "PAD001"
    ops: Ops = PADS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend=("qnn", "xnnpack"))
    remedy: str = "crops with a slice"
    witness = Witness(lambda x: F.pad(x, (-1, 2, 1, -2)), (1, 3, 6, 8))

    def check(self, call: Call) -> Violation | None:
        if any(min(pair) < 0 for pair in amounts_of(call).values()):
            effect = Effect.CPU_FALLBACK if call.target.backend == "xnnpack" else None
            # An amount after the axis wraps around to the right size.
            harmless = effect is None and all(pair[0] >= 0 for pair in amounts_of(call).values())
            return Violation(f"{call.name} crops, with a negative amount", effect, harmless)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if mode_of(call) != "constant":
            return by_index(call)
        return Rewrite(_crop_then_pad, call["input"], call.pad, call.value or 0)


def _crop_then_pad(x: Tensor, pad: Sequence[int], value: float) -> Tensor:
    crops = pad_amounts([min(0, amount) for amount in pad], x.dim())
    x = _by_cat(x, list(crops.items()), value)
    return F.pad(x, [max(0, amount) for amount in pad], value=value) if max(pad) > 0 else x


class PadWithoutBuilder(Rule):
    """QNN has no replicate or circular pad.

    A replicate pad becomes an `index` whose last entry is None, which the builder takes for a
    tensor. A circular pad fills an empty tensor, on the CPU. A 3-D reflection needs a batch axis.
    """

    code: str = "PAD002"
    ops: Ops = PADS
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "picks the border with one index_select for each axis"
    witness = Witness(lambda x: F.pad(x, (1, 1, 1, 1), "replicate"), (1, 3, 6, 8))

    def check(self, call: Call) -> Violation | None:
        mode = mode_of(call)
        if mode == "circular":
            # It is built by writes to views, which PT2E loses.
            effect = None if call.precision.quantized else Effect.CPU_FALLBACK
            return Violation("QNN has no builder for a circular pad", effect)
        if mode == "replicate":
            one_axis = len(call.get("pad") or call.padding) == 2
            # It is a gather, which HTP cannot prepare for one place.
            works = one_axis and call.result.shape[-1] != 1
            effect = Effect.CPU_FALLBACK if works else None
            return Violation("QNN has no builder for a replicate pad", effect, quiet=works)
        if mode == "reflect" and len(call.get("pad") or call.padding) == 6 > call.input.dim() + 1:
            return Violation("a 3-D reflection pad has no batch axis")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if mode_of(call) == "constant":
            return by_cat(call)
        return by_index(call)


class OmittedPadValue(Rule):
    """Export leaves out a pad value of integer 0, and the pad builder reads it all the same."""

    code: str = "PAD003"
    ops: Ops = ops("constant_pad_nd")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "spells the value out"
    witness = Witness(lambda x: torch.constant_pad_nd(x, (1, 1)), (3, 5))
    fix = staticmethod(lambda x, pad, value: F.pad(x, pad, value=float(value)))

    def check(self, call: Call) -> Violation | None:
        return Violation("constant_pad_nd omits its value") if call.omits("value") else None


class PadValueOutOfRange(Rule):
    """QNN's Pad keeps its input's encoding, so a value outside the input's range is clipped."""

    code: str = "PAD004"
    ops: Ops = CONSTANT_PADS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    remedy: str = "concatenates a constant"
    witness = Witness(lambda x: F.pad(x.sigmoid(), (1, 1, 2, 2), value=-2.0), (1, 4, 5, 7))

    def check(self, call: Call) -> Violation | None:
        if not call.value or not is_float(call.node) or not amounts_of(call):
            return None
        if is_dq(call["input"]):
            low, high = Encoding.of(call["input"]).range
        elif call.will_be_quantized:
            low, high = call.producer().value_range()
        else:
            return None
        if clipped := call.value - min(max(call.value, min(low, 0)), max(high, 0)):
            # Less than this is lost to rounding in any form.
            slight = abs(clipped) <= (high - low) / 2 ** (call.precision.activation_bits or 8)
            return Violation(
                f"the pad value {call.value:g} is outside [{low:.3g}, {high:.3g}]", quiet=slight
            )
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return by_cat(call)


class PaddedIntegers(Rule):
    """HTP pads no integers, as shifted token numbers and running counts ask of it."""

    code: str = "PAD006"
    ops: Ops = CONSTANT_PADS
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "concatenates a constant"
    witness = Witness(lambda ids: F.pad(ids, (1, 0), value=2) + 1, lambda: torch.randint(9, (3, 5)))

    def check(self, call: Call) -> Violation | None:
        if not is_integer(call.node) or mode_of(call) != "constant" or not amounts_of(call):
            return None
        return None if call.is_constant or goes_to_cpu(call) else Violation("integers are padded")

    def rewrite(self, call: Call) -> Rewrite:
        return by_cat(call)


class Padding(RuleSet):
    preconditions: tuple[Rule, ...] = (
        NegativePad(),
        PadWithoutBuilder(),
        PadValueOutOfRange(),
        OmittedPadValue(),
        PaddedIntegers(),
    )
