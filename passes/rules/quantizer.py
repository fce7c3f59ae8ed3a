"""What PT2E and the backends' quantizers make of a float graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.convolving import with_explicit_padding
from fxmend.passes.forms.decompose import decomposition, leaves_of
from fxmend.passes.forms.pieces import around_axis, joined, take
from fxmend.passes.graph.functional import Write
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import (
    CASTS,
    CONVOLUTIONS,
    IDENTITIES,
    MOVES,
    SPLITS,
    Ops,
    aten,
    ops,
    supported,
)
from fxmend.passes.graph.qdq import is_transparent
from fxmend.passes.graph.tensors import is_float, tensors_in
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.hadamard import TakenForHadamard

QUANTIZED = Scope(quantized=True)
# Relative errors: one well above the noise of 8 bits, and one of -15 dB.
_VISIBLE, _WRONG = 0.05, 0.18
_PIECE_WRITES = ops("slice_scatter select_scatter")


def by_cat(call: Call) -> Rewrite:
    """A stack, or a write to a slice, as a concatenation."""
    if call.op is aten.stack:
        return Rewrite(stack_by_cat, call["tensors"], call.dim)
    size = call.input.shape[call.dim]
    if call.op is aten.select_scatter:
        places = [call.index % size]
    else:
        places = list(range(size)[call.start : call.end : call.step])
    return Rewrite(_written_by_cat, call["input"], call["src"], call.dim % call.input.dim(), places)


def stack_by_cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return joined([tensor.unsqueeze(dim) for tensor in tensors], dim)


def _written_by_cat(x: Tensor, piece: Tensor, dim: int, places: list[int]) -> Tensor:
    size = x.shape[dim]
    piece = piece if piece.dim() == x.dim() else piece.unsqueeze(dim)
    if places != list(range(places[0], places[-1] + 1)):
        written = {place: size + rank for rank, place in enumerate(places)}
        order = [written.get(place, place) for place in range(size)]
        return take(joined([x, piece], dim), dim, order)
    kept = x.narrow(dim, 0, places[0]), x.narrow(dim, places[-1] + 1, size - places[-1] - 1)
    return joined([kept[0], piece, kept[1]], dim)


class LostWrite(Rule):
    """PT2E puts a q/dq pair after a view, which copies it, so a write to the view is lost.

    `y[..., :2] = y[..., :2].sigmoid()` leaves `y` as it was.
    """

    code: str = "QNT001"
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QUANTIZED
    remedy: str = "builds the new tensor out of place"
    witness = Witness(
        lambda x, linear: _with_first_two_squashed(linear(x)),
        (5, 6),
        linear=lambda: nn.Linear(6, 8),
    )

    def check(self, call: Call) -> Violation | None:
        if call.write is not Write.VIEW or not call.will_be_quantized or not is_float(call.node):
            return None
        # XNNPACK's quantizer follows views only from the operators that it annotates.
        base = call.producer()
        while base.op in MOVES:
            base = base.producer()
        annotated = base.op in CONVOLUTIONS | ops("linear add mul cat relu")
        quiet = call.target.backend != "qnn" and not annotated
        return Violation("a view is written to in place", quiet=quiet)

    def rewrite(self, call: Call) -> Rewrite:
        return by_cat(call) if call.op in _PIECE_WRITES else call.again()


def _with_first_two_squashed(y: Tensor) -> Tensor:
    y[..., :2] = y[..., :2].sigmoid() + 2
    return y


def clipped_share(values: Tensor, low: float, high: float) -> float:
    """The relative error of values in an encoding of this range."""
    lost = values - values.clamp(min(low, 0), max(high, 0))
    return float(lost.norm() / values.norm().clamp_min(1e-9))


def by_loss(message: str, error: float) -> Violation:
    """A relative error is a wrong result, a risk to the precision, or within rounding."""
    effect = Effect.PRECISION_RISK if _VISIBLE <= error < _WRONG else Effect.WRONG_RESULT
    return Violation(f"{message}, an error of {error:.0%}", effect, quiet=error < _VISIBLE)


class SharedObserver(Rule):
    """The operands of a stack, or of a write to a slice, share one moving-average observer.

    The first one that it sees sets the range, and larger ones are clipped to it.
    """

    code: str = "QNT002"
    ops: Ops = _PIECE_WRITES | ops("stack")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    remedy: str = "concatenates, which has an observer for each operand"
    witness = Witness(lambda x: torch.stack([x.tanh(), x * 6]), (5, 8))

    def check(self, call: Call) -> Violation | None:
        if not call.will_be_quantized or not is_float(call.node):
            return None
        operands = sorted(call.producers, key=lambda operand: operand.node)
        values = torch.cat([operand.values() for operand in operands])
        clipped = clipped_share(values, *operands[0].value_range())
        if clipped < 0.01:
            return None
        return by_loss(f"{call.name} clips its operands to the range of the first", clipped)

    def rewrite(self, call: Call) -> Rewrite:
        return by_cat(call)


class ObservedIntegers(Rule):
    """Some annotators observe an operand without asking whether it is float.

    Quantizing then fails with "Expecting input to have dtype torch.float32". The fix says the same
    with operators that leave integers alone.
    """

    code: str = "QNT003"
    ops: Ops = SPLITS | _PIECE_WRITES | ops("argmax argmin max min cat stack unbind")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN_QUANTIZED
    remedy: str = "uses operators whose integers the quantizer leaves alone"
    witness = Witness(
        lambda x, ids: x * ids.argmax(-1, True), (2, 5), lambda: torch.randperm(10).view(2, 5)
    )

    def check(self, call: Call) -> Violation | None:
        if call.op in ops("max min") and "dim" not in call:
            return None
        if call.node.target is aten.concatenate.default or not call.will_be_quantized:
            return None
        if not any(map(is_float, call.node.all_input_nodes)):
            return Violation(f"the quantizer observes the integers that {call.name} reads")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if call.op in _PIECE_WRITES | {aten.stack}:
            return by_cat(call)
        if call.op is aten.cat:
            return call.rewritten(torch.concatenate)
        if call.op in SPLITS | {aten.unbind}:
            return Rewrite(
                _by_slices, call["input"], call.dim, [list(piece.shape) for piece in call.result]
            )
        if call.op in ops("max min"):
            raise Declined("RED001 mends it first")
        return call.rewritten(_first_extreme, torch.amax if call.op is aten.argmax else torch.amin)


def _by_slices(x: Tensor, dim: int, shapes: list[list[int]]) -> list[Tensor]:
    dim %= x.dim()
    sizes = [shape[dim] if len(shape) == x.dim() else 1 for shape in shapes]
    starts = itertools.accumulate(sizes, initial=0)
    return [
        x.narrow(dim, at, size).reshape(shape)
        for at, size, shape in zip(starts, sizes, shapes, strict=False)
    ]


def _first_extreme(extreme: Any, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    shape = x.argmax(dim, keepdim).shape
    lines = around_axis(x.reshape(-1) if dim is None else x, dim or 0)
    size = lines.shape[1]
    countdown = torch.arange(size, 0, -1, dtype=torch.int32).reshape(
        1, size, *[1] * (lines.dim() - 2)
    )
    hits = torch.where(lines == extreme(lines, 1, True), countdown, torch.zeros_like(countdown))
    return (size - hits.amax(1)).reshape(shape).to(torch.int64)


# Annotated spellings of operators that have no decomposition, or one that is not annotated.
_RESPELT: dict[Any, Callable[..., Tensor]] = {
    aten.relu6: lambda x: F.hardtanh(x, 0.0, 6.0),
    aten.constant_pad_nd: lambda x, pad, value: F.pad(x, pad, value=float(value)),
    aten._log_softmax: lambda x, dim, _half_to_float: x.log_softmax(dim),
    aten.true_divide: torch.div,
}
# The quantizer's own passes turn these into annotated operators first.
_PREPARED = IDENTITIES | ops(
    "acos acosh addmm as_strided asinh atan2 atanh cdist cosh diagonal div einsum empty expm1 fill"
    " glu leaky_relu linalg_vector_norm log10 log1p log2"
    " masked_fill max_pool3d pdist pow reciprocal"
    " remainder roll rsub select_scatter silu sinh tan threshold"
    " triu trunc var where eq ne lt le gt"
    " ge add mul sub"
)


class NotAnnotated(Rule):
    """QNN's quantizer knows operators by their exact spelling, and silently skips the others.

    `conv1d` with `padding="same"`, `sub_` or an LSTM stay in float. Beside quantized operators, QNN
    may refuse them too, and they run on the CPU.
    """

    code: str = "QNT004"
    effect: Effect = Effect.STAYS_FLOAT
    scope: Scope = QNN_QUANTIZED
    remedy: str = "spells it in operators that the quantizer knows"
    help: str = "Annotate the operator yourself, or use `fxmend lower`, which gives it encodings."
    witness = Witness(lambda x, w: F.conv1d(x, w, padding="same"), (1, 2, 9), w=(4, 2, 3))

    def check(self, call: Call) -> Violation | None:
        if (
            not call.will_be_quantized
            or is_transparent(call.node)
            or call.is_constant
            or Mark.FLOAT.of(call.node)
        ):
            return None
        if not any(tensor.is_floating_point() for tensor in tensors_in(call.result)):
            return None
        annotated = supported("qnn_annotated")
        name = str(call.node.target)
        if call.write is Write.WHOLE and name in annotated:
            in_place = name.replace(f".{call.name}.", f".{call.name}_.")
            if in_place not in annotated:
                return Violation(f"the quantizer does not annotate {call.name}_, in place")
        if name in annotated or call.op in _PREPARED:
            return None
        return Violation(
            f"the quantizer does not annotate {name}", quiet=_takes_neighbours_encodings(call)
        )

    def rewrite(self, call: Call) -> Rewrite:
        if call.write:
            return call.again()
        if call.op in _RESPELT:
            return call.rewritten(_RESPELT[call.op])
        if call.op in ops("conv1d conv2d conv3d"):
            return with_explicit_padding(call)
        if call.op in CASTS:
            return Rewrite(Tensor.to, call["input"], call.result.dtype)
        if call.op is aten.copy:
            return Rewrite(Tensor.expand, call["src"], list(call.result.shape))
        if leaves_of(call) == {str(call.node.target)}:
            raise Declined("it has no other spelling")
        return decomposition(call)


def _takes_neighbours_encodings(call: Call) -> bool:
    """One Edge operator between two annotated ones needs no annotation of its own."""
    neighbours = [*call.producers, *call.users]
    annotated = all(str(near.node.target) in supported("qnn_annotated") for near in neighbours)
    return annotated and len(leaves_of(call)) == 1


class DiagonalOfInnerAxes(Rule):
    """The quantizer moves a diagonal's axes to the end, and then takes a view that they forbid."""

    code: str = "QNT009"
    ops: Ops = ops("diagonal")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN_QUANTIZED
    remedy: str = "takes the diagonal of a copy whose last axes are those two"
    witness = Witness(lambda x: x.relu().diagonal(0, 0, 2), (3, 4, 5))

    def check(self, call: Call) -> Violation | None:
        first, second = (dim % call.input.dim() for dim in (call.dim1, call.dim2))
        planes = call.input.movedim((first, second), (-2, -1))
        (rows, columns), (row_step, column_step) = planes.shape[-2:], planes.stride()[-2:]
        if not call.will_be_quantized or 1 in (rows, columns) or row_step == columns * column_step:
            return None
        return Violation(f"the axes {first} and {second} of diagonal do not follow each other")

    @staticmethod
    def fix(x: Tensor, offset: int, first: int, second: int) -> Tensor:
        planes = x.movedim((first, second), (-2, -1))
        return planes.flatten().reshape(planes.shape).diagonal(offset, -2, -1)


class Quantizer(RuleSet):
    preconditions: tuple[Rule, ...] = (
        LostWrite(),
        SharedObserver(),
        ObservedIntegers(),
        TakenForHadamard(),
        DiagonalOfInnerAxes(),
    )


class Annotation(RuleSet):
    """The last resort for an operator in a graph to be quantized, after its own rules."""

    preconditions: tuple[Rule, ...] = (NotAnnotated(),)
