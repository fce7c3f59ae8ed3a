"""Follow the SQNR of a quantized graph against the float one, from node to node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import Runner
from fxmend.passes.graph.marks import origin_of
from fxmend.passes.graph.qdq import behind_qdq
from fxmend.passes.graph.tensors import is_float_tensor
from fxmend.runtime.compare import sqnr

_SAMPLE = 1024


def sqnr_by_node(model: Draft, quantized: Draft, inputs: Sequence[Any]) -> dict[str, float]:
    """Give the SQNR in dB at each of the model's nodes that the quantized draft still has."""
    want, got = _tensors(model, inputs), _tensors(quantized, inputs)
    return {key[0]: sqnr(want[key], got[key]) for key in want if key in got}


def _tensors(draft: Draft, inputs: Sequence[Any]) -> dict[tuple[str, tuple[int, ...]], Tensor]:
    """Collect some values of each float tensor, by its origin and shape."""
    found = {}

    def record(node: Node, value: Any) -> Any:
        # Of the nodes that stand for one of the user's, the last gives its result.
        if node.op == "call_function" and is_float_tensor(value):
            key = origin_of(behind_qdq(node)), tuple(value.shape)
            found[key] = value.flatten()[:: value.numel() // _SAMPLE | 1].clone()
        return value

    Runner(draft, record)(inputs)
    return found
