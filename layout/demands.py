"""Which layout each operator needs on QNN, decided node by node."""

from __future__ import annotations

import operator
from enum import Enum

from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.graph.ops import (
    CONVOLUTIONS,
    Ops,
    arguments_of,
    aten,
    family_of,
    is_elementwise,
    ops,
)
from fxmend.passes.graph.qdq import is_qdq
from fxmend.passes.graph.tensors import rank_of, tensors_in, tensors_of, values_of

MAX_RANK = 5


class Demand(Enum):
    CHANNELS_LAST = "channels-last"
    PYTORCH = "PyTorch's layout"
    FREE = "either"


# QNN reads the last axis of these operators' images as the channels.
IMAGE_OPS = CONVOLUTIONS | ops(
    "adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool3d adaptive_max_pool2d avg_pool2d"
    " avg_pool3d max_pool2d max_pool2d_with_indices grid_sampler grid_sampler_2d grid_sampler_3d"
    " batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training instance_norm"
    " group_norm native_group_norm pixel_shuffle pixel_unshuffle upsample_bicubic2d"
    " upsample_bilinear2d upsample_nearest2d"
)
SOFTMAXES = ops("softmax _softmax _safe_softmax log_softmax _log_softmax")
# QNN runs these along the last axis only.
LAST_AXIS_OPS = SOFTMAXES | ops("topk sort")
REDUCTIONS = ops("amax amin mean sum")
# The builders of these translate their axes into the node's layout.
_REMAPPED = REDUCTIONS | ops(
    "cat slice split_with_sizes cumsum flip constant_pad_nd reflection_pad1d reflection_pad2d"
)
_GRID_SAMPLERS = ops("grid_sampler grid_sampler_2d grid_sampler_3d")


def channels_last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def pytorch_order(rank: int) -> tuple[int, ...]:
    """The permutation that undoes `channels_last_order`."""
    return (0, rank - 1, *range(1, rank - 1))


def has_layout(node: Node) -> bool:
    """Below rank 3 the two layouts are the same, and above rank 5 QNN has none."""
    return 3 <= rank_of(node) <= MAX_RANK


def demand_of(node: Node) -> Demand:
    if node.op != "call_function" or not has_layout(node):
        return Demand.PYTORCH
    op = family_of(node.target)
    if op is operator.getitem:
        return Demand.FREE
    if op in IMAGE_OPS or getattr(op, "__name__", "") == "space_to_depth":
        return Demand.CHANNELS_LAST
    if op in LAST_AXIS_OPS:
        on_channels = arguments_of(node)["dim"] % rank_of(node) == 1
        return Demand.CHANNELS_LAST if on_channels else Demand.PYTORCH
    if op is aten.prelu:
        # QNN broadcasts the slopes along the last axis.
        slopes: Node = arguments_of(node)["weight"]
        return Demand.CHANNELS_LAST if tensors_of(slopes)[0].numel() > 1 else Demand.FREE
    can_remap = not is_qdq(node) and (is_elementwise(node) or op in _REMAPPED)
    return Demand.FREE if can_remap else Demand.PYTORCH


class UnequalRanks(Rule):
    """A node runs in either layout only if its operands have the rank of its result.

    This guards fxmend's own LayoutTransform, and makes no finding. Another keeps PyTorch's layout.
    """

    code: str = "LAY016"
    effect: Effect = Effect.CRASH
    scope: Scope = QNN

    def check(self, call: Call) -> Violation | None:
        node = call.node
        if call.op is aten.prelu or demand_of(node) is not Demand.FREE:
            return None
        for tensor in tensors_in(values_of(node.all_input_nodes)):
            is_scalar = tensor.dim() == 0 or tuple(tensor.shape) == (1,)
            if tensor.dim() != rank_of(node) and not (is_scalar and is_elementwise(node)):
                return Violation(f"it has rank {rank_of(node)}, and an operand {tensor.dim()}")
        return None


class SliceFromTheEnd(Rule):
    """The slice builder cannot remap a negative axis.

    This guards fxmend's own LayoutTransform, and makes no finding. The node keeps PyTorch's layout.
    """

    code: str = "LAY017"
    ops: Ops = ops("slice")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN

    def check(self, call: Call) -> Violation | None:
        is_unfit = has_layout(call.node) and call.dim < 0
        return Violation("the axis of a slice counts from the end") if is_unfit else None


def laid_out_operands(node: Node) -> list[Node]:
    """The operands that must arrive in the node's layout. Builders lay weights out."""
    op = family_of(node.target) if node.op == "call_function" else None
    has_weights = op is aten.prelu or (op in IMAGE_OPS and op not in _GRID_SAMPLERS)
    return [a for a in node.all_input_nodes[: 1 if has_weights else None] if has_layout(a)]
