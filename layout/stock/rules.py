"""What the stock LayoutTransform assumes, with fixes that get a graph through it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.layout.demands import laid_out_operands
from fxmend.layout.stock.flood import RANK_EXPANDING, flood, on_device_last
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import QNN, QNN_FLOAT, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import IMAGE, Witness, conv
from fxmend.passes.forms.folding import with_operands, with_own_constants
from fxmend.passes.forms.low_rank import repeat
from fxmend.passes.forms.pieces import fenced, raised, triangle
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.ops import PERMUTES, Ops, aten, is_elementwise, ops
from fxmend.passes.graph.qdq import is_qdq, is_transparent, readers_of
from fxmend.passes.graph.tensors import rank_of, tensors_of
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.quantizer import stack_by_cat

# The pass takes two Python frames for each node, of the thousand that there are.
_DEEPEST, _FENCE_EVERY = 470, 150


class _LayoutRule(Rule):
    effect: Effect = Effect.CRASH
    scope: Scope = QNN


class ReductionDropsAxis(_LayoutRule):
    """LayoutTransform checks `keepdim` for every reduction but `amin`.

    It then permutes the operand by the result's rank, and raises "permute(sparse_coo): number of
    dimensions in the tensor input does not match". No sparse tensor is involved.
    """

    code: str = "LAY001"
    ops: Ops = ops("amin")
    remedy: str = "keeps the axis, and drops it with a reshape"
    witness = Witness(lambda x, conv: conv(x).amin(1), IMAGE, conv=conv)

    def check(self, call: Call) -> Violation | None:
        if on_device_last(call) and not call.keepdim and call.input.dim() > 1:
            return Violation(
                "amin takes a channels-last tensor from rank"
                f" {call.input.dim()} to {call.result.dim()}"
            )
        return None

    @staticmethod
    def fix(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
        return x.amin(dim, True).reshape(x.amin(dim, keepdim).shape)


class StackAddsAxis(_LayoutRule):
    """ExecuTorch 1.0 holds `stack` for layout-agnostic, though it changes the rank.

    So do builds from source on the way to 1.1.
    """

    code: str = "LAY002"
    ops: Ops = ops("stack")
    scope: Scope = Scope(backend="qnn", until="1.1")
    remedy: str = "concatenates unsqueezed operands"
    witness = Witness(lambda x, conv: torch.stack([y := conv(x), -y]), IMAGE, conv=conv)
    fix = staticmethod(stack_by_cat)

    def check(self, call: Call) -> Violation | None:
        if any(map(_is_fed_channels_last, (call, *call.users))):
            return Violation(f"stack takes channels-last tensors to rank {call.result.dim()}")
        return None


def _is_fed_channels_last(call: Call) -> bool:
    return on_device_last(call) or any(map(on_device_last, call.producers))


class Repeat(_LayoutRule):
    """The repeat builder neither raises its operand's rank, nor lays its counts out.

    QNN refuses it then. Where a channels-last tensor gains an axis, LayoutTransform fails.
    """

    code: str = "LAY003"
    ops: Ops = ops("repeat tile")
    remedy: str = "expands between reshapes"
    witness = Witness(lambda x, conv: conv(x).repeat(2, 1, 1, 1, 1), IMAGE, conv=conv)

    def check(self, call: Call) -> Violation | None:
        last, rank = on_device_last(call), call.result.dim()
        if rank != call.input.dim():
            effect = None if last and call.input.dim() > 1 else Effect.CPU_FALLBACK
            return Violation(
                f"{call.name} takes a tensor from rank {call.input.dim()} to {rank}", effect
            )
        counts = [new // old for old, new in zip(call.input.shape, call.result.shape, strict=True)]
        if last and len(set(counts[1:])) > 1:
            return Violation(
                f"{call.name} has the counts {counts} on a channels-last tensor",
                Effect.CPU_FALLBACK,
            )
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(repeat, call["input"], list(call.result.shape))


class LowerRankOperand(_LayoutRule):
    """LayoutTransform permutes all operands of a node alike, and only + - * / equalize ranks.

    For `maximum`, `where`, `masked_fill` or a comparison, a lower-rank operand raises an error. A
    vector is not permuted at all, and then lies along the channels.
    """

    code: str = "LAY004"
    remedy: str = "raises the operand's rank"
    witness = Witness(
        lambda x, conv, floor: torch.maximum(conv(x), floor), IMAGE, conv=conv, floor=(4, 1, 1)
    )

    def check(self, call: Call) -> Violation | None:
        if (
            len(call.node.all_input_nodes) < 2
            or call.op in RANK_EXPANDING
            or not is_elementwise(call.node)
        ):
            return None
        rank = call.result.dim()
        lower = [
            t
            for a in call.node.all_input_nodes
            for t in tensors_of(a)
            if 0 < t.dim() < rank and tuple(t.shape) != (1,)
        ]
        if not lower or rank < 3 or is_qdq(call.node):
            return None
        message = f"{call.name} broadcasts rank {lower[0].dim()} over a channels-last tensor"
        if not on_device_last(call):
            # fxmend's own pass may then run it in either layout.
            return Violation.precaution(message, Feature.EDGE_PASSES)
        if any(tensor.dim() > 1 for tensor in lower):
            return Violation(message)
        # HTP does not check how the operands of a comparison broadcast.
        fits = lower[0].shape[0] == call.result.shape[1] or call.op in ops("gt ge lt le eq ne")
        return Violation(message, Effect.WRONG_RESULT if fits else Effect.CPU_FALLBACK)

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(
            _with_equal_ranks,
            call.node.target,
            call.result.dim(),
            *call.node.args,
            **call.node.kwargs,
        )


def _with_equal_ranks(target: Any, rank: int, *args: Any, **kwargs: Any) -> Tensor:
    return target(
        *(raised(a, rank) if isinstance(a, Tensor) and a.dim() else a for a in args), **kwargs
    )


class TriangleMask(_LayoutRule):
    """`tril` and `triu` become a `where` with a mask of rank 2, which cannot be permuted."""

    code: str = "LAY014"
    ops: Ops = ops("tril triu")
    remedy: str = "stores a mask of the operand's rank"
    witness = Witness(lambda x, conv: conv(x).triu(1), IMAGE, conv=conv)

    def check(self, call: Call) -> Violation | None:
        if on_device_last(call) and call.input.dim() > 2:
            return Violation(f"{call.name} reads a channels-last tensor")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return call.rewritten(triangle, getattr(torch, call.name))


class TransposedProduct(_LayoutRule):
    """LayoutTransform holds `bmm` for layout-agnostic, and so transposes both its operands.

    With square matrices the shapes still fit, and the result is wrong.
    """

    code: str = "LAY005"
    ops: Ops = ops("bmm")
    effect: Effect = Effect.WRONG_RESULT
    remedy: str = "uses matmul, which keeps PyTorch's layout"
    witness = Witness(lambda x, y: torch.bmm(x.softmax(1), y), (1, 6, 6), (1, 6, 6))
    fix = staticmethod(torch.matmul)

    def check(self, call: Call) -> Violation | None:
        if not on_device_last(call):
            return None
        square = len({*call.input.shape[1:], *call.mat2.shape[1:]}) == 1
        return Violation(
            "bmm reads channels-last matrices", None if square else Effect.CPU_FALLBACK
        )


class OperandTwice(_LayoutRule):
    """LayoutTransform permutes a channels-last tensor once for each place where a node reads it."""

    code: str = "LAY006"
    effect: Effect = Effect.WRONG_RESULT
    remedy: str = "reads the tensor through a reshape"
    witness = Witness(lambda x, conv: torch.stack([y := conv(x), y], 2), IMAGE, conv=conv)

    def check(self, call: Call) -> Violation | None:
        if (doubled := _doubled(call)) and not on_device_last(call):
            # Attention scales each operand first, and a permute of axes of size 1 moves nothing.
            moves = any(1 < (t := node.meta["val"]).shape[-1] < t[0].numel() for node in doubled)
            quiet = call.op is aten.scaled_dot_product_attention or not moves
            return Violation(f"{call.name} reads one channels-last tensor twice", quiet=quiet)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        operands = call.node.all_input_nodes
        return with_operands(
            call, fenced, [call.source_of(a).node in _doubled(call) for a in operands]
        )


def _doubled(call: Call) -> set[Node]:
    reads: list[Node] = []
    torch.fx.node.map_arg(call.node.args, lambda a: reads.append(call.source_of(a).node))
    twice = {node for node in reads if reads.count(node) > 1} if len(reads) > 1 else set()
    return {node for node in twice if rank_of(node) > 2 and on_device_last(call.at(node))}


class ConstantInBothLayouts(_LayoutRule):
    """A builder lays a constant out for its first reader, and hands that copy to all the others."""

    code: str = "LAY007"
    effect: Effect = Effect.WRONG_RESULT
    remedy: str = "gives each layout its own copy"
    witness = Witness(
        lambda x, conv, w: (conv(x) + w, w.flatten(2) * x.mean(dim=(2, 3), keepdim=True)[:, :1, 0]),
        IMAGE,
        conv=conv,
        w=(1, 4, 5, 7),
    )

    def check(self, call: Call) -> Violation | None:
        for operand in map(call.source_of, laid_out_operands(call.node)):
            if not operand.is_stored or is_transparent(call.node):
                continue
            if _reads_last(call, operand) and not operand.once(_is_always_read_last):
                return Violation(
                    f"{call.name} reads a constant channels-last, and another operator does not"
                )
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return with_own_constants(call)


def _reads_last(reader: Call, constant: Call) -> bool:
    return on_device_last(reader) and rank_of(reader.node) == rank_of(constant.node)


def _is_always_read_last(constant: Call) -> bool:
    return all(_reads_last(user, constant) for user in constant.users)


class DeepChain(_LayoutRule):
    """LayoutTransform recurses along channels-last operators, and Python's stack ends near 500."""

    code: str = "LAY008"
    remedy: str = "breaks the chain with a reshape every 150 operators"
    witness = Witness(
        lambda x, conv: functools.reduce(lambda y, _: (-y).abs(), range(260), conv(x)),
        IMAGE,
        conv=conv,
    )

    def check(self, call: Call) -> Violation | None:
        deepest = call.analysis(_deepest)
        if deepest <= _DEEPEST or call.node not in call.analysis(_fences):
            return None
        return Violation(f"a chain of {deepest} channels-last operators runs through {call.name}")

    def rewrite(self, call: Call) -> Rewrite:
        if call.has(Feature.EDGE_PASSES):
            raise Declined("fxmend's own LayoutTransform does not recurse")
        return Rewrite(fenced, call.node)


def _deepest(draft: Draft) -> int:
    if len(draft.graph.nodes) < _DEEPEST / 2:
        return 0
    return max(draft.analysis(flood).depth.values(), default=0)


def _fences(draft: Draft) -> set[Node]:
    """The channels-last tensors alive at every so many operators, so that no path is left."""
    marked = draft.analysis(flood).channels_last
    block = {
        node: i // _FENCE_EVERY for i, node in enumerate(n for n in draft.operations if n in marked)
    }
    crossing = (
        n for n in block if any(block.get(reader, block[n]) != block[n] for reader in readers_of(n))
    )
    return {node for node in crossing if isinstance(node.meta["val"], Tensor)}


class OutputsOutOfOrder(_LayoutRule):
    """A delegate's outputs are bound in the order in which its graph makes them.

    FuseConsecutiveTranspose puts a fused permute right after its operand. If that is an output, and
    moves ahead of another one, the two change places.
    """

    code: str = "LAY012"
    ops: Ops = PERMUTES
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_FLOAT
    remedy: str = "returns the tensor through a reshape"
    witness = Witness(lambda x: (x.relu(), x.t().contiguous().t()), (3, 5))

    def check(self, call: Call) -> Violation | None:
        if all(user.node.op != "output" for user in call.users):
            return None
        source, fused, first = call, 0, call.node
        while source.op in PERMUTES:
            source, fused, first = source.producer(), fused + 1, source.node
        # The permute that leaves channels-last is fused only with the first of its readers.
        readers = [user.node for user in source.users if not on_device_last(user)]
        leaves = on_device_last(source) and rank_of(source.node) > 2 and min(readers) is first
        results = [r.node for r in call.at(call.draft.output).producers]
        earlier = [r for r in results if r.op == "call_function" and source.node < r < call.node]
        if (fused + leaves > 1 and earlier) or (leaves and source.node in results):
            return Violation("permutes in a row lead to an output, after another output is made")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(fenced, call.node)
