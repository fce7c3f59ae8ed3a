"""Export bounds the length of a `masked_select` by its values, before they are broadcast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from fxmend.passes.graph.ops import aten
from fxmend.passes.graph.tensors import is_static, values_of

_SELECTS = (torch.masked_select, Tensor.masked_select, aten.masked_select.default)


class BroadcastFirst(torch.overrides.TorchFunctionMode):
    """While open, `masked_select` gets operands of one shape."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SELECTS:
            given = dict(zip(("input", "mask"), args, strict=False)) | (kwargs or {})
            if str(given["input"].shape) != str(given["mask"].shape):
                return func(*torch.broadcast_tensors(given["input"], given["mask"]))
        return func(*args, **kwargs or {})


def to_export_again(program: ExportedProgram) -> GraphModule | None:
    """Give the module of a program that has such a false bound, without its checks of it."""
    inputs = values_of(tuple(program.graph.find_nodes(op="placeholder")))
    if not (_falsely_bounded(program.graph) and is_static(inputs)):
        return None
    module = program.module(check_guards=False)
    for node in _falsely_bounded(module.graph):
        sizes = [user for user in node.users if user.target is aten.sym_size.int]
        for check in [check for size in sizes for test in size.users for check in test.users]:
            if check.target is aten._assert_scalar.default:
                module.graph.erase_node(check)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _falsely_bounded(graph: Graph) -> list[Node]:
    selections = graph.find_nodes(op="call_function", target=aten.masked_select.default)
    return [n for n in selections if len({str(value.shape) for value in values_of(n.args)}) > 1]
