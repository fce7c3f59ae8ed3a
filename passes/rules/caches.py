"""Caches of keys and values, which a step should neither copy nor repeat."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.attention import over_filled_rows
from fxmend.passes.forms.pieces import raised, with_size
from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.evaluate import compute, value_of
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import RESHAPES, Ops, aten, ops
from fxmend.passes.graph.tensors import is_static
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

_UPDATES = ops("index_put index_copy slice_scatter")


def _is_state(call: Call) -> bool:
    return call.is_stored and call.node in written_placeholders(call.draft)


def _cache_behind(operand: Call) -> Node | None:
    """The cache that an operand is, or that it repeats for each head of a group."""
    if operand.op in RESHAPES and (spread := operand.producer()).op is aten.expand:
        added, shape = spread.producer(), spread.result.shape
        if len(shape) != 5 or added.op is not aten.unsqueeze or added.dim != 2:
            return None
        heads = (shape[0], shape[1] * shape[2], *shape[3:])
        if (added.input.shape, operand.result.shape) != ((*shape[:2], *shape[3:]), heads):
            return None
        operand = added.producer()
    is_cache = _is_state(operand.producer() if operand.op in _UPDATES else operand)
    return operand.node if is_cache and operand.result.dim() == 4 else None


def _attend(q: Tensor, at: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    keys.index_copy_(2, at, q[:, :2])
    return F.scaled_dot_product_attention(
        q, keys, values.index_copy_(2, at, q[:, 2:]), enable_gqa=True
    )


class AttentionCopiesCache(Rule):
    """Attention repeats, scales and transposes its whole cache at each step.

    The fix lays the queries of a group side by side, so that the cache is read as it lies. Sums are
    taken in another order, and an infinite score gives NaN where PyTorch may give zero.
    """

    code: str = "KVC001"
    ops: Ops = ops("scaled_dot_product_attention")
    effect: Effect = Effect.CPU_FALLBACK
    remedy: str = "multiplies the cache as it lies with the queries of each group"
    exact: bool = False
    witness = Witness(
        _attend,
        (1, 4, 1, 8),
        lambda: torch.tensor([2]),
        keys=lambda: torch.zeros(1, 2, 6, 8),
        values=lambda: torch.zeros(1, 2, 6, 8),
        target="xnnpack",
    )

    def check(self, call: Call) -> Violation | None:
        keys, values = (_cache_behind(call.producer(name)) for name in ("key", "value"))
        if not (keys and values) or call.is_causal or call.dropout_p or call.query.dim() != 4:
            return None
        shapes = call.query.shape, keys.meta["val"].shape, values.meta["val"].shape
        if shapes[0][0] != shapes[1][0] or shapes[1][:2] != shapes[2][:2]:
            return None
        message = "attention copies its whole cache at each step"
        if call.target.backend == "xnnpack":
            return Violation(message)
        is_grouped = shapes[0][1] != shapes[1][1]
        return Violation.precaution(message) if is_grouped else None

    def rewrite(self, call: Call) -> Rewrite:
        if call.is_quantized:
            raise Declined("the graph is already quantized")
        keys, values = (_cache_behind(call.producer(name)) for name in ("key", "value"))
        scale = call.query.shape[-1] ** -0.5 if call.scale is None else call.scale
        # ExecuTorch cannot view grouped attention's result by heads, but for QNN at fixed sizes.
        in_parts = call.target.backend != "qnn" or not is_static(call.query)
        form = by_products if in_parts else _by_groups
        return Rewrite(form, call["query"], keys, values, call["attn_mask"], scale)


def _by_groups(query: Tensor, keys: Tensor, values: Tensor, mask: Any, scale: float) -> Tensor:
    (batch, heads, length, _), groups = query.shape, keys.shape[1]
    if mask is not None and (mask := raised(mask, 4)).shape[1] > 1:
        mask = mask.expand(-1, -1, length, -1).reshape(len(mask), groups, -1, mask.shape[-1])
    elif mask is not None and length > 1:
        mask = torch.cat([mask.expand(-1, -1, length, -1)] * (heads // groups), 2)
    grouped = query.reshape(batch, groups, -1, query.shape[-1])
    result = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
    return result.reshape(batch, heads, length, -1)


def by_products(query: Tensor, keys: Tensor, values: Tensor, mask: Any, scale: float) -> Tensor:
    (batch, heads, length, _), room = query.shape, keys.shape[2]
    keys, values = keys.flatten(0, 1), values.flatten(0, 1)
    grouped = (query * scale).reshape(keys.shape[0], -1, query.shape[-1])
    if is_static(query) and is_static(keys) and length >= room:
        scores = grouped.bmm(keys.transpose(1, 2))
    else:
        # XNNPACK packs a copy of the second operand, so a cache comes first.
        scores = keys.bmm(grouped.transpose(1, 2)).transpose(1, 2)
    scores = scores.reshape(batch, heads, length, room)
    if mask is not None:
        least = torch.finfo(query.dtype).min
        shown = (mask if mask.dtype is torch.bool else mask > -torch.inf).to(query.dtype)
        scores = scores + (
            (shown - 1.0) * -least if mask.dtype is torch.bool else mask.clamp(least)
        )
    result = scores.softmax(-1).reshape(keys.shape[0], -1, room).bmm(values)
    result = result.reshape(batch, heads, length, -1)
    # A row that sees nothing gives zeros.
    return result if mask is None else result * shown.amax(-1, True)


class AttentionReadsEmptyRows(Rule):
    """Causal attention multiplies with every row of its cache, though few may be filled.

    For a `LanguageModel`, `fxmend lower` calls the kernel `llama::custom_sdpa`, which stops at the
    last filled row. ExecuTorch's LLM runner links that kernel; for an app that does not, ignore
    this rule. Stock's result is right, so the rule makes no finding.
    """

    code: str = "KVC003"
    ops: Ops = ops("scaled_dot_product_attention")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = Scope(backend="xnnpack")
    needs: Feature | None = Feature.EMITTER
    remedy: str = "reads only the filled rows, with the kernel of ExecuTorch's LLM runner"
    exact: bool = False

    def check(self, call: Call) -> Violation | None:
        if not Mark.LLM_KERNELS.of(call.node) or call.is_quantized:
            return None
        if call.is_causal or call.dropout_p or call["attn_mask"] is None:
            return None
        keys, values = (_cache_behind(call.producer(name)) for name in ("key", "value"))
        if not (keys and values and keys.target is values.target is aten.index_copy.default):
            return None
        if keys.args[1:3] != values.args[1:3] or keys.args[1] != 2:
            return None
        shape = keys.meta["val"].shape
        if shape != values.meta["val"].shape or shape[0] != 1 or call.query.dtype != torch.float32:
            return None
        if not _is_causal(call.draft, call["attn_mask"], keys.all_input_nodes[1], shape[2]):
            return None
        return Violation("attention reads the empty rows of its cache", quiet=True)

    def rewrite(self, call: Call) -> Rewrite:
        keys, values = (_cache_behind(call.producer(name)) for name in ("key", "value"))
        assert keys is not None
        scale = call.query.shape[-1] ** -0.5 if call.scale is None else call.scale
        return Rewrite(over_filled_rows, call["query"], keys, values, keys.args[2], float(scale))


def _is_causal(draft: Draft, mask: Node, rows: Node, room: int) -> bool:
    """Whether on every sample, up to the cache's end, the mask shows each row its whole past."""
    last = -1
    for known in draft.analysis(_values_by_sample):
        try:
            shown, written = (
                value_of(node, known, compute, lambda each: each.all_input_nodes)
                for node in (mask, rows)
            )
        except Exception:
            return False  # one of them depends on the state
        consecutive = written[0] + torch.arange(len(written))
        causal = (torch.arange(room) <= consecutive[:, None])[None, None]
        is_same = shown.dtype is torch.bool and torch.equal(shown, causal)
        if not (is_same and torch.equal(written, consecutive)):
            return False
        last = max(last, int(written[-1]))
    return last == room - 1


def _values_by_sample(draft: Draft) -> list[dict[Node, Any]]:
    """The inputs and constants of each sample, to which what is computed from them is added."""
    written = written_placeholders(draft)
    fixed = {node: value for node, value in draft.stored.items() if node not in written}
    return [fixed | dict(zip(draft.inputs, s, strict=True)) for s in draft.model.samples]


class UpdateCopiesCache(Rule):
    """ExecuTorch copies a whole buffer to write some rows of it, and then copies it back.

    `fxmend lower` writes in place, with a kernel that takes one index without negative entries.
    Stock's result is right, so this rule makes no finding.
    """

    code: str = "KVC002"
    ops: Ops = ops("index_put")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = Scope(backend=("xnnpack", "vulkan", "portable"))
    needs: Feature | None = Feature.EMITTER
    remedy: str = "writes the rows with index_copy, which `fxmend lower` runs in place"

    def check(self, call: Call) -> Violation | None:
        if not _is_state(call.at(call["input"])) or call.accumulate:
            return None
        given = [index for index in call.indices if index is not None]
        is_rows = len(given) == 1 and given[0].dim() == 1 and given[0].dtype is torch.int64
        return Violation("the whole buffer is copied", quiet=True) if is_rows else None

    @staticmethod
    def fix(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Tensor:
        dim, index = next(each for each in enumerate(indices) if each[1] is not None)
        rows = values.expand(with_size(x.shape, dim, index.shape[0]))
        return x.index_copy(dim, torch.where(index < 0, index + x.shape[dim], index), rows)


class Caches(RuleSet):
    preconditions: tuple[Rule, ...] = (
        AttentionReadsEmptyRows(),
        AttentionCopiesCache(),
        UpdateCopiesCache(),
    )
