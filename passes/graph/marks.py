"""Marks in `node.meta["custom"]`, the one place that survives saving, exporting and quantizing."""

from __future__ import annotations

from enum import Enum
from typing import Any

from torch.fx import Node


class Mark(Enum):
    ORIGIN = "fxmend_origin"
    """The name of the node of the user's graph that this one stands for."""
    NODE = "fxmend_node"
    """The node's name in the graph that was sent to the worker."""
    CPU = "fxmend_cpu"
    """Why the node is pinned to the CPU."""
    FLOAT = "fxmend_float"
    """Why the node is kept out of quantization."""
    WIDE = "fxmend_wide"
    """Why the node gets 16 bits for its activations, and at least 8 for its weights."""
    CONVERSION = "fxmend_conversion"
    """The node converts an input, an output or state between the model's floats and float32."""
    IN_PLACE = "fxmend_in_place"
    """The node updates a buffer in a way that the CPU can do in place."""
    LLM_KERNELS = "fxmend_llm_kernels"
    """The node runs in ExecuTorch's LLM runner, which links kernels for attention."""

    def of(self, node: Node) -> Any:
        return node.meta.get("custom", {}).get(self.value)

    def set(self, node: Node, value: str) -> None:
        # Copies of a node share the dictionary.
        node.meta["custom"] = {**node.meta.get("custom", {}), self.value: value}


def origin_of(node: Node) -> str:
    return str(Mark.ORIGIN.of(node) or node.name)
