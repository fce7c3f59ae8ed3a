"""Attention masks, whose minus infinity HTP does not have."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.damage import Damage
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.pieces import raised, take
from fxmend.passes.graph.draft import written_placeholders
from fxmend.passes.graph.evaluate import NoValues, compute, value_of
from fxmend.passes.graph.ops import CASTS, MOVES, RESHAPES, Ops, aten, ops
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

_SOFTMAXES = ops("softmax _softmax _safe_softmax")
# A fill below this takes most of an 8-bit range. Swin's -100 still leaves a step of 0.4.
_HUGE = -200.0
# A masked score this far below the least real one keeps a weight under 0.00001.
_MARGIN = 12.0
_CARRIES = MOVES | CASTS | ops("add masked_fill where maximum max clamp") | {operator.getitem}


def _is_huge(value: Any) -> bool:
    return isinstance(value, int | float) and value <= _HUGE


def _softmax_after(call: Call) -> tuple[Call, bool] | None:
    """The softmax that a filled tensor reaches, and whether it is added on the way."""
    pending = [(call, call.op is aten.add)]
    seen = {call.node}
    for current, added in pending:
        for user in current.users:
            if user.op in _SOFTMAXES:
                return user, added
            if user.op in _CARRIES and user.node not in seen:
                seen.add(user.node)
                pending.append((user, added or user.op is aten.add))
    return None


def _coarse_softmax(bits: int, scores: Tensor, dim: int = -1, *_: Any, **__: Any) -> Tensor:
    """As the stock quantizer leaves it."""
    if scores.min() > _HUGE:
        raise NoValues("nothing is masked")
    scores = scores.nan_to_num(neginf=-(2.0**bits)).double()
    step = (scores.max().clamp(min=0) - scores.min()) / 2**bits
    return ((scores / step).round() * step).softmax(dim).float()


class MaskTakesTheRange(Rule):
    """A mask of minus infinity, or of a huge number, sets the scores' quantized range.

    The quantizer turns infinity into minus the number of codes, so real scores get a step of about
    1. The fix changes a row that is wholly masked, and lets masked places keep a weight of at most
    0.00001 while the scores stay within their calibrated range. A huge factor is a mask only where
    it multiplies zeros and ones.
    """

    code: str = "MSK001"
    ops: Ops = ops("masked_fill where add mul")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    remedy: str = "fills with a finite number, sized from the calibrated scores"
    exact: bool = False
    help: str = "Fill with a number some 20 below the scores before quantizing."
    witness = Witness(
        lambda x, hide: (x * 0.5).masked_fill(hide, -1e4).softmax(-1),
        (4, 8),
        lambda: torch.arange(8).expand(4, 8) > 5,
    )

    def check(self, call: Call) -> Violation | None:
        found = call.will_be_quantized and is_float(call.node) and _softmax_after(call)
        if not found:
            return None
        others = [a for a in call.node.args if not _is_huge(_least(call, a))]
        if len(others) == len(call.node.args):
            return None
        if call.op is aten.mul and not all(_is_switch(call, other) for other in others):
            return None  # a temperature
        message = f"{call.name} masks the scores of a softmax with a huge negative number"
        return Violation(message, damage=Damage(found[0].node, _coarse(call)))

    def rewrite(self, call: Call) -> Rewrite:
        found = _softmax_after(call)
        assert found
        softmax, added = found
        scores = softmax.producer().values()
        scores = scores[scores > _HUGE]
        if not len(scores):
            raise Declined("all the scores are masked")
        # The sample may lack the least score, whose place the mask's fill has taken.
        low, high = (
            float(scores.min()) - 0.1 * float(scores.max() - scores.min()),
            float(scores.max()),
        )
        fill = float(math.floor((low - high if added else min(low, 0)) - _MARGIN))
        if _is_huge(fill):
            raise Declined("the scores themselves span too wide a range")
        huge = [_is_huge(_least(call, argument)) for argument in call.node.args]
        return Rewrite(_with_fill, call.node.target, fill, huge, *call.node.args)


def _coarse(call: Call) -> Any:
    return functools.partial(_coarse_softmax, call.target.numbers.activation_bits or 8)


def _least(call: Call, argument: Any) -> Any:
    if not isinstance(argument, Node):
        return argument
    operand = call.at(argument)
    return float(operand.constant().min()) if operand.is_constant and is_float(argument) else None


def _is_switch(call: Call, argument: Any) -> bool:
    """Whether a factor holds only zeros and ones."""
    if not isinstance(argument, Node):
        return argument in (0, 1)
    values = call.at(argument).values()
    return bool(((values == 0) | (values == 1)).all())


def _with_fill(target: Any, fill: float, huge: list[bool], *args: Any) -> Tensor:
    filled = (
        a if not is_huge else a.clamp(min=fill) if isinstance(a, Tensor) else fill
        for a, is_huge in zip(args, huge, strict=True)
    )
    return target(*filled)


class MaskedAttention(Rule):
    """Fused attention masks with minus infinity, which then takes the whole quantized range.

    Spelt out, its mask gets the finite fill of MSK001.
    """

    code: str = "MSK002"
    ops: Ops = ops("scaled_dot_product_attention")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    remedy: str = "spells the attention out, with a finite fill sized from the calibrated scores"
    exact: bool = False
    witness = Witness(
        lambda q, k, v: F.scaled_dot_product_attention(q * 0.5, k, v, is_causal=True),
        *[(1, 2, 16, 8)] * 3,
    )

    def check(self, call: Call) -> Violation | None:
        if not call.will_be_quantized or (call["attn_mask"] is None and not call.is_causal):
            return None
        if call["attn_mask"] is not None and (mask := call.producer("attn_mask")).is_constant:
            hides_nothing = call.attn_mask.dtype is torch.bool and bool(mask.constant().all())
            if hides_nothing:
                return Violation("attention has a mask that hides nothing", quiet=True)
        if (
            call.is_causal
            or call.attn_mask.dtype is torch.bool
            or _is_huge(float(call.producer("attn_mask").values().min()))
        ):
            damage = Damage(call.node, functools.partial(_attention, _coarse(call)))
            return Violation("attention masks its scores with minus infinity", damage=damage)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return call.rewritten(_attention, torch.softmax)


def _attention(
    softmax: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout:
        raise Declined("it has dropout")
    if enable_gqa:
        heads = [h * key.shape[-3] // query.shape[-3] for h in range(query.shape[-3])]
        key, value = take(key, -3, heads), take(value, -3, heads)
    scores = (query @ key.transpose(-2, -1)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None and mask.is_floating_point():
        return softmax(scores + raised(mask, scores.dim()), -1) @ value
    hidden = is_in_the_future(query, key) if mask is None else mask.logical_not()
    return softmax(scores.masked_fill(raised(hidden, scores.dim()), -torch.inf), -1) @ value


def is_in_the_future(query: Tensor, key: Tensor) -> Tensor:
    """What a causal mask hides. A small one is stored, and a large one computed on each run."""
    size = query.shape[-2], key.shape[-2]
    rows, columns = (torch.arange(length, dtype=torch.int32) for length in size)
    return columns[None].expand(size) > rows[:, None]


class WhollyMaskedRow(Rule):
    """Where a boolean mask hides every key from a query, PyTorch gives zeros, and QNN a mean.

    Padding on the left does that to a causal mask. In fp16, `fxmend lower` also mends a model
    whose samples have no such row, if the rows of its mask differ and it has no state.
    """

    code: str = "MSK003"
    ops: Ops = ops("scaled_dot_product_attention")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "multiplies those rows by zero"
    witness = Witness(
        F.scaled_dot_product_attention,
        *[(1, 2, 6, 8)] * 3,
        lambda: torch.ones(6, 6).tril(-2).bool(),
    )

    def check(self, call: Call) -> Violation | None:
        if call["attn_mask"] is None or call.attn_mask.dtype is not torch.bool or _is_cleared(call):
            return None
        source = call.producer("attn_mask")
        masks, message = source.once(_sampled), "the mask hides every key from some queries"
        if not all(mask.any(-1).all() for mask in masks):
            return Violation(message)
        if source.is_constant or call.precision.quantized:
            return None
        rows_differ = any(m.dim() > 1 and bool((m != m[..., :1, :]).any()) for m in masks)
        return Violation.precaution(message) if rows_differ else None

    def rewrite(self, call: Call) -> Rewrite:
        return call.rewritten(_with_cleared_rows)


def _sampled(mask: Call) -> list[Tensor]:
    """The mask of each sample. That of a model with state depends on the calls before."""
    draft = mask.draft
    if written_placeholders(draft):
        return []
    givens = (draft.stored | dict(zip(draft.inputs, s, strict=True)) for s in draft.model.samples)
    masks = (value_of(mask.node, given, compute, lambda n: n.all_input_nodes) for given in givens)
    return [each for each in masks if not each.is_meta]


def _with_cleared_rows(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *rest: Any, **options: Any
) -> Tensor:
    attended = F.scaled_dot_product_attention(query, key, value, mask, *rest, **options)
    return attended * raised(mask.to(attended.dtype).amax(-1, True), attended.dim())


def _is_cleared(call: Call) -> bool:
    while len(call.users) == 1 and call.users[0].op in RESHAPES:
        call = call.users[0]
    if len(call.users) != 1 or call.users[0].op is not aten.mul:
        return False
    factor = call.users[0].producers[-1]
    while factor.op in RESHAPES and not factor.is_constant:
        factor = factor.producer()
    return factor.op is aten.amax or (factor.is_constant and factor.result.shape[-1:] == (1,))


class Masks(RuleSet):
    preconditions: tuple[Rule, ...] = (WhollyMaskedRow(), MaskedAttention(), MaskTakesTheRange())
