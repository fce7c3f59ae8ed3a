"""Tensors with more axes than HTP takes."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.decompose import decomposition
from fxmend.passes.forms.folding import fold, is_compact
from fxmend.passes.forms.low_rank import lowered_rank
from fxmend.passes.graph.functional import permutation_of
from fxmend.passes.graph.ops import CASTS, PERMUTES, RESHAPES, Ops, aten, is_kept_whole, ops
from fxmend.passes.graph.qdq import is_transparent
from fxmend.passes.graph.tensors import is_float, rank_of, tensors_in
from fxmend.passes.rewriting.rewrite import Rewrite

_UP_TO_FOUR = ops(
    "argmax argmin asin atan bitwise_and bitwise_or bitwise_xor ceil cos cumsum elu floor"
    " hardsigmoid hardswish log logical_and logical_not maximum minimum neg round sign sin sort"
    " log_sigmoid softshrink sqrt tanh topk trunc"
)
_UNSHUFFLE = [0, 1, 3, 5, 2, 4]
_SIGNS = ops("sign softshrink trunc")
_LOOKUPS = ops("gather scatter embedding index_put index_add index_copy")
_ARITHMETIC = ops("add sub rsub mul div")


class RankAboveFive(Rule):
    """HTP refuses tensors with more than five axes, and with five for many operators.

    Attention windows and convex upsampling cut a tensor into six or seven. Most such operators run
    on the CPU and split the program. One that is kept whole, as matmul is, ends the lowering.
    """

    code: str = "RNK001"
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "merges the axes that travel together"
    help: str = "Reshape to at most five axes around the operator, and around inputs and outputs."
    witness = Witness(
        lambda x: x.view(1, 2, 4, 2, 4, 8).transpose(2, 3).reshape(4, 16, 8).relu(), (1, 8, 8, 8)
    )

    def check(self, call: Call) -> Violation | None:
        rank = max(rank_of(node) for node in (call.node, *call.node.all_input_nodes))
        if call.op is aten.einsum:
            # It gives each operand an axis for every letter.
            rank = max(rank, len(set(filter(str.isalpha, call.equation))))
        if rank <= (4 if call.op in _UP_TO_FOUR else 5) or is_transparent(call.node):
            return None
        message = f"{call.name} works on a tensor of rank {rank}"
        if call.op in RESHAPES:
            return self._check_reshape(call, message)
        if call.op in PERMUTES and _is_recomposed(call):
            return None
        if call.is_constant and is_compact(call):
            return None
        kept_whole = is_kept_whole(call.node) and call.op not in ops("linear stack unbind")
        # These pass validation, and then cannot be prepared.
        keeps_axis = call.op in ops("argmax argmin") and call.keepdim
        signs = call.op in _SIGNS and not (call.op is aten.trunc and call.precision.quantized)
        crashes = kept_whole or (rank == 5 and (signs or keeps_axis))
        return Violation(message, Effect.CRASH if crashes else None)

    def _check_reshape(self, call: Call, message: str) -> Violation | None:
        """A reshape to a high rank goes once its readers are mended, and reshapes in a row fuse."""
        if rank_of(call.node) <= 5 and call.producer().op in RESHAPES:
            return Violation.precaution(message, Feature.TIDYING)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if call.is_constant:
            return fold(call)
        return decomposition(call) if call.op is aten.einsum else lowered_rank(call)


def _pixel_unshuffle_like(call: Call) -> bool:
    """Whether RecomposePixelUnshuffle matches this permute. It looks at shapes alone."""
    before, users = call.producer(), call.users
    if call.input.dim() != 6 or before.op not in RESHAPES or not users or call.is_quantized:
        return False
    batch, channels, height, tall, width, wide = call.input.shape
    wanted = batch, channels * tall * wide, width, height
    spelt = all(-1 not in c.get("size", c.get("shape", (-1,))) for c in (before, *users))
    return spelt and all(u.op in RESHAPES and tuple(u.result.shape) == wanted for u in users)


def _is_recomposed(call: Call) -> bool:
    if not _pixel_unshuffle_like(call):
        return False
    changed = call.has(Feature.TIDYING) or call.target.quantized
    return _has_square_blocks(call) and permutation_of(call.node) == _UNSHUFFLE and not changed


def _has_square_blocks(call: Call) -> bool:
    batch, channels, height, tall, width, wide = call.input.shape
    image = (batch, channels, height * tall, width * wide)
    return bool(tall == wide and tuple(call.producer().input.shape) == image)


class FalsePixelUnshuffle(Rule):
    """RecomposePixelUnshuffle takes any view, permute and reshape of the right sizes for one.

    It does not look at the permutation, so space-to-depth in another channel order comes out wrong.
    """

    code: str = "RNK002"
    ops: Ops = PERMUTES
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "merges the axes that travel together"
    witness = Witness(
        lambda x: x.view(1, 3, 4, 2, 4, 2).permute(0, 3, 5, 1, 2, 4).reshape(1, 12, 4, 4),
        (1, 3, 8, 8),
    )

    def check(self, call: Call) -> Violation | None:
        if not _pixel_unshuffle_like(call) or (order := permutation_of(call.node)) == _UNSHUFFLE:
            return None
        # Axes of size 1 may stand anywhere.
        moved = [[d for d in each if call.input.shape[d] != 1] for each in (order, _UNSHUFFLE)]
        message = f"the permutation {order} is taken for a pixel unshuffle"
        return Violation(message, quiet=moved[0] == moved[1] and _has_square_blocks(call))

    def rewrite(self, call: Call) -> Rewrite:
        return lowered_rank(call)


class RankFive(Rule):
    """Some operators of rank 5 pass QNN's validation, and then cannot be prepared or executed.

    They are gathers, scatters, embeddings and writes by index, casts to int64 or from bool, and
    arithmetic that broadcasts the result of other arithmetic from a lower rank.
    """

    code: str = "RNK003"
    ops: Ops = _LOOKUPS | _ARITHMETIC | CASTS
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "merges the axes that travel together"
    witness = Witness(
        lambda x, i: x.gather(2, i), (2, 3, 4, 3, 2), i=lambda: torch.randint(4, (2, 3, 2, 3, 2))
    )

    def check(self, call: Call) -> Violation | None:
        if rank_of(call.node) != 5 or is_transparent(call.node) or call.is_constant:
            return None
        if call.op in CASTS:
            from_bool = call.input.dtype is torch.bool and not call.precision.quantized
            fails = call.result.dtype is torch.int64 or from_bool
        elif call.op in _ARITHMETIC:
            lower = [operand for operand in call.producers if rank_of(operand.node) < 5]
            computed = any(o.op in _ARITHMETIC and not o.is_constant for o in lower)
            masks = any(t.dtype is torch.bool for o in call.producers for t in tensors_in(o.result))
            fails = (computed and not call.precision.quantized) or (masks and is_float(call.node))
        else:
            fails = True
        return Violation(f"{call.name} gives a tensor of rank 5") if fails else None

    def rewrite(self, call: Call) -> Rewrite:
        return lowered_rank(call)


class LeakyAfterRankFive(Rule):
    """HTP cannot prepare a quantized leaky ReLU of a tensor that was just reshaped from rank 5."""

    code: str = "RNK004"
    ops: Ops = ops("leaky_relu")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN_QUANTIZED
    remedy: str = "chooses between the tensor and its scaled copy"
    witness = Witness(lambda x: F.leaky_relu(x.flatten(3)), (2, 3, 4, 2, 3))
    fix = staticmethod(lambda x, slope: torch.where(x > 0, x, x * slope))

    def check(self, call: Call) -> Violation | None:
        source = call.producer()
        if source.op in RESHAPES and source.input.dim() == 5 > call.input.dim():
            return Violation("leaky_relu reads a reshape from rank 5")
        return None


class Ranks(RuleSet):
    preconditions: tuple[Rule, ...] = (
        FalsePixelUnshuffle(),
        RankAboveFive(),
        RankFive(),
        LeakyAfterRankFive(),
    )
