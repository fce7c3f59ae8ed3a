"""What must hold for a graph after any pass. Each function says what is broken, or returns None."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves

from fxmend.diagnostics.errors import summarize
from fxmend.passes.graph.source import source_of
from fxmend.testing.agreement import kind_of, run


class SourceLines:
    """The lines that a graph's nodes come from, noted before a pass changes the graph."""

    def __init__(self, graph: Graph) -> None:
        self.lines = {_line(node) for node in _computations(graph)} - {None}
        self.without = {node.name for node in _computations(graph) if not _line(node)}

    def lost_in(self, graph: Graph) -> str | None:
        for node in _computations(graph):
            if self.lines and node.name not in self.without and _line(node) not in self.lines:
                return f"{node.name} has lost its source line: copy meta['stack_trace'] to it"
        return None


def invalid(module: GraphModule) -> str | None:
    try:
        module.graph.lint()
        module.recompile()
    except Exception as error:
        return f"the graph is not valid ({summarize(error)})"
    return None


def false_metadata(module: GraphModule, inputs: Sequence[Any]) -> str | None:
    interpreter = _MetadataCheck(module)
    run(interpreter.run, inputs)
    return next(iter(interpreter.faults), None)


class _MetadataCheck(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.faults: list[str] = []

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        real = _tensors(value)
        # Nothing is asked of a weight that a pass adds: export describes it when it lifts it.
        if "val" not in n.meta and real and n.op == "call_function":
            self.faults.append(f"{n.name} has no shape metadata: set its meta['val']")
        elif "val" in n.meta and n.op != "output":
            said = _tensors(n.meta["val"])
            if len(said) != len(real) or not all(map(_describes, said, real)):
                claim, truth = (", ".join(map(kind_of, side)) for side in (said, real))
                self.faults.append(
                    f"the shape metadata of {n.name} says {claim}, but it is {truth}"
                )
        return value


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _describes(fake: Tensor, real: Tensor) -> bool:
    sizes = zip(fake.shape, real.shape, strict=False)
    same_sizes = all(not isinstance(said, int) or said == size for said, size in sizes)
    return (fake.dtype, fake.dim()) == (real.dtype, real.dim()) and same_sizes


def _computations(graph: Graph) -> list[Node]:
    """A write back to an input or buffer has no readers, and export gives it no line."""
    calls = (node for node in graph.nodes if node.op.startswith("call_"))
    return [node for node in calls if node.users and node.target is not operator.getitem]


def _line(node: Node) -> tuple[str, int] | None:
    source = source_of(node)
    return (source.file, source.line) if source.line else None
