"""A program of static shapes as plain data, which is many times quicker to pack than a `.pt2`."""

from __future__ import annotations

import operator
import pickle
import pkgutil
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from fxmend.lowering.worker.channel import pickled
from fxmend.passes.graph.compat import FakeTensorMode, OpOverload, fake_tensor

_KEPT_META = ("stack_trace", "nn_module_stack", "torch_fn", "custom")


@dataclass(frozen=True)
class _Operand:
    name: str


@dataclass(frozen=True)
class _TensorType:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Row(NamedTuple):
    name: str
    op: str
    target: str
    arguments: Any
    value: Any
    meta: dict[str, int]
    """Each value by its place in a table, since many nodes share one."""


def is_plain(program: ExportedProgram) -> bool:
    """Whether the program has no dynamic size, no branch, and only ordinary tensors."""
    stored = (*program.state_dict.values(), *program.constants.values())
    if program.range_constraints or any(type(t) not in (Tensor, nn.Parameter) for t in stored):
        return False
    return all(map(_is_plain_node, program.graph.nodes))


def _is_plain_node(node: Node) -> bool:
    if node.op == "output":
        return True
    is_known = node.op == "placeholder" or isinstance(node.target, OpOverload)
    value = node.meta.get("val")
    values = [value] if isinstance(value, Tensor) else tree_leaves(value)
    return (is_known or node.target is operator.getitem) and all(
        all(type(size) is int for size in each.shape) and each.layout is torch.strided
        if isinstance(each, Tensor)
        else isinstance(each, int | float | str | None)
        for each in values
    )


def encode(program: ExportedProgram) -> bytes:
    """Give bytes that are the same for equal programs, in any process."""
    table: dict[str, tuple[int, Any]] = {}
    rows = [
        _Row(
            node.name,
            node.op,
            f"torch:ops.{node.target}" if isinstance(node.target, OpOverload) else "",
            map_aggregate((node.args, node.kwargs), _as_data),
            map_aggregate(node.meta.get("val"), _as_data) if node.op != "output" else None,
            {
                key: table.setdefault(repr(value), (len(table), value))[0]
                for key in _KEPT_META
                if (value := _plain_meta(key, node.meta.get(key)))
            },
        )
        for node in program.graph.nodes
    ]
    signature, shared = program.graph_signature, [value for _, value in table.values()]
    tensors = [
        {name: tensor.detach() for name, tensor in each.items()}
        for each in (program.state_dict, program.constants)
    ]
    specs = signature.input_specs, signature.output_specs
    return pickled((rows, shared, specs, tensors, program.verifiers))


def decode(data: bytes, call_graph: Any) -> ExportedProgram:
    """Make the program again. `call_graph(signature)` gives its module call graph."""
    rows, shared, specs, (state, constants), verifiers = pickle.loads(data)
    graph, nodes, mode = Graph(), dict[str, Node](), FakeTensorMode(shape_env=ShapeEnv())
    mode.allow_non_fake_inputs = True

    def restored(item: Any) -> Any:
        if isinstance(item, _TensorType):
            return fake_tensor(mode, item.shape, item.strides, item.dtype)
        return nodes[item.name] if isinstance(item, _Operand) else item

    targets = {row.target: row.target and pkgutil.resolve_name(row.target) for row in rows}
    for row in rows:
        target = targets[row.target] or operator.getitem if row.op == "call_function" else row.name
        args, kwargs = map_aggregate(row.arguments, restored)
        node = nodes[row.name] = graph.create_node(row.op, target, args, dict(kwargs), row.name)
        node.name = row.name  # fx would rename one that is called as a builtin is
        node.meta = {key: shared[place] for key, place in row.meta.items()}
        value = map_aggregate(row.value, restored)
        node.meta["val"] = list(value) if isinstance(value, list) else value
    output: Any = graph.output_node()
    output.args = (tuple(output.args[0]),)
    output.meta["val"] = tuple(a.meta["val"] if isinstance(a, Node) else a for a in output.args[0])
    signature = ExportGraphSignature(*specs)
    state |= {name: nn.Parameter(state[name], requires_grad=False) for name in signature.parameters}
    calls = call_graph(signature)
    return ExportedProgram(
        nn.Module(), graph, signature, state, {}, calls, constants=constants, verifiers=verifiers
    )


def _as_data(item: Any) -> Any:
    if isinstance(item, Tensor):
        return _TensorType(tuple(item.shape), item.stride(), item.dtype)
    return _Operand(item.name) if isinstance(item, Node) else item


def _plain_meta(key: str, value: Any) -> Any:
    """Name each module's class, which a worker may be unable to import."""
    if key != "nn_module_stack" or not value:
        return value
    return {
        name: (path, kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}")
        for name, (path, kind) in value.items()
    }
