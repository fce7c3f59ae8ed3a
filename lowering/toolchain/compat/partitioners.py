"""Make any partitioner leave pinned nodes and state on the CPU."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Graph

from fxmend.lowering.worker import blame
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten
from fxmend.passes.graph.qdq import is_qdq

_REAL_TARGET = "fxmend_real_target"


def disguise_pinned(graph: Graph, but: Collection[Any] = ()) -> None:
    """Passes and partitioners know operators by identity, so a copy of one is left alone by all."""
    for node in graph.nodes:
        if node.target in but:
            continue
        is_edge = hasattr(node.target, "to_out_variant") and not is_qdq(node)
        # The Edge dialect leaves this one as it is.
        is_operator = is_edge or node.target is aten.scalar_tensor.default
        if is_operator and Mark.CPU.of(node) and _REAL_TARGET not in vars(node.target):
            node.target = lookalike_of(node.target, f"{node.target.__name__}_pinned")


def lookalike_of(target: Any, name: str) -> Any:
    """Make an Edge operator that computes the same as `target`, and is not equal to it."""
    lookalike = object.__new__(type(target))
    lookalike.__dict__.update(target.__dict__, **{_REAL_TARGET: target})
    lookalike.__name__ = name
    return lookalike


def unmask(graph: Graph) -> None:
    for node in graph.nodes:
        node.target = getattr(node.target, "__dict__", {}).get(_REAL_TARGET, node.target)


def honouring_pins(partitioner: Any) -> Any:
    """Change the partitioner in place, so that it delegates no node that has `Mark.CPU`."""
    partition, ops_to_not_decompose = partitioner.partition, partitioner.ops_to_not_decompose

    def partition_around_pins(program: ExportedProgram) -> Any:
        blame.remember(program.graph)
        disguise_pinned(program.graph)
        result = partition(program)
        unmask(program.graph)
        return result

    def keep_whole_unless_pinned(program: ExportedProgram) -> tuple[Any, Any]:
        ops, accepts = ops_to_not_decompose(program)
        if not any(map(Mark.CPU.of, program.graph.nodes)):
            return ops, accepts
        return ops, lambda node: not Mark.CPU.of(node) and (accepts is None or accepts(node))

    partitioner.partition = partition_around_pins
    partitioner.ops_to_not_decompose = keep_whole_unless_pinned
    return partitioner


def with_state_outside(partitioner: Any, but: Collection[str] = ()) -> Any:
    """Change the partitioner in place, so that it delegates no written buffer `but` the named ones.

    Inside a delegate a buffer is not always written back, and methods cannot share it.
    """
    partition = partitioner.partition

    def partition_and_place_state(program: ExportedProgram) -> Any:
        result, signature = partition(program), program.graph_signature
        nodes = {node.name: node for node in program.graph.nodes}
        buffers = {target: nodes[name] for name, target in signature.inputs_to_buffers.items()}
        for name, target in signature.buffers_to_mutate.items():
            buffers[target].meta.pop("delegation_tag", None)
            tags = {n.meta.get("delegation_tag") for n in (nodes[name], *buffers[target].users)}
            if target in but and len(tags) == 1 and None not in tags:
                buffers[target].meta["delegation_tag"] = tags.pop()
        return result

    partitioner.partition = partition_and_place_state
    return partitioner
