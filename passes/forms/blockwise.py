"""Split the linear layers whose weights have a scale for each block, and that are too wide for HTP.

HTP computes something else, or fails to compile, where such a layer has more outputs than inputs,
and where it has over 256 outputs and over 1,024 inputs.
"""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constant_value
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten
from fxmend.passes.graph.qdq import Encoding, is_blockwise, is_q

_WIDEST_PART, _MOST_INPUTS = 256, 1024


def split_wide_layers(draft: Draft) -> None:
    """Compute each in parts, which have the codes of its weight."""
    for layer in draft.graph.find_nodes(op="call_function", target=aten.linear.default):
        weight: Any = layer.args[1]
        if is_blockwise(weight) and all(map(is_q, layer.users)) and not Mark.CPU.of(layer):
            outputs, inputs = weight.meta["val"].shape
            if layer.users and outputs > (inputs if inputs <= _MOST_INPUTS else _WIDEST_PART):
                # A last part that is much narrower than the others comes out wrong at times.
                parts = math.ceil(outputs / min(inputs, _WIDEST_PART))
                _split(draft, layer, math.ceil(outputs / parts))
    draft.forget()


def _split(draft: Draft, layer: Node, width: int) -> None:
    """The bias is added after the parts are joined, since HTP loses that of all but the last."""
    x, weight, *bias = (operand for operand in layer.args if isinstance(operand, Node))
    offsets: Tensor | None = constant_value(draft, bias[0]) if bias else None
    encoding = Encoding.of(next(iter(layer.users)))
    if offsets is not None:
        (low, high), (least, most) = encoding.range, map(float, offsets.aminmax())
        encoding = encoding.fitted(low - most, high - least)

    def coded(node: Node, encoding: Encoding = encoding) -> Node:
        for operator in encoding.operators:
            node = draft.add(layer, operator, node, *encoding.arguments)
        return node

    with draft.graph.inserting_before(layer):
        starts = range(0, len(weight.meta["val"]), width)
        weights = (_rows(draft, weight, slice(start, start + width)) for start in starts)
        parts = [coded(draft.add(layer, aten.linear.default, x, rows)) for rows in weights]
        result = draft.add(layer, aten.cat.default, parts, -1)
        if offsets is not None:
            own = encoding.fitted(least, most)
            quantize, dequantize = own.operators
            codes = draft.store(quantize(offsets, *own.arguments))
            restored = draft.add(layer, dequantize, codes, *own.arguments)
            result = draft.add(layer, aten.add.Tensor, coded(result), restored)
    layer.replace_all_uses_with(result)
    draft.sweep([layer])
    draft.edits += 1


def _rows(draft: Draft, dequantize: Node, rows: slice) -> Node:
    def cut(argument: Any) -> Any:
        if not isinstance(argument, Node) or not (value := draft.stored[argument]).dim():
            return argument
        by_row = value.reshape(len(dequantize.meta["val"]), -1)
        return draft.store(by_row[rows].reshape(-1, *value.shape[1:]).clone())

    return draft.add(dequantize, dequantize.target, *map(cut, dequantize.args), **dequantize.kwargs)
