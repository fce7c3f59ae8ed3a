"""Put better codes, scales and biases into a graph whose weights were rounded to the nearest."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import arguments_of, aten, family_of
from fxmend.passes.graph.qdq import dequantizes, operand_of
from fxmend.passes.graph.tensors import place_of
from fxmend.rounding.codes import RoundedMatrix, improved
from fxmend.rounding.editing import Editor
from fxmend.rounding.products import Product, float_products, forms_of, nodes_by_origin
from fxmend.rounding.statistics import InputStatistics

Remembered = dict[Any, RoundedMatrix | None]
"""By a weight's values and its format. The methods of a program share it, and so their codes."""
_COMPARED_ROWS = 64


@dataclass(frozen=True)
class WeightStorage:
    """How a backend stores quantized weights."""

    block_scales: Callable[[Tensor], Tensor] = lambda scales: scales
    """Rounds scales of shape [rows, blocks] to those that it can hold."""
    ties_tables: bool = True
    """Whether a layer that has the codes of an embedding table takes no room of its own."""


def in_bfloat16(scales: Tensor) -> Tensor:
    return scales.bfloat16().float()


def in_sixteenths(scales: Tensor) -> Tensor:
    """Make each scale a whole number of sixteenths of the largest one of its row."""
    unit = scales.amax(1, keepdim=True) / 16
    return (scales / unit).round().clamp(1, 16) * unit


def improve_weights(
    quantized: Draft,
    floats: Draft,
    statistics: Callable[[], Mapping[Node, InputStatistics]],
    storage: WeightStorage,
    remembered: Remembered,
) -> Counter[str]:
    """Round the weights of `quantized` anew, and count the layers that each method improved."""
    editor, used, shaped = Editor(quantized), Counter[str](), dict[Any, list[Tensor]]()
    tables = _tables_by_codes(quantized) if storage.ties_tables else {}
    layers = filter(None, map(Product.of, quantized.operations))
    # All are read before any is changed, since layers may share a weight.
    read = [(layer, _nearest(quantized, layer)) for layer in layers]
    for layer, nearest in read:
        if not nearest or not (found := _float_weight(floats, layer, nearest)):
            continue
        (node, weight), bias = found, _correctable_bias(quantized, layer)
        digest = hashlib.sha256(weight.numpy().data).digest()
        key = digest, weight.shape, nearest.scales.shape, nearest.least, nearest.most, bool(bias)
        if key not in remembered:
            storable = _storable(layer, nearest, bias, storage)
            remembered[key] = improved(
                weight, nearest, statistics().get(node), bool(bias), storable
            )
        if better := remembered[key]:
            tensors = shaped.setdefault((key, layer.is_transposed), _as_stored(layer, better))
            for dequantize in (layer.weight, *tables.pop(place_of(nearest.codes), ())):
                for old, value in zip(_operands(dequantize), tensors, strict=False):
                    editor.replace(dequantize, old, value)
            if bias:
                _correct_bias(editor, layer, nearest, better)
            used.update(better.methods)
    editor.finish()
    return used


def _tables_by_codes(draft: Draft) -> dict[Any, list[Node]]:
    """List the nodes that dequantize a table. A tied one gets the codes of its layer."""
    found: dict[Any, list[Node]] = {}
    for table in (operand_of(n) for n in draft.operations if family_of(n.target) is aten.embedding):
        if dequantizes(table) and operand_of(table) in draft.stored:
            found.setdefault(place_of(draft.stored[operand_of(table)]), []).append(table)
    return found


def _operands(dequantize: Node) -> list[Any]:
    """Give the codes, scales and zero points. The last two are numbers for a whole tensor."""
    given = arguments_of(dequantize)
    return [given["input"], *(given.get(k, given.get(f"{k}s")) for k in ("scale", "zero_point"))]


def _nearest(draft: Draft, layer: Product) -> RoundedMatrix | None:
    """Read a weight that is symmetric, and has scales for all of it, its rows or their blocks."""
    if not dequantizes(layer.weight) or layer.weight.meta["val"].dtype is not torch.float32:
        return None
    given = arguments_of(layer.weight)
    if not draft.stored.keys() >= set(layer.weight.all_input_nodes) or given["quant_max"] is None:
        return None
    codes, scales, zeros = (draft.stored.get(each, each) for each in _operands(layer.weight))
    if codes.dim() < 2 or not codes.numel() or (zeros is not None and torch.as_tensor(zeros).any()):
        return None
    block = given.get("block_size")
    if block and (layer.is_transposed or codes.dim() != 2 or block[0] != 1):
        return None
    if given.get("axis", layer.is_transposed) % codes.dim() != layer.is_transposed:
        return None
    codes, scales = layer.matrix(codes.detach()), torch.as_tensor(scales).detach().float()
    scales = scales.reshape(len(codes), -1) if scales.numel() > 1 else scales.reshape(1, 1)
    limits = given["quant_min"], given["quant_max"]
    return RoundedMatrix(codes, scales.expand(len(codes), -1), *limits)


def _float_weight(
    floats: Draft, layer: Product, nearest: RoundedMatrix
) -> tuple[Node, Tensor] | None:
    """Find the float product and the matrix that these codes were rounded from."""
    some = slice(None, None, max(1, len(nearest.codes) // _COMPARED_ROWS))
    products, values, steps = (
        floats.analysis(float_products),
        nearest.values(some),
        nearest.steps(some),
    )
    best, least_error = None, 1.0
    for node in floats.analysis(nodes_by_origin).get(Mark.ORIGIN.of(layer.node), ()):
        product = products.get(node)
        if product and product.groups == layer.groups:
            for weight in map(product.matrix, forms_of(floats, node, product.weight)):
                is_alike = weight.shape == nearest.codes.shape
                error = float(((weight[some] - values) / steps).abs().max()) if is_alike else 1.0
                if error < least_error:
                    best, least_error = (node, weight.contiguous()), error
    return best


def _correctable_bias(draft: Draft, layer: Product) -> Node | None:
    """Give the bias if it is stored in float, or in 32-bit codes with no zero point."""
    bias = layer.bias
    if bias and dequantizes(bias) and draft.stored.keys() >= set(bias.all_input_nodes):
        is_wide = arguments_of(bias)["quant_max"] > 2**16 and len(bias.users) == 1
        return bias if is_wide else None
    return bias if bias in draft.stored else None


def _storable(
    layer: Product, nearest: RoundedMatrix, bias: Node | None, storage: WeightStorage
) -> Callable[[Tensor], Tensor] | None:
    """Scales are searched for below 8 bits, where a clipped peak can cost less than its range."""
    has_rows = isinstance(_operands(layer.weight)[1], Node) and len(nearest.codes) > 1
    if nearest.most - nearest.least > 127 or not has_rows or (layer.bias and not bias):
        return None
    return storage.block_scales if nearest.scales.shape[1] > 1 else lambda scales: scales


def _as_stored(layer: Product, rounded: RoundedMatrix) -> list[Tensor]:
    """Give the codes, and the scales where each row has its own."""
    scales = _operands(layer.weight)[1]
    like = scales.meta["val"] if isinstance(scales, Node) else None
    if like is None or like.numel() != rounded.scales.numel():
        return [layer.shaped(rounded.codes)]
    return [layer.shaped(rounded.codes), rounded.scales.reshape(like.shape).to(like.dtype)]


def _correct_bias(editor: Editor, layer: Product, old: RoundedMatrix, new: RoundedMatrix) -> None:
    assert layer.bias
    shift = 0.0 if new.bias_shift is None else new.bias_shift
    if not dequantizes(layer.bias):
        editor.replace(layer.node, layer.bias, editor.value(layer.bias) + shift)
        return
    codes, scales, _ = _operands(layer.bias)
    steps = editor.value(scales) if isinstance(scales, Node) else torch.tensor(scales)
    values = editor.value(codes) * steps.double() + shift
    if isinstance(scales, Node):
        # The scale of a quantized bias is that of the input times that of the weights.
        steps = steps * (new.scales.amax(1) / old.scales.amax(1))
        editor.replace(layer.bias, scales, steps)
    editor.replace(layer.bias, codes, (values / steps).round().clamp(-(2**31), 2**31 - 1).int())
