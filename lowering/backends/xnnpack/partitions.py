"""Respell what would split each layer of a language model into many partitions.

XNNPACK takes no mean over the last axis, no slice of a dynamic tensor, and no size that is a
symbol. These forms are applied after quantizing, which would take their constants for weights.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from fxmend.lowering.toolchain.compat.edge import edge_ops
from fxmend.partition.xnnpack import normalized
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import arguments_of, aten, family_of
from fxmend.passes.graph.tensors import is_static, tensors_of
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rewriting.splice import apply, editing

_WIDEST_SLICED = 256
"""A product that picks from more features than a head has would cost more than a partition."""


def join_partitions(draft: Draft) -> None:
    with editing(draft):
        for node in draft.operations:
            if _is_open(draft, node) and (rewrite := _respelled(node)):
                with contextlib.suppress(Declined):
                    apply(draft, node, rewrite, exact=False)


def with_inferred_sizes(module: GraphModule) -> PassResult:
    """On the Edge graph, write each view and unsqueeze as a view with -1 for its dynamic size."""
    view = edge_ops().aten.view_copy.default
    for node in module.graph.nodes:
        if node.target in (view, edge_ops().aten.unsqueeze_copy.default) and not Mark.CPU.of(node):
            value = node.meta["val"]
            sizes = [size if isinstance(size, int) else -1 for size in value.shape]
            if sizes.count(-1) == 1 and 0 not in sizes and value.dtype is torch.float32:
                node.target, node.args = view, (node.args[0], sizes)
    module.recompile()
    return PassResult(module, True)


def _is_open(draft: Draft, node: Node) -> bool:
    if node._erased or Mark.CPU.of(node) or node in draft.analysis(constants):
        return False
    tensors = [t for each in (*node.all_input_nodes[:1], node) for t in tensors_of(each)]
    return len(tensors) == 2 and all(
        t.dtype is torch.float32 and t.dim() > 1 and isinstance(t.shape[-1], int) for t in tensors
    )


def _respelled(node: Node) -> Rewrite | None:
    op = family_of(node.target)
    if op not in (aten.mean, aten.layer_norm, aten.slice):
        return None
    given: dict[str, Any] = arguments_of(node)
    x, value = given["input"], given["input"].meta["val"]
    last = (-1, value.dim() - 1)
    if op is aten.mean and given.get("keepdim") and given["dim"] in [[axis] for axis in last]:
        return Rewrite(_mean, x)
    if op is aten.layer_norm and len(given["normalized_shape"]) == 1:
        return Rewrite(normalized, x, given["weight"], given["bias"], given["eps"])
    if op is aten.slice and given["dim"] in last and not is_static(value):
        bounds = given["start"], given["end"], given["step"]
        is_fixed = not any(isinstance(bound, Node) for bound in bounds)
        if is_fixed and value.shape[-1] <= _WIDEST_SLICED and node.meta["val"].shape[-1]:
            return Rewrite(_picked, x, *bounds)
    return None


def _mean(x: Tensor) -> Tensor:
    return F.linear(x, torch.full((1, x.shape[-1]), 1 / x.shape[-1]))


def _picked(x: Tensor, start: int | None, end: int | None, step: int) -> Tensor:
    return F.linear(x, torch.eye(x.shape[-1])[start:end:step])
