"""Operators that depend on which axis lies last on the device."""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.layout.demands import LAST_AXIS_OPS, MAX_RANK, SOFTMAXES
from fxmend.layout.stock.flood import on_device_last
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import QNN, QNN_FLOAT, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import IMAGE, Witness, conv
from fxmend.passes.forms.pieces import around_axis, joined, per_channel, take, with_size
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.ops import (
    CASTS,
    PERMUTES,
    RESHAPES,
    SPLITS,
    Ops,
    aten,
    call_by_name,
    family_of,
    is_elementwise,
    ops,
)
from fxmend.passes.graph.qdq import is_transparent
from fxmend.passes.graph.tensors import is_float, rank_of, tensors_in
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules import padding
from fxmend.passes.rules.sorting import with_ties_in_order


def _last_axis(call: Call) -> int:
    """The axis of the operand that lies last on the device, under the stock pass."""
    rank: int = call.input.dim()
    return 1 if on_device_last(call) and rank > 2 else rank - 1


def _is_along_last(call: Call) -> bool:
    rank, last = call.input.dim(), _last_axis(call)
    return not rank or (call.dim % rank == last and (rank <= MAX_RANK or last == rank - 1))


class NotTheLastAxis(Rule):
    """QNN's softmax, top-k and sort work along the last axis, as it lies on the device.

    A softmax becomes channels-last, so it may take axis 1 too. Beside an image operator, top-k and
    sort become channels-last whatever their axis. The CPU has no sort, and LayoutTransform knows no
    rank above 5.
    """

    code: str = "LAY009"
    ops: Ops = LAST_AXIS_OPS
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "moves the axis last, and works on the rows of a matrix"
    witness = Witness(lambda x: x.softmax(2) * 2, (1, 2, 8, 4))

    def check(self, call: Call) -> Violation | None:
        rank = call.input.dim()
        if _is_along_last(call):
            return None
        crashes = call.op in ops("sort _safe_softmax") or (rank > MAX_RANK and call.op in SOFTMAXES)
        message = f"{call.name} works along axis {call.dim % rank} of {rank}, not the device's last"
        return Violation(message, Effect.CRASH if crashes else None)

    def rewrite(self, call: Call) -> Rewrite:
        shapes = [list(tensor.shape) for tensor in tensors_in(call.result)]
        return Rewrite(_on_rows, call.node.target, shapes, **call.arguments)


def _on_rows(target: Any, shapes: list[list[int]], **arguments: Any) -> list[Tensor]:
    lines = around_axis(arguments["input"], arguments["dim"])
    turned = lines if lines.dim() == 2 else lines.transpose(1, 2)
    rows = call_by_name(
        target, {**arguments, "input": turned.reshape(-1, lines.shape[1]), "dim": -1}
    )
    results = [r.reshape(*turned.shape[:-1], -1) for r in tensors_in(rows)]
    return [
        (r if r.dim() == 2 else r.transpose(1, 2)).reshape(s)
        for r, s in zip(results, shapes, strict=True)
    ]


class QuantizedCumulativeSum(NotTheLastAxis):
    """In 8 bits, HTP's cumulative sum is right only along the axis that lies last on the device.

    The batch axis of a tensor of rank 4 is the exception.
    """

    code: str = "LAY013"
    ops: Ops = ops("cumsum")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend="qnn", activation_bits=8)
    witness = Witness(lambda x: x.cumsum(0), (3, 5))

    def check(self, call: Call) -> Violation | None:
        rank = call.input.dim()
        if not is_float(call.node) or rank < 2 or (rank, call.dim % rank) == (4, 0):
            return None
        if rank < 5 and call.input.shape[call.dim] == 1:
            return None
        message = f"cumsum works along axis {call.dim}"
        if not _is_along_last(call):
            return Violation(message)
        # fxmend's own pass may give the node either layout, unless it is a matrix.
        return Violation.precaution(message, Feature.EDGE_PASSES) if rank > 2 else None


class SoftmaxAlongChannels(NotTheLastAxis):
    """XNNPACK keeps an image channels-last in a softmax, which then runs along the channels."""

    code: str = "LAY015"
    ops: Ops = ops("softmax _softmax")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend="xnnpack")
    remedy: str = "works on the rows of a matrix"
    witness = Witness(lambda x, conv: conv(x).softmax(-1), IMAGE, conv=conv)

    def check(self, call: Call) -> Violation | None:
        if call.node in call.analysis(_channels_last_on_xnnpack) and call.dim % 4 == 3:
            return Violation("softmax takes the last axis of a channels-last tensor")
        return None


_XNNPACK_IMAGE_OPS = ops(
    "conv2d conv_transpose2d convolution max_pool2d avg_pool2d upsample_bilinear2d prelu"
)
_XNNPACK_ARITHMETIC = ops("add div maximum minimum mul sub")
_XNNPACK_KEEPS_LAYOUT = _XNNPACK_ARITHMETIC | ops(
    "abs batch_norm cat ceil clamp elu exp floor gelu hardswish hardtanh leaky_relu log neg pad"
    " relu relu6 rsqrt sigmoid silu slice softmax _softmax sqrt tanh"
)


def _channels_last_on_xnnpack(draft: Draft) -> set[Node]:
    """The layout spreads from image operators, until it meets an operand that is not of rank 4."""
    reached: set[Node] = set()
    for node in draft.operations:
        op, operands = family_of(node.target), node.all_input_nodes
        if op in _XNNPACK_ARITHMETIC and not all(map(_is_image, node.args[:2])):
            continue
        keeps = op in _XNNPACK_KEEPS_LAYOUT or is_transparent(node)
        if _is_image(node) and (op in _XNNPACK_IMAGE_OPS or (keeps and reached & set(operands))):
            reached.add(node)
    return reached


def _is_image(operand: Any) -> bool:
    return isinstance(operand, Node) and rank_of(operand) == 4


class SortedIndices(Rule):
    """QNN's top-k writes its indices as int32, into a tensor that the graph holds for int64.

    A cast or a gather reads them rightly. As an output, or in arithmetic, they are garbage.
    """

    code: str = "RED004"
    ops: Ops = ops("topk sort argsort")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "casts the indices explicitly, and puts a sort's ties in PyTorch's order"
    witness = Witness(lambda x: tuple(x.topk(2)), (3, 5))

    def check(self, call: Call) -> Violation | None:
        items = [user for user in call.users if user.node.args[1:] == (1,)]
        readers = [r for item in ([call] if call.op is aten.argsort else items) for r in item.users]
        pending = list(readers)
        for user in pending:
            if user.node.op == "output":
                message = f"the indices of {call.name} reach an output as int64"
                return Violation(message, quiet=not _is_along_last(call))
            if user.op not in CASTS and torch.int64 in (t.dtype for t in tensors_in(user.result)):
                pending += user.users
        if any(reader.op not in CASTS for reader in readers):
            return Violation.precaution(
                f"the indices of {call.name} are read as int64", Feature.TIDYING
            )
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is aten.topk:
            return call.rewritten(_topk)
        return Rewrite(_sort, call["input"], call.dim, call.descending, call.op is aten.argsort)


def _widened(indices: Tensor) -> Tensor:
    # The clamp keeps the backend from fusing the two casts into none.
    return indices.to(torch.int32).clamp(min=0).to(torch.int64)


def _topk(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    values, indices = x.topk(*arguments)
    return values, _widened(indices)


def _sort(x: Tensor, dim: int, descending: bool, indices_only: bool) -> Any:
    values, indices = x.sort(dim, descending)
    indices = with_ties_in_order(values, _widened(indices), dim)
    return indices if indices_only else (values, indices)


class NegativeSliceAxis(Rule):
    """The slice builder looks a negative axis up in the node's layout, and does not find it."""

    code: str = "LAY010"
    ops: Ops = ops("slice narrow")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "counts the axis from the front"
    witness = Witness(lambda x, conv: conv(x).narrow(-1, 1, 3), IMAGE, conv=conv)

    def check(self, call: Call) -> Violation | None:
        whole = call.result.shape == call.input.shape
        if call.dim < 0 and on_device_last(call) and not whole:
            return Violation(f"{call.name} has the axis {call.dim} on a channels-last tensor")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return call.again(dim=call.dim % call.input.dim())


class SlopesOnLastAxis(Rule):
    """QNN lays PReLU's slopes along the last axis: the channels only beside an image operator.

    XNNPACK takes PReLU only at rank 4. Neither takes slopes that depend on the inputs.
    On XNNPACK and in quantized graphs the fix is a sum, in which a zero loses its sign.
    """

    code: str = "LAY011"
    ops: Ops = ops("prelu")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend=("qnn", "xnnpack"))
    remedy: str = "multiplies the negative part by the slopes"
    witness = Witness(F.prelu, (2, 4, 5, 3), weight=(4,))

    def check(self, call: Call) -> Violation | None:
        if call.target.backend == "xnnpack":
            return (
                Violation(f"prelu reads rank {call.input.dim()}", Effect.CRASH)
                if call.input.dim() != 4
                else None
            )
        if not call.producer("weight").is_constant:
            return Violation("the slopes of prelu depend on the inputs", Effect.CRASH)
        # Before 1.3 the builder expanded the slopes along axis 1 itself.
        along_last = Scope(since="1.3").covers(call.target) and not on_device_last(call)
        if along_last and call.weight.numel() > 1 and call.input.dim() > 2:
            return Violation(
                "prelu has a slope for each channel, and its operand is not channels-last"
            )
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return call.rewritten(_sloped, QNN_FLOAT.covers(call.target))


def _sloped(chooses: bool, x: Tensor, weight: Tensor) -> Tensor:
    slopes = per_channel(weight, x.dim()) if x.dim() > 1 else weight.reshape(x.dim() * [1])
    return torch.where(x > 0, x, x * slopes) if chooses else x.relu() + x.clamp(max=0) * slopes


_CUTS = SPLITS | ops("slice narrow") | {operator.getitem}


def _is_laid_out_anew(call: Call) -> bool:
    """Whether the operand is copied into fresh blocks on its way: an input, or a real permute."""
    source, turned = call.producer(), False
    while source.op in RESHAPES | PERMUTES | _CUTS and source.node.op != "placeholder":
        turned |= source.op in PERMUTES
        source = source.producer()
    # A permute of the model's undoes the one that leaves channels-last.
    switches = on_device_last(source) != on_device_last(call)
    return source.node.op == "placeholder" or turned != switches


def _lies_as_an_input(call: Call) -> bool:
    """Whether the operand still has an input's rows in its blocks, one right after the other."""
    source = call.producer()
    while (source.op in RESHAPES or is_elementwise(source.node)) and not source.is_constant:
        source = max(source.producers, key=lambda operand: not operand.is_constant)
    packed = call.input.shape[-1] <= 4 and not call.precision.quantized
    return source.node.op == "placeholder" and not (packed or on_device_last(call))


class PadAfterLastChannel(Rule):
    """HTP stores the last axis in blocks of 32, and a pad within the last block writes nothing.

    The new places hold what the block held: zeros, the channels that a slice cut off, or, where an
    input is padded at its right and its bottom, the start of its next row.
    """

    code: str = "PAD005"
    ops: Ops = padding.CONSTANT_PADS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "concatenates a constant, in a quantized graph at the front, and reorders"
    witness = Witness(
        lambda x, conv: F.pad(conv(x), (0, 0, 0, 0, 0, 1), value=1.0), IMAGE, conv=conv
    )

    def check(self, call: Call) -> Violation | None:
        rank, source = call.input.dim(), call.producer()
        if padding.mode_of(call) != "constant" or not is_float(call.node):
            return None
        last = _last_axis(call)
        # fxmend's own pass may give the node either layout.
        for dim in (last, 1, rank - 1) if call.has(Feature.EDGE_PASSES) else (last,):
            before, after = padding.amounts_of(call).get(dim, (0, 0))
            if before or after <= 0 or after > -call.input.shape[dim] % 32:
                continue
            channels = call.input.shape[dim]
            message = f"{call.name} adds {after} places after the last of {channels} channels"
            grown = [axis for axis, pair in padding.amounts_of(call).items() if pair[1] > 0]
            if dim == last and any(rank - 3 <= a < last for a in grown) and _lies_as_an_input(call):
                return Violation(message)
            if call.value or source.op in _CUTS:
                return Violation(message, quiet=dim != last or _is_laid_out_anew(call))
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if not call.precision.quantized:
            return padding.by_cat(call)
        if padding.mode_of(call) != "constant":
            raise Declined("it does not pad with a constant")
        # In a quantized graph HTP makes a pad of such a concatenation again.
        amounts = list(padding.amounts_of(call).items())
        return Rewrite(_pad_in_front, call["input"], amounts, call.value or 0)


def _pad_in_front(x: Tensor, amounts: list[tuple[int, tuple[int, int]]], value: float) -> Tensor:
    for dim, (before, after) in amounts:
        size, filler = x.shape[dim], torch.full(with_size(x.shape, dim, 1), value, dtype=x.dtype)
        places = [place + 1 if 0 <= place < size else 0 for place in range(-before, size + after)]
        x = take(joined([filler, x], dim), dim, places)
    return x
