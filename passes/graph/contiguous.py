"""Have a program take, hold and give contiguous tensors, whatever the example's strides were.

An app hands over plain memory, and so does ExecuTorch to a delegate. Both take it for contiguous.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from fxmend.passes.graph.ops import aten
from fxmend.passes.graph.tensors import is_channels_last

_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def make_contiguous(program: ExportedProgram) -> None:
    """Change a program that the caller owns. The next trace gives the other nodes their strides."""
    placeholders = program.graph.find_nodes(op="placeholder")
    permuted = [node for node in placeholders if is_permuted(node.meta.get("val"))]
    graphs = [m for m in program.graph_module.modules() if isinstance(m, GraphModule)]
    nodes = [node for module in graphs for node in module.graph.nodes]
    asking = [node for node in nodes if _asks_for_channels_last(node)]
    if not (permuted or asking):
        return
    for node in nodes:
        if node.target is aten.as_strided.default:
            _keep_strides(node)
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # a view may need the old strides
        elif node.target is aten._assert_tensor_metadata.default:
            node.args = (*node.args[:2], None, *node.args[3:]) if node.args[2:] else node.args
            node.kwargs = {key: value for key, value in node.kwargs.items() if key != "stride"}
    for node in asking:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _plain_format)
    for node in permuted:
        node.meta["val"] = contiguous(node.meta["val"])
    for tensors in (program.state_dict, program.constants):
        for name, value in tensors.items():
            if type(value) in (Tensor, nn.Parameter) and is_permuted(value):
                plain = contiguous(value)
                is_parameter = isinstance(value, nn.Parameter)
                tensors[name] = nn.Parameter(plain, requires_grad=False) if is_parameter else plain
    for module in graphs:
        module.recompile()


def is_permuted(value: Any) -> bool:
    return isinstance(value, Tensor) and (is_channels_last(value) or not value.is_contiguous())


def contiguous(tensor: Tensor) -> Tensor:
    """A copy of a real or a fake tensor."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _asks_for_channels_last(node: Node) -> bool:
    arguments = (*node.args, *node.kwargs.values())
    return any(isinstance(a, torch.memory_format) and a in _CHANNELS_LAST for a in arguments)


def _plain_format(argument: Any) -> Any:
    is_format = isinstance(argument, torch.memory_format)
    return torch.contiguous_format if is_format else argument


def _keep_strides(node: Node) -> None:
    """`as_strided` reads memory, so its operand's axes are put in the order that they had there."""
    operand: Any = node.args[0]
    order = list(operand.meta["val"].dim_order())
    if order == sorted(order):
        return
    steps: tuple[Any, ...] = (
        (aten.permute.default, (order,), {}),
        (aten.clone.default, (), {"memory_format": torch.contiguous_format}),
    )
    for target, args, kwargs in steps:
        with node.graph.inserting_before(node), operand.meta["val"].fake_mode:
            value = target(operand.meta["val"], *args, **kwargs)
            operand = node.graph.call_function(target, (operand, *args), kwargs)
        operand.meta = node.meta | {"val": value}
    node.update_arg(0, operand)
