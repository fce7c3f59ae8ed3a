"""An operator as the smaller ones that PyTorch itself would make of it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.export import default_decompositions

from fxmend.passes.call import Call
from fxmend.passes.ops import aten, ops
from fxmend.passes.rewrite import Rewrite

# Core ATen keeps these whole, and torch can spell them out all the same.
_SPELT_OUT = ops(
    "_native_batch_norm_legit_no_training _native_batch_norm_legit native_batch_norm"
    " native_layer_norm native_group_norm _softmax _log_softmax gelu elu leaky_relu"
    " _adaptive_avg_pool2d replication_pad2d replication_pad3d reflection_pad1d reflection_pad2d"
    " reflection_pad3d upsample_nearest2d upsample_bilinear2d addmm"
)


@functools.cache
def core_table() -> dict[Any, Any]:
    """ExecuTorch's own decompositions, but for views, which every quantizer knows as they are."""
    table = default_decompositions().decomp_table
    return {op: how for op, how in table.items() if op is not aten.transpose.int}


@functools.cache
def _deep_table() -> dict[Any, Any]:
    extra = {op: how for op, how in decomposition_table.items() if getattr(op, "overloadpacket", None) in _SPELT_OUT}
    return core_table() | extra


def decomposition(call: Call, deep: bool = False) -> Rewrite:
    """The node in Core ATen operators, or with `deep` in smaller ones still."""
    target: torch._ops.OpOverload = call.node.target  # type: ignore[assignment]
    table = _deep_table() if deep else core_table()
    return Rewrite(target, *call.node.args, **call.node.kwargs).decomposed(table)
