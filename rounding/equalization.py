"""Even out the channels between layers: cross-layer equalization and SmoothQuant as one step.

A layer or norm divides each channel that it writes by a scale, and the layers that read it multiply
their weights by the same. The graph computes what it did, with ranges that quantize better.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics.capabilities import Precision
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.ops import arguments_of, aten, family_of, op_name, ops
from fxmend.passes.graph.tensors import is_float, rank_of
from fxmend.rounding.channels import axis_after, channel_gain, readers
from fxmend.rounding.editing import Editor
from fxmend.rounding.products import Product, batch_norm_factors, float_products, tied_weights
from fxmend.rounding.statistics import InputStatistics

EQUALIZATION = "equalization"
# Each scale that is tried is a channel's size to the first power, over its weights' to the second.
_POWERS = ((0.25, 0.0), (0.25, 0.25), (0.5, 0.0), (0.5, 0.5), (0.75, 0.25))
# The noise must fall to this share, which is by 1 dB. Error feedback will leave the second share
# of the weights' part.
_WORTHWHILE, _AFTER_FEEDBACK = 0.8, 0.5
# A channel that the samples hardly use counts as this share of the median, since it may wake up.
# In a fixed range, each keeps room for so many times the median peak.
_QUIETEST, _ROOM_TO_WAKE = 0.25, 8.0
# In fewer rows a channel may be quiet by chance, and would later be clipped for its larger scale.
_FEWEST_ROWS, _JUDGED_OUTPUTS = 64, 128
_POOLS = ops(
    "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d"
    " adaptive_avg_pool2d adaptive_avg_pool3d"
)


@dataclass
class _Site:
    """A node that can scale its channels, and all that reads them."""

    writer: Node
    axis: int
    operands: list[tuple[Node, int]]
    """The writer's constants, each with its axis of channels."""
    layers: list[Product] = field(default_factory=list)
    others: list[tuple[Node, Node]] = field(default_factory=list)
    """Each reader that needs the unscaled values, with the tensor that it reads."""


def fold_gains(editor: Editor) -> int:
    """Move each gain that follows a linear layer into its weights, which saves one rounding."""
    draft, count = editor.draft, 0
    products, tied = draft.analysis(float_products), draft.analysis(tied_weights)
    for node in draft.operations:
        x, gain = channel_gain(draft, node) or (None, None)
        layer = products.get(x) if x and len(x.users) == 1 else None
        if gain and layer and layer.axis == -1 and layer.weight not in tied:
            if layer.bias and layer.bias not in draft.analysis(constants):
                continue
            factors = editor.value(gain)
            editor.scale(
                layer.node, layer.weight, factors if layer.is_transposed else factors[:, None]
            )
            editor.scale(layer.node, layer.bias, factors)
            node.replace_all_uses_with(layer.node)
            draft.sweep([node])
            count += 1
    editor.finish()
    return count


def equalize(editor: Editor, statistics: Mapping[Node, InputStatistics], numbers: Precision) -> int:
    """Scale channels wherever held-out rows gain, keep `statistics` true, and count the places."""
    count = 0
    for site in list(_sites(editor)):
        inputs = [statistics.get(layer.node) for layer in site.layers]
        if not all(each and each.count >= _FEWEST_ROWS for each in inputs):
            continue
        own = list(dict.fromkeys(filter(None, inputs)))
        judges = [
            _RoundingNoise(editor, layer, statistics[layer.node], numbers) for layer in site.layers
        ]
        if (scales := _best_scales(judges)) is not None:
            _apply(editor, site, scales)
            for each in own:
                each.divide(scales)
            count += 1
    editor.finish()
    return count


def _sites(editor: Editor) -> Iterator[_Site]:
    draft = editor.draft
    products, tied = draft.analysis(float_products), draft.analysis(tied_weights)
    for node in draft.operations:
        if not (site := _writer(editor, node)):
            continue
        if not all(constant in draft.stored for constant, _ in site.operands):
            continue
        axes, pending, seen = {node: site.axis}, sorted(readers(node)), set()
        while pending:
            reader = heapq.heappop(pending)
            scaled = [operand for operand in reader.all_input_nodes if operand in axes]
            if reader in seen:
                continue
            seen.add(reader)
            layer, axis = products.get(reader), axes[scaled[0]]
            is_own = layer and layer.weight in draft.stored and layer.weight not in tied
            if layer and is_own and scaled == [layer.x] and layer.axis == axis:
                site.layers.append(layer)
            elif len(scaled) == 1 and (after := _axis_if_scalable(reader, scaled[0], axis)):
                axes[reader] = after
                for user in readers(reader):
                    heapq.heappush(pending, user)
            else:
                site.others += [(reader, operand) for operand in scaled]
        # After a norm, one multiplication gives a residual connection its values back.
        is_restorable = family_of(node.target) in ops("layer_norm rms_norm") and all(
            reader.op != "output" and reader not in products and axes[tensor] == -1
            for reader, tensor in site.others
        )
        is_tied = any(constant in tied and rank_of(constant) > 1 for constant, _ in site.operands)
        if site.layers and not is_tied and (is_restorable or not site.others):
            yield site


def _writer(editor: Editor, node: Node) -> _Site | None:
    op, given = family_of(node.target), arguments_of(node)
    if layer := editor.draft.analysis(float_products).get(node):
        bias = [(layer.bias, 0)] if layer.bias else []
        return _Site(node, layer.axis, [(layer.weight, int(layer.is_transposed)), *bias])
    if gain := channel_gain(editor.draft, node):
        return _Site(node, -1, [(gain[1], 0)])
    if op in ops("layer_norm rms_norm batch_norm group_norm") and given["weight"]:
        affine = [(each, 0) for each in (given["weight"], given.get("bias")) if each]
        axis = -1 if op in ops("layer_norm rms_norm") else 1 - rank_of(node)
        return _Site(node, axis, affine) if rank_of(given["weight"]) == 1 else None
    return None


def _axis_if_scalable(node: Node, operand: Node, axis: int) -> int | None:
    """Give the result's axis of channels, if a scale on those of `operand` passes to it."""
    op = family_of(node.target)
    if not is_float(node) or sum(argument is operand for argument in node.args) != 1:
        return None
    if op is aten.mul:
        return axis if node.meta["val"].shape[axis] == operand.meta["val"].shape[axis] else None
    if node.args[0] is not operand:
        return None
    if op in _POOLS:
        return axis if axis < -int(op_name(node)[-2]) else None
    return axis if op in ops("relu leaky_relu") else axis_after(node, axis)


class _RoundingNoise:
    """Estimates one layer's noise on its held-out rows, as a share of its outputs' power."""

    def __init__(
        self, editor: Editor, layer: Product, inputs: InputStatistics, numbers: Precision
    ) -> None:
        self.inputs, self.numbers = inputs, numbers
        weight = layer.matrix(editor.value(layer.weight))
        if (factors := batch_norm_factors(editor.draft, layer.node)) is not None:
            weight = weight * factors[:, None] if len(factors) == len(weight) else weight
        weight = weight.reshape(inputs.groups, -1, inputs.columns)
        self.weight = weight[:, :: max(1, weight.shape[1] // _JUDGED_OUTPUTS)].contiguous()
        # A language model's first token is so loud that it would decide alone.
        lengths = inputs.held_out.norm(dim=1, keepdim=True)
        self.shares = 1 / lengths.clamp_min(float(lengths.median()) or 1.0)
        outputs = inputs.by_group(inputs.held_out * self.shares) @ self.weight.mT
        self.signal = float(outputs.square().sum()) or 1.0

    @property
    def weight_peaks(self) -> Tensor:
        return self.weight.abs().amax(1).view(len(self.inputs.high), -1).amax(1)

    def __call__(self, scales: Tensor) -> float:
        inputs, numbers = self.inputs, self.numbers
        by_column = scales.repeat_interleave(len(inputs.total) // len(scales))
        rows, weight = inputs.held_out / by_column, self.weight * inputs.by_group(by_column[None])
        low, high = (inputs.low / scales).min(), (inputs.high / scales).max()
        if numbers.dynamic:
            low, high = rows.aminmax(dim=1, keepdim=True)
        step = (high - low) / 2 ** (numbers.activation_bits or 8)
        errors = (step.square() / 12 + (rows - rows.clamp(low, high)).square()) * self.shares**2
        of_inputs = errors.sum(0).dot(weight.square().sum(1).flatten())
        block = numbers.block if numbers.block and inputs.columns % numbers.block == 0 else None
        steps = weight.unflatten(-1, (-1, block or inputs.columns)).abs().amax(-1)
        steps /= 2 ** ((numbers.weight_bits or 8) - 1)
        powers = (rows * self.shares).square().sum(0).view(inputs.groups, steps.shape[-1], -1)
        of_weights = (steps.square().sum(1) * powers.sum(-1)).sum() / 12
        return float(of_inputs + _AFTER_FEEDBACK * of_weights) / self.signal


def _best_scales(layers: list[_RoundingNoise]) -> Tensor | None:
    inputs = layers[0].inputs
    weights = _relative(torch.stack([layer.weight_peaks for layer in layers]).amax(0))
    means = inputs.magnitude.view(len(weights), -1).mean(1)
    sizes = map(_relative, (inputs.high.maximum(-inputs.low), means))
    tried = [size**first / weights**second for size in sizes for first, second in _POWERS]
    if not layers[0].numbers.dynamic:
        peaks = _relative(inputs.high.maximum(-inputs.low))
        tried = [each.clamp_min(_ROOM_TO_WAKE / (peaks / each).max()) for each in tried]
    plain, *noises = (sum(f(scales) for f in layers) for scales in (weights**0, *tried))
    best = min(range(len(tried)), key=noises.__getitem__)
    return tried[best] if noises[best] < _WORTHWHILE * plain else None


def _relative(sizes: Tensor) -> Tensor:
    median = sizes[sizes > 0].median().nan_to_num(1.0)
    return (sizes / median).clamp_min(_QUIETEST)


def _apply(editor: Editor, site: _Site, scales: Tensor) -> None:
    draft = editor.draft
    for constant, axis in site.operands:
        shape = [-1 if at == axis else 1 for at in range(rank_of(constant))]
        editor.scale(site.writer, constant, 1 / scales.view(shape))
    for layer in site.layers:
        matrix = layer.matrix(editor.value(layer.weight))
        channels = matrix.reshape(
            layer.groups,
            len(matrix) // layer.groups,
            -1,
            matrix.shape[1] * layer.groups // len(scales),
        )
        scaled = channels * scales.view(layer.groups, 1, -1, 1)
        editor.replace(layer.node, layer.weight, layer.shaped(scaled.reshape(matrix.shape)))
    restored: dict[Node, Node] = {}
    for reader, tensor in sorted(site.others):
        if tensor not in restored:
            gain = draft.store(scales)
            with draft.graph.inserting_before(reader):
                restored[tensor] = draft.add(reader, aten.mul.Tensor, tensor, gain)
        reader.replace_input_with(tensor, restored[tensor])
