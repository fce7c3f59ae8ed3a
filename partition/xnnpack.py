"""Everyday operators that XNNPACK takes only in some forms, or in none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fxmend.passes.checking.call import Call
from fxmend.passes.graph.ops import aten, ops


def _is_image_mean(call: Call) -> bool:
    axes = {dim % 4 for dim in call.get("dim") or ()}
    return call.input.dim() == 4 and axes == {2, 3} and bool(call.get("keepdim"))


def _changes_shape(call: Call) -> bool:
    return call.input.shape != call.result.shape


_LEFT: dict[Any, Callable[[Call], Any]] = {
    **dict.fromkeys(
        ops(
            "layer_norm group_norm conv3d avg_pool1d max_pool1d adaptive_avg_pool1d flip select"
            " index_select split split_with_sizes chunk unbind lstm gru"
            " scaled_dot_product_attention"
        ),
        lambda _: True,
    ),
    **dict.fromkeys(ops("squeeze expand repeat tile"), _changes_shape),
    aten.adaptive_avg_pool2d: lambda call: call.output_size != (1, 1) or call.input.dim() != 4,
    aten.mean: lambda call: not _is_image_mean(call),
    aten.pad: lambda call: call.mode != "constant",
    aten.pow: lambda call: call.node.args[1] != 2,
    aten.slice: lambda call: call.step != 1,
    aten.softmax: lambda call: call.dim not in (-1, call.input.dim() - 1),
}


def is_left(call: Call) -> bool:
    return call.op in _LEFT and not call.is_constant and bool(_LEFT[call.op](call))
