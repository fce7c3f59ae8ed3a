"""Some nodes of a draft as a program of their own, fed with the values that they really get."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import replace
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
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_arg

from fxmend.lowering.scenarios.samples import GraphSession, Samples, simulated
from fxmend.lowering.worker.wire import flat_calls
from fxmend.passes.graph.capture import Model
from fxmend.passes.graph.compat import FakeTensorMode
from fxmend.passes.graph.draft import ASSERT_METADATA, Draft, written_placeholders
from fxmend.passes.graph.evaluate import compute, constants, data_operands
from fxmend.passes.graph.ops import aten
from fxmend.passes.graph.qdq import is_qdq, operand_of
from fxmend.passes.graph.tensors import depends_on_data, is_float, tensors_in, tensors_of


def is_unit(node: Node) -> bool:
    """Whether a node can be at fault by itself. Its q/dq pairs and `getitem`s go with it."""
    helper = node.target in (operator.getitem, aten.copy_.default) or is_qdq(node)
    return node.op == "call_function" and not helper and bool(tensors_of(node)) and bool(node.users)


def owner_of(node: Node) -> Node:
    """The unit, input or weight that a q/dq or `getitem` node belongs to."""
    while is_qdq(node) or node.target is operator.getitem:
        node = operand_of(node)
    return node


class Cutter:
    def __init__(self, draft: Draft, samples: Samples) -> None:
        self.draft, self.samples = draft, samples
        self.values: list[dict[Node, Any]] = []

        def record(node: Node, value: Any) -> Any:
            if node is first:
                self.values.append({})
            written = node in written_placeholders(draft)
            self.values[-1][node] = value.clone() if written else value
            return value

        first = next(node for node in draft.graph.nodes if node.op != "get_attr")
        list(simulated(GraphSession(draft, record), samples))

    def cut(self, units: Collection[Node], like: str = "") -> tuple[Draft, Samples] | None:
        """The piece and its samples; None where it has no result to compare.

        It takes the samples of one size: that of the sample named `like`, or else of the first.
        """
        # A piece is traced at fixed sizes, which those that depend on the data do not have.
        if any(depends_on_data(unit.meta["val"]) for unit in units):
            return None
        sizes = [[t.shape for t in tensors_in(sample.inputs)] for sample in self.samples]
        chosen = next((at for at, sample in enumerate(self.samples) if sample.name == like), 0)
        calls = [at for at, size in enumerate(sizes) if size == sizes[chosen]]
        piece = _Piece(self, set(units), calls)
        return piece.finish() if piece.outputs else None


class _Piece:
    def __init__(self, cutter: Cutter, units: set[Node], calls: list[int]) -> None:
        self.source, self.values = cutter.draft, [cutter.values[call] for call in calls]
        self.samples = [cutter.samples[call] for call in calls]
        self.constant = self.source.analysis(constants)
        self.graph, self.mode = Graph(), FakeTensorMode(shape_env=ShapeEnv())
        self.copies: dict[Node, Any] = {}
        self.fakes: dict[Node, Any] = {}
        self.stored: dict[Node, Tensor] = {}
        self.inputs: dict[Node, list[Tensor]] = {}
        self.varying: set[Node] = set()
        inside = [
            n
            for n in self.source.operations
            if owner_of(n) in units and n.target is not ASSERT_METADATA
        ]
        members = set(inside)
        self.end = self.graph.output(())
        for node in inside:
            self.copy(node)
        leaving = [
            node
            for node in inside
            if isinstance(node.meta["val"], Tensor)
            and any(u not in members and u.target is not ASSERT_METADATA for u in node.users)
        ]
        self.outputs = [output for output in map(self.live, leaving) if output is not None]

    def copy(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self.operand)
        with self.graph.inserting_before(self.end):
            copy = self.graph.create_node("call_function", node.target, args, kwargs, node.name)
        copy.meta = {
            k: v for k, v in node.meta.items() if k not in ("tensor_meta", "unbacked_bindings")
        }
        with self.mode:
            copy.meta["val"] = self.fakes[copy] = compute(copy, self.fakes)
        if any(operand in self.varying for operand in data_operands(copy)):
            self.varying.add(copy)
        self.copies[node] = copy

    def operand(self, node: Node) -> Any:
        if node not in self.copies:
            values = [known[node] for known in self.values]
            if is_qdq(node):
                self.copy(node)
            elif isinstance(values[0], Tensor):
                self.copies[node] = self.placeholder(node.name, values, node in self.constant)
            else:
                self.copies[node] = values[0]
        return self.copies[node]

    def placeholder(self, name: str, values: list[Tensor], stored: bool) -> Node:
        values = [value.detach().clone(memory_format=torch.contiguous_format) for value in values]
        first = next(
            n for n in self.graph.nodes if n.op != "placeholder" or (stored and n in self.inputs)
        )
        with self.graph.inserting_before(first):
            # Named as export would: it renames others, and ExecuTorch's passes then miss them.
            node = self.graph.placeholder(f"{'c_' * stored}cut_{name}")
        node.target = node.name
        node.meta["val"] = self.fakes[node] = self.mode.from_tensor(values[0], static_shapes=True)
        if stored:
            self.stored[node] = values[0]
        else:
            self.inputs[node] = values
            self.varying.add(node)
        return node

    def live(self, node: Node) -> Node | None:
        """The node as an output. A backend takes a constant only where an input joins it."""
        copy: Node = self.copies[node]
        if copy in self.varying:
            return copy
        if not is_float(node) or is_qdq(node):
            return None
        zeros = [torch.zeros_like(known[node]) for known in self.values]
        offset = self.placeholder(f"{node.name}_offset", zeros, stored=False)
        with self.graph.inserting_before(self.end):
            total = self.graph.call_function(aten.add.Tensor, (offset, copy))
        total.meta = {"val": offset.meta["val"], "custom": copy.meta.get("custom", {})}
        return total

    def finish(self) -> tuple[Draft, Samples]:
        self.end.args = (tuple(self.outputs),)
        self.graph.eliminate_dead_code()
        specs = [
            InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(n.name), n.name[2:])
            for n in self.stored
        ]
        specs += [
            InputSpec(InputKind.USER_INPUT, TensorArgument(n.name), None) for n in self.inputs
        ]
        results = [
            OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in self.outputs
        ]
        samples = [
            replace(sample, inputs=tuple(v[call] for v in self.inputs.values()), fresh=False)
            for call, sample in enumerate(self.samples)
        ]
        signature = ExportGraphSignature(specs, results)
        stored: Any = {node.name[2:]: value for node, value in self.stored.items()}
        program = ExportedProgram(
            nn.Module(), self.graph, signature, {}, {}, flat_calls(signature), constants=stored
        )
        return Draft(Model(program, samples[0].inputs)), samples
