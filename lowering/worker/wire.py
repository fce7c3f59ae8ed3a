"""Programs as they travel to and from the worker: flat tensors in, flat tensors out."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import ExportGraphSignature, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_structure

from fxmend.diagnostics.names import Names
from fxmend.lowering.worker import graphs
from fxmend.lowering.worker.operators import CustomOperator, custom_operators
from fxmend.lowering.worker.shelf import LEAST_BYTES, Shelf, Shelved
from fxmend.passes.graph.draft import NAMES, Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.symbols import restore_symbols

_ZIP = b"PK"


@dataclass(frozen=True)
class Packed:
    """A program without its large tensors, which lie on the shelf."""

    graph: bytes
    """A `.pt2`, or else what `graphs.encode` gives."""
    shelf: Shelf
    tensors: dict[str, Shelved]
    operators: tuple[CustomOperator, ...]
    names: Names
    """The user's, for the flat inputs and outputs."""


def pack(draft: Draft, shelf: Shelf) -> Packed:
    return dump(draft.finish(), shelf)


def dump(program: ExportedProgram, shelf: Shelf) -> Packed:
    """Save a program that the caller owns. Its containers, which may be the user's classes, go."""
    program.module_call_graph[:] = flat_calls(program.graph_signature)
    program.example_inputs = None
    program._guards_code = []
    shelved = {}
    for tensors in (program.state_dict, program.constants):
        for name, value in tensors.items():
            is_plain = type(value) in (Tensor, nn.Parameter) and value.is_contiguous()
            if is_plain and value.nbytes >= LEAST_BYTES:
                shelved[name] = shelf.put(value)
                tensors[name] = _like(value, torch.zeros(1))
    names = program.graph_module.meta.get(NAMES, Names())
    return Packed(_saved(program), shelf, shelved, custom_operators(program.graph), names)


def _saved(program: ExportedProgram) -> bytes:
    if graphs.is_plain(program):
        return graphs.encode(program)
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            node.meta.pop("from_node", None)  # it holds addresses, which differ in each process
    with io.BytesIO() as file:
        torch.export.save(program, file)
        return file.getvalue()


def _loaded(graph: bytes) -> ExportedProgram:
    if not graph.startswith(_ZIP):
        return graphs.decode(graph, flat_calls)
    restore_symbols(program := torch.export.load(io.BytesIO(graph)))
    return program


def flat_calls(signature: ExportGraphSignature) -> list[ModuleCallEntry]:
    """Give the call graph of a program that takes and gives flat tuples."""
    outputs = [spec for spec in signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    in_spec = tree_structure(((0,) * len(signature.user_inputs), {}))
    out_spec = tree_structure((0,) * len(outputs))
    return [ModuleCallEntry("", ModuleCallSignature([], [], in_spec, out_spec))]


def _like(old: Any, new: Tensor) -> Tensor:
    return nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new


def received(packed: Packed) -> ExportedProgram:
    """`unpack`, in a worker."""
    for operator in packed.operators:
        operator.define()
    return unpack(packed)


def unpack(packed: Packed) -> ExportedProgram:
    program = _loaded(packed.graph)
    mapped = {shelved: packed.shelf.get(shelved) for shelved in set(packed.tensors.values())}
    for tensors in (program.state_dict, program.constants):
        for name, value in tensors.items():
            if name in packed.tensors and name in program.graph_signature.buffers:
                # Two caches that start equal are still two.
                tensors[name] = packed.shelf.get(packed.tensors[name])
            elif name in packed.tensors:
                tensors[name] = _like(value, mapped[packed.tensors[name]].detach())
            elif isinstance(value, Tensor):
                value.requires_grad_(False)
    for node in program.graph.nodes:
        # A buffer that is written with what requires gradients cannot be traced again.
        if node.op == "placeholder" and isinstance(node.meta.get("val"), Tensor):
            node.meta["val"].requires_grad_(False)
        # Some of ExecuTorch's passes find operators by this, which only a strict export records.
        if node.op == "call_function" and hasattr(node.target, "_schema"):
            node.meta["source_fn_stack"] = [(node.name, node.target)]
    return program


def input_values(program: ExportedProgram) -> list[Any]:
    """The fake value of each input."""
    stored = {s.arg.name for s in program.graph_signature.input_specs if s.target}
    placeholders = program.graph.find_nodes(op="placeholder")
    return [node.meta["val"] for node in placeholders if node.name not in stored]


def dynamic_shapes_of(program: ExportedProgram) -> tuple[Any, ...] | None:
    """What to tell `torch.export` so that a flat program's module keeps its dynamic dimensions."""

    def dimension(size: int | torch.SymInt) -> Any:
        if isinstance(size, int):
            return Dim.STATIC
        bounds = program.range_constraints[size.node.expr]
        return Dim.AUTO(
            min=int(bounds.lower), max=int(bounds.upper) if bounds.upper.is_Integer else None
        )

    if not program.range_constraints:
        return None
    values = input_values(program)
    return tuple(list(map(dimension, v.shape)) if isinstance(v, Tensor) else None for v in values)


def inherit_marks(graph: Graph, before: list[Node]) -> None:
    """Mark what ExecuTorch's decompositions made of the nodes in `before`.

    They drop the marks, and put the new nodes where the old one stood.
    """
    places = {node: place for place, node in enumerate(before)}
    last = -1
    for node in graph.nodes:
        if node in places:
            last = places[node]
        elif node.op == "call_function" and not Mark.NODE.of(node):
            replaced = next((old for old in before[last + 1 : last + 9] if old._erased), None)
            for key in ("custom", "stack_trace"):
                if replaced and key in replaced.meta:
                    node.meta[key] = replaced.meta[key]
