"""Make a program of a module that is already a graph of operators, without tracing it again."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_arg

from fxmend.passes.graph.compat import FakeTensorMode, OpOverload, TrainingIRVerifier, fake_tensor
from fxmend.passes.graph.tensors import values_of

_PREFIXES = {InputKind.PARAMETER: "p", InputKind.BUFFER: "b", InputKind.CONSTANT_TENSOR: "c"}


def is_liftable(module: GraphModule, like: ExportedProgram) -> bool:
    """Whether the module holds only operators and tensors, and `like` has no dynamic size."""
    signature = like.graph_signature
    ends = (spec.arg for spec in (*signature.input_specs, *signature.output_specs))
    if like.range_constraints or not all(isinstance(end, TensorArgument) for end in ends):
        return False
    return all(
        isinstance(_attribute(module, node), Tensor)
        if node.op == "get_attr"
        else isinstance(node.target, OpOverload) or node.target is operator.getitem
        for node in module.graph.nodes
        if node.op not in ("placeholder", "output")
    )


def lifted(
    module: GraphModule, example: Sequence[Tensor], like: ExportedProgram
) -> ExportedProgram:
    """Give what `torch.export` would, in a quarter of its time. The call is flat, as in `like`.

    Nodes get export's names too, since recipes hold them and backends read them.
    """
    graph, mode, specs = Graph(), FakeTensorMode(shape_env=ShapeEnv()), list[InputSpec]()
    module.graph.eliminate_dead_code()

    def add_input(name: str, value: Tensor, kind: InputKind, target: str | None) -> Node:
        node = graph.placeholder(name)
        node.target = node.name
        node.meta["val"] = fake_tensor(mode, value.shape, value.stride(), value.dtype)
        is_persistent = True if kind is InputKind.BUFFER else None
        specs.append(InputSpec(kind, TensorArgument(node.name), target, is_persistent))
        return node

    stored = _stored(module)
    by_target = {
        target: add_input(
            f"{_PREFIXES[kind]}_{target.replace('.', '_').lower()}", value, kind, target
        )
        for kind, tensors in stored.items()
        for target, value in tensors.items()
    }
    copies = {node: by_target[str(node.target)] for node in module.graph.find_nodes(op="get_attr")}
    for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
        copies[node] = add_input(f"arg_{place}", example[place], InputKind.USER_INPUT, None)
    # A pass that made new nodes may have given them the value of the one that they replace.
    with mode, torch.no_grad():
        for node in (node for node in module.graph.nodes if node.op == "call_function"):
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            name = node.target.__name__.partition(".")[0]
            copies[node] = graph.create_node(node.op, node.target, args, dict(kwargs), name)
            value = node.target(*values_of(args), **values_of(kwargs))
            copies[node].meta = node.meta | {"val": value}
    results: Any = map_arg(tuple(module.graph.output_node().args[0]), copies.__getitem__)  # type: ignore[arg-type]
    graph.output(results)
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(r.name), None) for r in results]
    return ExportedProgram(
        nn.Module(),
        graph,
        ExportGraphSignature(specs, outputs),
        stored[InputKind.PARAMETER] | stored[InputKind.BUFFER],
        {},
        like.module_call_graph[:1],
        constants=stored[InputKind.CONSTANT_TENSOR],
        verifiers=[TrainingIRVerifier],
    )


def _stored(module: GraphModule) -> dict[InputKind, dict[str, Any]]:
    """Give the tensors that the graph reads, by their kind and name."""
    buffers = dict(module.named_buffers(remove_duplicate=False))
    found: dict[InputKind, dict[str, Any]] = {kind: {} for kind in _PREFIXES}
    for node in module.graph.find_nodes(op="get_attr"):
        value = _attribute(module, node)
        kind = InputKind.BUFFER if node.target in buffers else InputKind.CONSTANT_TENSOR
        found[InputKind.PARAMETER if isinstance(value, nn.Parameter) else kind][
            str(node.target)
        ] = value
    return found


def _attribute(module: GraphModule, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(module)
