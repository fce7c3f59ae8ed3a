"""The example inputs at another size of each dynamic dimension."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxmend.passes.draft import Draft
from fxmend.passes.tensors import dense_like, is_static, tensors_in


def resized_inputs(draft: Draft) -> tuple[Any, ...] | None:
    """None where no dimension is dynamic."""
    fakes = [node.meta.get("val") for node in draft.inputs]
    if is_static(fakes) or draft.subject.inputs is None:
        return None
    sizes: list[Any] = [s for t in tensors_in(fakes) for s in t.shape if not isinstance(s, int)]
    shapes = sizes[0].node.shape_env
    other = {}
    for symbol in {symbol for size in sizes for symbol in size.node.expr.free_symbols}:
        example = int(shapes.backed_var_to_val[symbol])
        # Smaller where it can be: an unbounded dimension has memory only for the example's size.
        other[symbol] = example + (-1 if example > shapes.var_to_range[symbol].lower else 1)

    def resized(value: Any, fake: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        shape = [s if isinstance(s, int) else int(s.node.expr.subs(other)) for s in fake.shape]
        repeated = value
        for axis, size in enumerate(shape):
            repeated = repeated.index_select(axis, torch.arange(size) % max(1, value.shape[axis]))
        return dense_like(repeated, fake)

    return tuple(map(resized, draft.subject.inputs, fakes))
