"""How much work an operator is."""

from __future__ import annotations

import math

from torch.fx import Node

from fxmend.passes.graph.ops import CONVOLUTIONS, arguments_of, aten, family_of, ops
from fxmend.passes.graph.tensors import example_shape

_PRODUCTS = ops("linear matmul mm bmm")


def multiply_adds(node: Node) -> int:
    """Those of convolutions, matrix products and attention; other operators count as none."""
    op = family_of(node.target)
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
