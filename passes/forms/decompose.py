"""An operator as the smaller ones that PyTorch itself would make of it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from fxmend.passes.checking.call import Call
from fxmend.passes.graph.compat import decomposition_table
from fxmend.passes.graph.ops import ops, overload_of
from fxmend.passes.graph.tensors import tensors_of
from fxmend.passes.rewriting.rewrite import Rewrite
from fxmend.passes.rewriting.tracing import core_table, trace

# Core ATen keeps these whole, and torch can spell them out all the same.
_SPELT_OUT = ops(
    "_native_batch_norm_legit_no_training _native_batch_norm_legit native_batch_norm"
    " native_layer_norm native_group_norm _softmax _log_softmax gelu elu leaky_relu"
    " _adaptive_avg_pool2d replication_pad2d replication_pad3d reflection_pad1d reflection_pad2d"
    " reflection_pad3d upsample_nearest2d upsample_bilinear2d addmm"
)


@functools.cache
def _deep_table() -> dict[Any, Any]:
    extra = {
        op: how
        for op, how in decomposition_table.items()
        if getattr(op, "overloadpacket", None) in _SPELT_OUT
    }
    return core_table() | extra


def decomposition(call: Call, deep: bool = False) -> Rewrite:
    """The node in Core ATen operators, or with `deep` in smaller ones still."""
    target: torch._ops.OpOverload = call.node.target  # type: ignore[assignment]
    table = _deep_table() if deep else core_table()
    return Rewrite(target, *call.node.args, **call.node.kwargs).decomposed(table)


_leaves: dict[Any, frozenset[str]] = {}


def leaves_of(call: Call) -> frozenset[str]:
    """The Core ATen operators that ExecuTorch would make of the node, as in `aten.add.Tensor`."""
    target: Any = call.node.target
    if torch.Tag.core in target.tags and target not in core_table():
        return frozenset({str(target)})
    # Sizes hardly ever change a decomposition, so one trace serves all nodes of a kind.
    key = target, repr(map_aggregate((call.node.args, call.node.kwargs), _kind))
    if key not in _leaves:
        traced = trace(call.draft, decomposition(call)).graph.nodes
        _leaves[key] = frozenset(str(node.target) for node in traced if overload_of(node.target))
    return _leaves[key]


def _kind(argument: Any) -> Any:
    if isinstance(argument, Node):
        return [(tensor.dtype, tensor.dim()) for tensor in tensors_of(argument)]
    return min(argument, 2) if type(argument) is int else argument
