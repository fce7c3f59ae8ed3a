"""What a q/dq graph must be like for its pairs to fold into encodings."""

from __future__ import annotations

import dataclasses
import operator

import networkx as nx
import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import QNN, QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.fold_qdq.plan import is_matched
from fxmend.passes.forms.convolving import with_explicit_padding
from fxmend.passes.forms.decompose import decomposition, leaves_of
from fxmend.passes.forms.folding import fold
from fxmend.passes.graph.draft import ASSERT_METADATA, Draft
from fxmend.passes.graph.evaluate import constants, data_operands
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import (
    IDENTITIES,
    MOVES,
    RESHAPES,
    SPLITS,
    Ops,
    is_kept_whole,
    ops,
    supported,
)
from fxmend.passes.graph.qdq import (
    DEQUANTIZE,
    QUANTIZE,
    Encoding,
    is_blockwise,
    is_dq,
    is_q,
    is_transparent,
    operand_of,
    quantized,
)
from fxmend.passes.graph.tensors import is_float, tensors_in
from fxmend.passes.rewriting.encodings import numbers_among_operands
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

# A float region of more operators than this is taken to be the user's choice, and is left in float.
_SMALL_REGION = 8


def _pair(
    x: Tensor, scale: float, zero_point: int, other: tuple[float, int] | None = None
) -> Tensor:
    codes = quantized.quantize_per_tensor(x, scale, zero_point, 0, 255, torch.uint8)
    return quantized.dequantize_per_tensor(
        codes, *(other or (scale, zero_point)), 0, 255, torch.uint8
    )


class MismatchedPair(Rule):
    """A dequantize with other parameters than its quantize reads the same codes as other values.

    The stock passes take that for a requantization, which keeps the values.
    """

    code: str = "QDQ001"
    ops: Ops = DEQUANTIZE
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    remedy: str = "makes both pairs match, with the change of scale as arithmetic between them"
    witness = Witness(lambda x: _pair(_pair(x, 0.03, 128, (0.05, 100)).relu(), 0.04, 0), (4, 8))

    def check(self, call: Call) -> Violation | None:
        read = Encoding.of(call.node)
        if is_q(call["input"]) and read.is_plain and Encoding.of(call["input"]) != read:
            return Violation("a dequantize has other parameters than its quantize")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        encodings = Encoding.of(call["input"]), Encoding.of(call.node)
        if not encodings[0].is_plain:
            raise Declined("its quantize has no single fixed scale")
        return Rewrite(_reinterpreted, operand_of(call["input"]), *encodings)


def _through(x: Tensor, encoding: Encoding) -> Tensor:
    quantize, dequantize = encoding.operators
    return dequantize(quantize(x, *encoding.arguments), *encoding.arguments)


def _reinterpreted(x: Tensor, written: Encoding, read: Encoding) -> Tensor:
    def constant(value: float) -> Tensor:
        return _through(torch.tensor([value]), written.fitted(value, value))

    rescaled = dataclasses.replace(written, scale=read.scale)
    x = _through(_through(x, written) * constant(read.scale / written.scale), rescaled)
    return _through(x + constant((written.zero_point - read.zero_point) * read.scale), read)


class TwoEncodings(Rule):
    """A tensor that is quantized in two ways has room for one encoding, and the last one wins.

    Readers of the other pair then get values that are clipped to the wrong range, or not clipped.
    """

    code: str = "QDQ002"
    ops: Ops = QUANTIZE
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    remedy: str = "quantizes it once, in the widest range, and requantizes for the others"
    exact: bool = False
    witness = Witness(
        lambda x: (
            _pair(_pair(x, 0.03, 128).abs(), 0.02, 0),
            _pair(-_pair(x, 0.002, 128), 0.002, 128),
        ),
        (4, 8),
    )

    def check(self, call: Call) -> Violation | None:
        widest = _widest_quantize(call)
        if widest is None or Encoding.of(widest) == Encoding.of(call.node):
            return None
        spans = [high - low for low, high in (Encoding.of(q).range for q in (call.node, widest))]
        return Violation(
            "one tensor is quantized with two encodings", quiet=spans[0] > 0.7 * spans[1]
        )

    def rewrite(self, call: Call) -> Rewrite:
        widest = _widest_quantize(call)
        assert widest
        return Rewrite(_after, call["input"], Encoding.of(widest), Encoding.of(call.node))


def _widest_quantize(call: Call) -> Node | None:
    quantizers = [user for user in call["input"].users if is_q(user)]
    if (
        is_dq(call["input"])
        or call.is_constant
        or not all(Encoding.of(q).is_plain for q in quantizers)
    ):
        return None
    return max(quantizers, key=lambda q: Encoding.of(q).range[1] - Encoding.of(q).range[0])


def _after(x: Tensor, first: Encoding, second: Encoding) -> Tensor:
    return second.operators[0](_through(x, first), *second.arguments)


class MoveChangesEncoding(Rule):
    """HTP's reshapes, permutes and gathers copy codes, and do not requantize them.

    With another encoding after such an operator than before it, its readers get other values.
    """

    code: str = "QDQ005"
    ops: Ops = (MOVES - IDENTITIES - SPLITS - ops("slice select narrow flip unbind")) | ops(
        "pad constant_pad_nd"
    )
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    remedy: str = "keeps the encoding, and requantizes after the operator"
    witness = Witness(
        lambda x: _pair(
            _pair(_pair(_pair(x, 0.03, 128).abs(), 0.1, 128).view(8, 4), 0.03, 100).t(), 0.03, 100
        ),
        (4, 8),
    )

    def check(self, call: Call) -> Violation | None:
        if not is_dq(call["input"]) or call.get("value") or call.is_constant:
            return None
        before = Encoding.of(call["input"])
        for after in (Encoding.of(user) for user in call.node.users if is_q(user)):
            if before.is_plain and after.is_plain and before != after:
                ends = zip(before.range, after.range, strict=True)
                slight = max(abs(a - b) for a, b in ends) < 0.1 * (after.range[1] - after.range[0])
                last = all(user.node.op == "output" for user in call.users)
                harmless = call.op not in RESHAPES or call.result.dim() < 2 or last
                return Violation(f"{call.name} changes the encoding", quiet=slight or harmless)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(_through, call.node, Encoding.of(call["input"]))


class PerChannelActivation(Rule):
    """QNN has per-channel encodings only for stored weights.

    A weight that is still quantized in the graph is mended by storing its codes. An activation gets
    one encoding that spans all its channels.
    """

    code: str = "QDQ003"
    ops: Ops = frozenset({quantized.quantize_per_channel})
    effect: Effect = Effect.CRASH
    scope: Scope = QNN_QUANTIZED
    remedy: str = "stores a weight's codes, or gives an activation one encoding"
    exact: bool = False
    witness = Witness(
        lambda x, scales, zeros: _pair(
            quantized.dequantize_per_channel(
                quantized.quantize_per_channel(x, scales, zeros, 1, -127, 127, torch.int8),
                *(scales, zeros, 1, -127, 127, torch.int8),
            ).relu(), 0.02, 0,
        ),
        (4, 3),
        scales=lambda: torch.tensor([0.02, 0.03, 0.025]),
        zeros=lambda: torch.zeros(3, dtype=torch.int64),
    )  # fmt: skip

    def check(self, call: Call) -> Violation | None:
        what = "a weight is still" if call.is_constant else "an activation is"
        return Violation(f"{what} quantized per channel in the graph")

    def rewrite(self, call: Call) -> Rewrite:
        if call.is_constant:
            return fold(call)
        dequantize = next(iter(call.node.users))
        scales, zeros = (call.at(call[name]).constant() for name in ("scales", "zero_points"))
        low, high = (((code - zeros) * scales) for code in (call.quant_min, call.quant_max))
        whole = Encoding(1.0, 0, 0, 255, torch.uint8).fitted(float(low.min()), float(high.max()))
        return Rewrite(_through, call["input"], whole).at(dequantize)


def _sides(node: Node) -> list[bool]:
    """For each float tensor that the node reads or makes, whether it is quantized."""
    if is_blockwise(node):
        return []
    sides = [False for _ in numbers_among_operands(node)]
    for operand in data_operands(node):
        if is_float(operand) and not is_blockwise(operand):
            while is_transparent(operand) and not is_dq(operand):
                operand = operand_of(operand)
            sides.append(is_dq(operand))
    items = [user for user in node.users if user.target is operator.getitem]
    for result in items or [node]:
        if is_float(result) and result.users:
            pending = list(result.users)
            for user in pending:
                pending += user.users if is_transparent(user) and not is_q(user) else ()
            sides.append(any(map(is_q, pending)))
    return sides


def float_regions(draft: Draft) -> dict[Node, int]:
    """Each operator of a q/dq graph that has a float tensor, and the size of its region."""
    constant = draft.analysis(constants)
    floats = {
        node
        for node in draft.operations
        if not is_transparent(node) and node.target is not operator.getitem and node not in constant
        if node.users and not _has_float_weights_by_design(node) and not all(_sides(node))
    }
    links = nx.Graph()
    links.add_nodes_from(floats)
    for node in floats:
        for operand in node.all_input_nodes:
            while (
                is_transparent(operand) and not is_dq(operand)
            ) or operand.target is operator.getitem:
                operand = operand_of(operand)
            if operand in floats:
                links.add_edge(node, operand)
    return {node: len(region) for region in nx.connected_components(links) for node in region}


def _has_float_weights_by_design(node: Node) -> bool:
    """The norm builders fold their running statistics into the weight and bias."""
    return "batch_norm" in str(node.target) and is_dq(operand_of(node))


_NO_PAIRS = (torch.float16, torch.bfloat16, torch.float64)


class HalfQuantized(Rule):
    """FoldQDQ folds every pair, so an operator beside one that was not annotated gets mixed types.

    QNN refuses it. An operator that is kept whole for QNN then ends the lowering. A composite one
    falls apart into operators whose tensors have no encodings.
    """

    code: str = "QDQ004"
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN_QUANTIZED
    remedy: str = "calibrates encodings for its other tensors"
    exact: bool = False
    help: str = "Annotate the region, or use `fxmend lower`, which runs it in fp16 on the NPU."
    witness = Witness(lambda x, y: _pair(_pair(x, 0.03, 128) * y, 0.05, 128), (4, 8), (4, 8))

    def check(self, call: Call) -> Violation | None:
        if (
            not call.is_quantized
            or call.node not in call.analysis(float_regions)
            or Mark.FLOAT.of(call.node)
        ):
            return None
        if not any(_sides(call.node)):
            return None
        kept_whole = is_kept_whole(call.node)
        return Violation(
            f"{call.name} has both quantized and float tensors",
            Effect.CRASH if kept_whole else None,
        )

    def rewrite(self, call: Call) -> Rewrite:
        if (size := call.analysis(float_regions).get(call.node, 0)) > _SMALL_REGION:
            raise Declined(f"it borders on {size} float operators")
        if any(t.dtype in _NO_PAIRS for t in tensors_in((call.input, call.result))):
            raise Declined("a q/dq pair would make its tensors float32")
        if call.op in ops("conv1d conv2d conv3d"):
            return with_explicit_padding(call)
        annotated = str(call.node.target) in supported("qnn_annotated")
        return call.again() if annotated or len(leaves_of(call)) == 1 else decomposition(call)


class UnmatchedCodes(Rule):
    """A quantize folds only if all that reads it dequantizes with the same encoding.

    This guards fxmend's own FoldQDQ, and makes no finding. Other codes stay explicit in the graph.
    """

    code: str = "QDQ006"
    ops: Ops = QUANTIZE
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN

    def check(self, call: Call) -> Violation | None:
        return None if is_matched(call.node) else Violation("its codes are read in another way")


class SecondEncoding(Rule):
    """A pair folds only into a tensor that is read with no other encoding, and has none yet.

    This guards fxmend's own FoldQDQ, and makes no finding. Another pair becomes a requantization.
    """

    code: str = "QDQ007"
    ops: Ops = QUANTIZE
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN

    def check(self, call: Call) -> Violation | None:
        tensor, encoding = call["input"], Encoding.of(call.node)
        if is_dq(tensor):
            fits = Encoding.of(tensor) == encoding
        else:
            readers = [user for user in tensor.users if user.target is not ASSERT_METADATA]
            fits = all(is_matched(user) and Encoding.of(user) == encoding for user in readers)
        return None if fits else Violation("its tensor has another encoding, or is read as float")
