"""Weights with a scale for each row or block, in the operators that torchao's `quantize_` gives."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics.capabilities import Precision
from fxmend.passes.graph.coded import TILE, interned
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constant_value, constants
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten, family_of, op_name
from fxmend.passes.graph.qdq import is_blockwise, operand_of
from fxmend.passes.graph.tensors import is_static, place_of, rank_of
from fxmend.rounding.products import Product

Keep = Callable[[Tensor], Tensor]
"""Gives a tensor's values from where they take no memory until they are read."""
# A smaller table saves too little for the operators that it adds.
_LEAST_TABLE = 2**14
_INT8 = (torch.int8, -128, 127)


def torchao_operators() -> Any:
    import torchao.quantization  # noqa: F401

    return torch.ops.torchao


def quantize_products(draft: Draft, numbers: Precision, keep: Keep = lambda x: x) -> None:
    """Give each product its weight in codes, and its input quantized row by row as it runs."""
    made: dict[tuple[Node, int, bool], tuple[Any, ...]] = {}
    looked_up = (operand_of(n) for n in draft.operations if family_of(n.target) is aten.embedding)
    tables = {place_of(draft.stored[table]) for table in looked_up if table in draft.stored}
    for node in draft.operations:
        if not (layer := _as_linear(draft, node)):
            continue
        x, weight, bias, transposed = layer.x, layer.weight, layer.bias, layer.is_transposed
        # With the codes of its table, a tied weight is stored once.
        is_tied = weight in draft.stored and place_of(draft.stored[weight]) in tables
        bits = 8 if Mark.WIDE.of(node) or is_tied else numbers.weight_bits or 8
        if (key := (weight, bits, transposed)) not in made:
            value = constant_value(draft, weight)
            value = value.t() if transposed else value
            fits = bits < 8 and numbers.block and value.shape[1] % numbers.block == 0
            # XNNPACK packs two codes of four bits into a byte.
            bits = bits if value.shape[1] % 2 == 0 else 8
            made[key] = _stored(draft, value, bits, numbers.block if fits else None, keep)
        with draft.graph.inserting_before(node):
            restored = draft.add(node, torchao_operators().dequantize_affine.default, *made[key])
            linear = draft.add(node, aten.linear.default, _by_rows(draft, node, x), restored, bias)
        node.replace_all_uses_with(linear)
        draft.sweep([node])
    draft.forget()


def quantize_tables(draft: Draft, keep: Keep) -> None:
    """Give large embedding tables 8 bits, with a scale for each row."""
    made: dict[Node, tuple[Any, ...]] = {}
    for node in draft.operations:
        table: Any = node.args[0] if family_of(node.target) is aten.embedding else None
        if table and _is_open(draft, node, table) and table.meta["val"].numel() >= _LEAST_TABLE:
            if table not in made:
                made[table] = _stored(draft, constant_value(draft, table), 8, None, keep)
            with draft.graph.inserting_before(node):
                dequantize = torchao_operators().dequantize_affine.default
                node.update_arg(0, draft.add(node, dequantize, *made[table]))
            draft.sweep([table])
    draft.forget()


def gather_before_scaling(draft: Draft) -> None:
    """Look up the codes of a quantized table and their scales, in place of restoring all of it."""
    for node in draft.operations:
        table: Any = node.args[0] if family_of(node.target) is aten.embedding else None
        if not table or op_name(table) != "dequantize_affine":
            continue
        codes, block, scales, zeros = table.args[:4]
        if block[0] != 1 or not all(a in draft.stored for a in table.all_input_nodes):
            continue
        rows, dtype = codes.meta["val"].shape[0], node.meta["val"].dtype

        def add(target: Any, *args: Any, like: Node = node) -> Node:
            return draft.add(like, target, *args)

        def for_each_block(stored: Node, at: Any = node.args[1], shape: Any = (rows, -1)) -> Node:
            values = draft.store(draft.stored[stored].reshape(shape).float())
            return add(aten.unsqueeze.default, add(aten.embedding.default, values, at), -1)

        with draft.graph.inserting_before(node):
            found = add(
                aten.to.dtype, add(aten.embedding.default, codes, node.args[1]), torch.float32
            )
            found = add(aten.unflatten.int, found, -1, [-1, block[1]])
            if zeros is not None and draft.stored[zeros].any():
                found = add(aten.sub.Tensor, found, for_each_block(zeros))
            found = add(
                aten.flatten.using_ints, add(aten.mul.Tensor, found, for_each_block(scales)), -2
            )
            node.replace_all_uses_with(
                found if dtype is torch.float32 else add(aten.to.dtype, found, dtype)
            )
        draft.sweep([node])
        draft.edits += 1
        draft.forget()


def _is_open(draft: Draft, node: Node, weight: Any) -> bool:
    """Whether the node has a float matrix for a weight, and may be quantized."""
    if Mark.FLOAT.of(node) or Mark.CPU.of(node) or weight not in draft.analysis(constants):
        return False
    value = weight.meta["val"]
    return value.dim() == 2 and value.dtype is torch.float32 and not is_blockwise(weight)


def _as_linear(draft: Draft, node: Node) -> Product | None:
    """Give the node as a product, if a linear layer with a quantized weight can take its place."""
    layer = Product.of(node)
    if not layer or rank_of(layer.x) < 2 or not is_static(layer.weight.meta["val"]):
        return None
    is_added = layer.is_transposed and layer.bias and layer.bias not in draft.stored
    return layer if not is_added and _is_open(draft, node, layer.weight) else None


def _stored(
    draft: Draft, weight: Tensor, bits: int, block: int | None, keep: Keep
) -> tuple[Any, ...]:
    """Round to the nearest, and give the arguments of `dequantize_affine`."""
    ao, size = torchao_operators(), [1, block or weight.shape[1]]
    limits = torch.int8, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    how = "SYMMETRIC_NO_CLIPPING_ERR", size, *limits, None, torch.float32, torch.int8

    def encoded(rows: Tensor) -> list[Tensor]:
        scales, zeros = ao.choose_qparams_affine(rows, *how)
        # XNNPACK keeps the scales of blocks in bfloat16.
        scales = scales.bfloat16().float() if block else scales
        codes = ao.quantize_affine(rows, size, scales, zeros, *limits)
        return [each.reshape(len(rows), -1) for each in (scales, zeros, codes)]

    # torchao makes several float copies of what it is given, so it gets a tile at a time.
    tiles = map(encoded, weight.split(max(1, 4 * TILE // weight.shape[1])))
    scales, zeros, codes = (draft.store(torch.cat(each)) for each in zip(*tiles, strict=True))
    draft.stored[codes] = interned(draft.stored[codes], keep)
    return codes, size, scales, zeros, *limits


def _by_rows(draft: Draft, like: Node, x: Node) -> Node:
    ao, shape = torchao_operators(), x.meta["val"].shape
    size = [1] * (len(shape) - 1) + [shape[-1]]
    choose = ao.choose_qparams_affine.default
    chosen = draft.add(like, choose, x, "ASYMMETRIC", size, *_INT8, None, None, torch.int8)
    encoding = [draft.add(like, operator.getitem, chosen, place) for place in (0, 1)]
    codes = draft.add(like, ao.quantize_affine.default, x, size, *encoding, *_INT8)
    return draft.add(like, ao.dequantize_affine.default, codes, size, *encoding, *_INT8)
