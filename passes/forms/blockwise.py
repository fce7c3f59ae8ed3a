"""Split the linear layers whose weights have a scale for each block, and that are too wide for HTP.

HTP computes something else, or fails to compile, where such a layer has more outputs than inputs,
and for some with over 256 outputs.
"""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten
from fxmend.passes.graph.qdq import Encoding, dequantizes, is_blockwise, is_q

_WIDEST = 256


def split_wide_layers(draft: Draft) -> None:
    """Compute each in parts with the same codes and the same encoding of the result."""
    for layer in draft.graph.find_nodes(op="call_function", target=aten.linear.default):
        x, weight, *bias = (a for a in layer.args if isinstance(a, Node))
        quantize = next(iter(layer.users), layer)
        is_open = is_q(quantize) and not Mark.CPU.of(layer) and all(map(dequantizes, bias))
        if not (is_blockwise(weight) and is_open):
            continue
        outputs, inputs = weight.meta["val"].shape
        if outputs <= (width := min(_WIDEST, inputs)):
            continue
        encoding, parts = Encoding.of(quantize), []
        with draft.graph.inserting_before(layer):
            for start in range(0, outputs, width):
                rows = (_rows(draft, dq, slice(start, start + width)) for dq in (weight, *bias))
                part = draft.add(layer, aten.linear.default, x, *rows)
                for operator in encoding.operators:
                    part = draft.add(layer, operator, part, *encoding.arguments)
                parts.append(part)
            layer.replace_all_uses_with(draft.add(layer, aten.cat.default, parts, -1))
        draft.sweep([layer])
        draft.edits += 1
    draft.forget()


def _rows(draft: Draft, dequantize: Node, rows: slice) -> Node:
    def cut(argument: Any) -> Any:
        if not isinstance(argument, Node) or not (value := draft.stored[argument]).dim():
            return argument
        by_row = value.reshape(len(dequantize.meta["val"]), -1)
        return draft.store(by_row[rows].reshape(-1, *value.shape[1:]).clone())

    return draft.add(dequantize, dequantize.target, *map(cut, dequantize.args), **dequantize.kwargs)
