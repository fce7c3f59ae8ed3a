"""How much work an operator is."""

from __future__ import annotations

import math
from typing import Any

from torch.fx import Node

from fxmend.passes.graph.ops import CONVOLUTIONS, arguments_of, aten, family_of, ops
from fxmend.passes.graph.tensors import example_shape, example_size, per_axis, tensors_of

_PRODUCTS = ops("linear matmul mm bmm")
_SLIDING_POOLS = ops(
    "avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d max_pool1d_with_indices"
    " max_pool2d_with_indices max_pool3d_with_indices"
)


def multiply_adds(node: Node) -> int:
    """Those of convolutions, matrix products and attention; other operators count as none."""
    op = family_of(node.target)
    if getattr(op, "__name__", "") in ("_grouped_mm", "grouped_mm_fallback"):
        rows: Any = node.args[0]
        return math.prod(example_shape(node.meta["val"])) * example_shape(rows.meta["val"])[-1]
    if op not in CONVOLUTIONS | _PRODUCTS | {aten.addmm, aten.scaled_dot_product_attention}:
        return 0
    given = arguments_of(node)
    shapes = {k: example_shape(v.meta["val"]) for k, v in given.items() if isinstance(v, Node)}
    results = math.prod(example_shape(node.meta["val"]))
    if op in CONVOLUTIONS:
        transposed = given.get("transposed", "transpose" in op.__name__)
        places = math.prod(shapes["input"]) if transposed else results
        return places * math.prod(shapes["weight"][1:])
    if op is aten.scaled_dot_product_attention:
        return (math.prod(shapes["query"]) + results) * shapes["key"][-2]
    return results * shapes["mat1" if op is aten.addmm else "input"][-1]


def window_elements(node: Node) -> int:
    """What all the windows of a convolution or a sliding pool hold, if they were laid out."""
    op = family_of(node.target)
    if op in CONVOLUTIONS:
        given = arguments_of(node)
        return multiply_adds(node) * given["groups"] // max(1, given["weight"].meta["val"].shape[0])
    if op in _SLIDING_POOLS:
        axes = int(op.__name__.partition("pool")[2][0])
        kernel = per_axis(arguments_of(node)["kernel_size"], axes)
        return math.prod(example_shape(tensors_of(node)[0])) * math.prod(map(example_size, kernel))
    return 0
