"""Programs as they travel to and from the worker: flat tensors in, flat tensors out."""

from __future__ import annotations

import io
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, Node
from torch.utils._pytree import tree_structure

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark


def pack(draft: Draft) -> bytes:
    """The draft as a `.pt2`."""
    return dump(draft.finish())


def dump(program: ExportedProgram) -> bytes:
    """Save a program that the caller owns. Its containers, which may be the user's classes, go."""
    signature = program.graph_signature
    outputs = [spec for spec in signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    in_spec = tree_structure(((0,) * len(signature.user_inputs), {}))
    flat = ModuleCallSignature([], [], in_spec, tree_structure((0,) * len(outputs)))
    program.module_call_graph[:] = [ModuleCallEntry("", flat)]
    program.example_inputs = None
    program._guards_code = []
    with io.BytesIO() as file:
        torch.export.save(program, file)
        return file.getvalue()


def unpack(packed: bytes) -> ExportedProgram:
    program = torch.export.load(io.BytesIO(packed))
    for node in program.graph.nodes:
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
