"""The strides of attention's result, which change when ExecuTorch decomposes it."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.functional import permutation_of
from fxmend.passes.graph.ops import PERMUTES, RESHAPES, Ops, aten, family_of, is_elementwise, ops
from fxmend.passes.graph.tensors import example_shape, example_size
from fxmend.passes.rewriting.rewrite import Rewrite


class ViewAfterAttention(Rule):
    """Decomposed attention gives its result with the length outermost in memory.

    A reshape that export took for a view, as one that joins the batch or the heads with the length,
    then ends in "Cannot view a tensor with shape".
    """

    code: str = "OPS012"
    ops: Ops = ops("scaled_dot_product_attention")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend=("xnnpack", "vulkan", "portable"))
    remedy: str = "makes the result contiguous"
    witness = Witness(
        lambda x: F.scaled_dot_product_attention(x, x, x).flatten(1, 2),
        (2, 2, 5, 4),
        target="portable",
    )

    def check(self, call: Call) -> Violation | None:
        query, shape = call.query, example_shape(call.result)
        # Only the fused kernel is decomposed so.
        if query.dim() not in (3, 4) or call.dropout_p or example_shape(query)[-1] != shape[-1]:
            return None
        length_first = torch.empty(shape[-2], *shape[:-2], shape[-1], device="meta")
        if not (view := _failing_view(call.node, length_first.movedim(0, -2))):
            return None
        return Violation(f"{call.at(view).name} views attention's result, whose strides change")

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(_contiguous, call.node.target, *call.node.args, **call.node.kwargs)


def _contiguous(attend: Any, *args: Any, **kwargs: Any) -> Tensor:
    return attend(*args, **kwargs).clone(memory_format=torch.contiguous_format)


def _failing_view(start: Node, laid_out: Tensor) -> Node | None:
    """Follow a tensor of these strides to a reader that was a view, and can no longer be one."""
    pending = [(start, laid_out)]
    for node, tensor in pending:
        for user in (user for user in node.users if user.all_input_nodes[0] is node and user.users):
            op, value = family_of(user.target), user.meta["val"]
            if op in RESHAPES and _is_viewable(_like(node.meta["val"]), example_shape(value)):
                if not _is_viewable(tensor, example_shape(value)):
                    return user
                pending.append((user, tensor.view(example_shape(value))))
            elif op in PERMUTES:
                pending.append((user, tensor.permute(permutation_of(user))))
            elif op is not aten.clone and (op is aten.dropout or is_elementwise(user)):
                pending += [(user, tensor)] if example_shape(value) == list(tensor.shape) else []
    return None


def _like(fake: Tensor) -> Tensor:
    strides = list(map(example_size, fake.stride()))
    return torch.empty_strided(example_shape(fake), strides, device="meta")


def _is_viewable(tensor: Tensor, shape: list[int]) -> bool:
    try:
        tensor.view(shape)
    except (RuntimeError, ValueError):
        return False
    return True
