"""The float types other than float32 that a model computes in, and running it without them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_map

from fxmend.passes.graph.compat import TorchDispatchMode
from fxmend.passes.graph.draft import ASSERT_METADATA, Draft, writes_in_place
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.ops import CASTS, aten, family_of, overload_of
from fxmend.passes.graph.tensors import tensors_of
from fxmend.passes.graph.work import multiply_adds

HALF_FLOATS = (torch.bfloat16, torch.float16)
OTHER_FLOATS = (*HALF_FLOATS, torch.float64)


def other_floats_of(node: Node) -> set[torch.dtype]:
    return {tensor.dtype for tensor in tensors_of(node) if tensor.dtype in OTHER_FLOATS}


def is_convertible(node: Node) -> bool:
    """Whether the node gives the same in float32, but for rounding."""
    is_plain = overload_of(node.target) is not None and bool(tensors_of(node))
    return is_plain and not writes_in_place(node) and node.target is not aten.view.dtype


def computed_types(draft: Draft) -> set[torch.dtype]:
    """Give the other float types that the model does its work in.

    A cast there and back is meant to round, and float64 without weights or products of that type is
    meant to be precise. Neither counts.
    """
    if not any(map(other_floats_of, draft.graph.nodes)):
        return set()
    constant = draft.analysis(constants)
    work = [
        node
        for node in draft.operations
        if node not in constant and family_of(node.target) not in CASTS and is_convertible(node)
    ]
    found = {
        dtype for n in work for near in (n, *n.all_input_nodes) for dtype in other_floats_of(near)
    }
    products = (node for node in work if multiply_adds(node))
    weights = (n for n, value in draft.stored.items() if isinstance(value, torch.nn.Parameter))
    if not any(torch.float64 in other_floats_of(node) for node in (*products, *weights)):
        found.discard(torch.float64)
    return found


class InFloat32(TorchDispatchMode):
    """While open, each operator computes in float32 where it would in one of `types`.

    A tensor that is written in place keeps its type.
    """

    def __init__(self, types: Collection[torch.dtype]) -> None:
        super().__init__()
        self.types = types

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or func is ASSERT_METADATA:
            return func(*args, **kwargs or {}) if func.is_view else None
        first = next(iter(args), None)
        is_kept = func._schema.is_mutable and getattr(first, "dtype", None) in self.types
        wanted = first.dtype if is_kept else torch.float32  # type: ignore[union-attr]

        def converted(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype in (*self.types, torch.float32):
                return value.to(wanted)
            return wanted if isinstance(value, torch.dtype) and value in self.types else value

        args, kwargs = tree_map(converted, (args, kwargs or {}))
        return func(*args, **kwargs)
