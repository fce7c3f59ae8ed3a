"""Spell each suppression as a loop, once the backend has taken its part of the graph.

QNN's passes fail on the body of a `scan`, and the other backends would delegate and round it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from fxmend.lowering.toolchain.compat.edge import unchecked_edge
from fxmend.passes.forms.suppressing import in_a_loop
from fxmend.passes.graph.ops import overload_of
from fxmend.passes.graph.suppression import SURVIVORS


def expand_loops(program: ExportedProgram) -> None:
    """Change an Edge program that the caller owns."""
    for module in [m for m in program.graph_module.modules() if isinstance(m, GraphModule)]:
        for node in [n for n in module.graph.nodes if overload_of(n.target) is SURVIVORS]:
            _expand(module, node)
            module.recompile()


class _Loop(nn.Module):
    def forward(self, *arguments: Any) -> Tensor:
        return in_a_loop(*arguments)


def _expand(module: GraphModule, node: Node) -> None:
    from executorch.exir import to_edge

    def example(argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        return torch.zeros(argument.meta["val"].shape, dtype=argument.meta["val"].dtype)

    exported = torch.export.export(_Loop(), tuple(map(example, node.args)))
    loop = to_edge(exported, compile_config=unchecked_edge()).exported_program().graph_module
    copies: dict[Node, Any] = dict(
        zip(loop.graph.find_nodes(op="placeholder"), node.args, strict=True)
    )
    with module.graph.inserting_before(node):
        results: Any = module.graph.graph_copy(loop.graph, copies)
    for body in loop.graph.find_nodes(op="get_attr"):
        copies[body].target = f"{node.name}_{body.target}"
        module.add_submodule(copies[body].target, loop.get_submodule(body.target))
    node.replace_all_uses_with(results[0])
    module.graph.erase_node(node)
