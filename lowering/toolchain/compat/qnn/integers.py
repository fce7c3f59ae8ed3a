"""Let the nodes that are pinned to the CPU keep their 64-bit integers."""

from __future__ import annotations

import operator
from typing import Any

import torch
from executorch.backends.qualcomm._passes import I64toI32
from torch import Tensor
from torch.fx import GraphModule, Node

from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.tensors import tensors_of


def _is_long(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.dtype is torch.int64


def _is_pinned(node: Node) -> bool:
    if node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node.op == "call_function" and bool(Mark.CPU.of(node))


class NarrowOffTheCpu(I64toI32):
    """The stock pass narrows each input for all its readers, and nothing that the CPU makes."""

    def _cast_constant_to_int32(self, graph_module: GraphModule) -> None:
        longs = {node: node.meta["val"] for node in graph_module.graph.nodes if _is_long(node)}
        readers = {node: list(node.users) for node in longs}
        super()._cast_constant_to_int32(graph_module)
        for node, value in longs.items():
            on_cpu = [reader for reader in readers[node] if _is_pinned(reader)]
            others = [r for r in readers[node] if r not in on_cpu and r.op != "output"]
            if _is_pinned(node):
                self._cast(node, others, torch.int32, like=node)
            elif node.op == "call_function":
                makers = [r for r in on_cpu if any(t.dtype is torch.int64 for t in tensors_of(r))]
                self._cast(node, makers, torch.int64, like=next(iter(makers), node))
            elif on_cpu:
                self._hand_over_whole(node, value, on_cpu, others)

    def _hand_over_whole(
        self, source: Node, value: Tensor, on_cpu: list[Node], others: list[Node]
    ) -> None:
        """Undo for the CPU's readers what the stock pass did to an input or a constant."""
        source.meta["val"] = value
        for cast in [user for user in source.users if user not in (*on_cpu, *others)]:
            for reader in on_cpu:
                reader.replace_input_with(cast, source)
            if cast.op != "output" and not cast.users:
                source.graph.erase_node(cast)
        self._cast(source, [r for r in others if r in source.users], torch.int32, like=on_cpu[0])

    def _cast(self, node: Node, readers: list[Node], dtype: torch.dtype, like: Node) -> None:
        if not readers:
            return
        with node.graph.inserting_before(min(readers)):
            cast: Any = node.graph.call_function(self.copy_op, (node,), {"dtype": dtype})
        cast.meta = {key: like.meta[key] for key in ("custom", "stack_trace") if key in like.meta}
        cast.meta["val"] = node.meta["val"].to(dtype)
        for reader in readers:
            reader.replace_input_with(node, cast)
