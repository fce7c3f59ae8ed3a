"""How much of each kind of work Qualcomm's HTP does for the nodes of an ATen graph."""

from __future__ import annotations

import math
import operator
from collections import Counter
from enum import Enum

from torch.fx import Node

from fxmend.diagnostics import Target
from fxmend.diagnostics.capabilities import Precision
from fxmend.passes.graph import ops as kinds
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.functional import permutation_of
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import arguments_of, aten, family_of, ops
from fxmend.passes.graph.precisions import precision_of
from fxmend.passes.graph.qdq import is_dq, is_q, is_transparent, operand_of, readers_of
from fxmend.passes.graph.tensors import example_shape, rank_of, tensors_of
from fxmend.passes.graph.work import multiply_adds


class Work(Enum):
    """The kinds of work, each of which has its own rate."""

    CALLS = "calls of the delegate"
    PRODUCTS = "multiply-adds of 8-bit activations, with padding"
    MEMORY = "bytes of weights, inputs and outputs"
    TENSORS = "bytes that products read and write, with padding"
    VECTOR = "bytes that other operators read and write, with padding"
    RESCALED = "elements that are rescaled between integer encodings"


Amounts = Counter[Work]
CHANNEL_TILE, PLACE_TILE = 32, 8
"""HTP stores channels in 32s, and heights and widths in 8s."""
_NORMS = ops("batch_norm _native_batch_norm_legit_no_training")
_ON_IMAGES = (kinds.CONVOLUTIONS | _NORMS) | ops(
    "avg_pool1d avg_pool2d max_pool1d max_pool2d adaptive_avg_pool1d adaptive_avg_pool2d group_norm"
    " instance_norm upsample_nearest2d upsample_bilinear2d pixel_shuffle pixel_unshuffle"
)
_CLAMPS = ops("relu relu6 hardtanh clamp")
# These read their operand for its statistics, and then again.
_IN_PASSES = ops("softmax log_softmax layer_norm rms_norm group_norm instance_norm")
_PASSES = 3


class NpuWork:
    """Counts the work of each node of a float or a q/dq graph.

    A float graph on a quantized target counts as the quantizer will leave it.
    """

    def __init__(self, draft: Draft, target: Target) -> None:
        self.draft, self.target, self.constants = draft, target, draft.analysis(constants)
        self.channels: dict[Node, int] = {}
        """For each tensor, the axis that lies innermost in HTP's memory."""
        for node in draft.graph.nodes:
            self.channels[node] = self._channel_axis(node)

    def precision(self, node: Node) -> Precision:
        numbers = precision_of(self.draft, node, self.target)
        if Mark.WIDE.of(node) and numbers.quantized:
            return self.target.capabilities.with_activations(16) or numbers
        return numbers

    def of(self, node: Node) -> Amounts:
        """Count a node's work, in its own precision."""
        operands = [a for a in node.all_input_nodes if a not in self.constants and tensors_of(a)]
        if is_q(node) and is_dq(operand_of(node)) and operands:
            return Counter({Work.RESCALED: self._elements(node)})
        if not (operands and tensors_of(node)) or self.is_free(node):
            return Counter()
        numbers, op = self.precision(node), family_of(node.target)
        width = (numbers.activation_bits or numbers.float_bits or 8) // 8
        written = self._elements(node)
        read = written if op in kinds.MOVES else sum(map(self._elements, operands))
        read = 0 if op is aten.cat else read  # its parts are written in place
        amounts = Amounts()
        if products := self._products(node):
            stored = (a for a in node.all_input_nodes if a in self.constants)
            weights = sum(math.prod(example_shape(t)) for a in stored for t in tensors_of(a))
            bits = numbers.weight_bits or numbers.float_bits or 8
            amounts[Work.PRODUCTS], amounts[Work.MEMORY] = products * width, weights * bits // 8
            amounts[Work.TENSORS] = (read + written) * width
        else:
            amounts[Work.VECTOR] = (read + written) * width * (_PASSES if op in _IN_PASSES else 1)
        if op is aten.scaled_dot_product_attention:
            query, key = (example_shape(each.meta["val"]) for each in node.all_input_nodes[:2])
            amounts[Work.VECTOR] += 2 * _PASSES * math.prod(query[:-1]) * key[-2] * width
        if op in _ON_IMAGES and self.channels[operands[0]] != self.channels[node]:
            amounts[Work.VECTOR] += 2 * self._elements(operands[0], self.channels[node]) * width
        if numbers.quantized and op in _NORMS:
            amounts[Work.RESCALED] = written
        return amounts

    def is_free(self, node: Node) -> bool:
        """Whether the compiler fuses the node into the one before it, or only renames axes."""
        op = family_of(node.target)
        if node.op != "call_function" or node.target is operator.getitem or is_transparent(node):
            return True
        before = _producer(node) if op in _NORMS | _CLAMPS else None
        if before and before.op == "call_function" and len(readers_of(before)) == 1:
            absorbs = kinds.CONVOLUTIONS if op in _NORMS else kinds.CONVOLUTIONS | _NORMS
            return family_of(before.target) in absorbs | ops("linear add")
        return op in kinds.RESHAPES | kinds.PERMUTES and self._kept_channels(node) is not None

    def _channel_axis(self, node: Node) -> int:
        rank = rank_of(node)
        if family_of(node.target) in _ON_IMAGES and rank > 2:
            return 1
        if family_of(node.target) in kinds.RESHAPES | kinds.PERMUTES:
            kept = self._kept_channels(node)
            return rank - 1 if kept is None else kept
        operands = (a for a in node.all_input_nodes if a not in self.constants and tensors_of(a))
        alike = (operand for operand in operands if rank_of(operand) == rank)
        first = None if multiply_adds(node) else next(alike, None)
        return self.channels[first] if first else rank - 1

    def _kept_channels(self, node: Node) -> int | None:
        """Say where a reshape or a permute puts its operand's channels, if it moves no data."""
        source = operand_of(node)
        axis = self.channels[source]
        before, after = (example_shape(each.meta["val"]) for each in (source, node))
        if not before or not after:
            return len(after) - 1
        if family_of(node.target) in kinds.PERMUTES:
            order = permutation_of(node)
            others = [each for each in order if each != axis and before[each] > 1]
            # Between channels-first and channels-last, a permute only renames the axes.
            stays = axis != len(before) - 1 or order.index(axis) == 1
            return order.index(axis) if others == sorted(others) and stays else None
        places = (p for p, size in enumerate(after) if size == before[axis])
        return next((p for p in places if math.prod(after[:p]) == math.prod(before[:axis])), None)

    def _elements(self, node: Node, axis: int | None = None) -> int:
        axis = self.channels[node] if axis is None else axis
        return sum(_padded(example_shape(tensor), axis) for tensor in tensors_of(node))

    def _products(self, node: Node) -> int:
        """Count multiply-adds as the matrix engine does them: in whole tiles."""
        if not (exact := multiply_adds(node)):
            return 0
        results = math.prod(example_shape(node.meta["val"]))
        depth, taps = max(1, exact // results), 1
        if family_of(node.target) in kinds.CONVOLUTIONS:
            _, channels, *window = example_shape(arguments_of(node)["weight"].meta["val"])
            taps = max(1, depth // channels)
            # Few channels are laid out with their neighbours in a row, as by space-to-depth.
            is_packed = arguments_of(node)["groups"] == 1 and channels * window[-1] <= CHANNEL_TILE
            taps = max(1, taps // window[-1]) if is_packed else taps
        return self._elements(node) * _in_tiles(depth // taps, CHANNEL_TILE) * taps


def _producer(node: Node) -> Node:
    source = node.all_input_nodes[0]
    while is_transparent(source) or source.target is operator.getitem:
        source = operand_of(source)
    return source


def _padded(shape: list[int], axis: int) -> int:
    if not shape:
        return 1
    places = [size for place, size in enumerate(shape) if place != axis % len(shape) and size > 1]
    if len(shape) == 4 and axis == 1 and shape[3] == 1 < shape[2]:
        places.append(1)  # a tall image fills one column of each tile
    tiled = [_in_tiles(size, PLACE_TILE) for size in places[-2:]]
    return math.prod((*places[:-2], *tiled)) * _in_tiles(shape[axis], CHANNEL_TILE)


def _in_tiles(size: int, tile: int) -> int:
    return -(-size // tile) * tile
