"""What a lowered graph delegates, and what it leaves on the CPU."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from fxmend.diagnostics.report import CpuOperator, Partition
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten, family_of, op_name, overload_of
from fxmend.passes.graph.qdq import is_qdq
from fxmend.passes.graph.source import source_of
from fxmend.passes.graph.tensors import bytes_of, tensors_of
from fxmend.passes.graph.work import multiply_adds

REFUSAL = "fxmend_refusal"
"""In a node's metadata: why the backend did not take it."""


@dataclass(frozen=True)
class Survey:
    """Nodes go by their `Mark.NODE`."""

    partitions: tuple[Partition, ...]
    cpu_operators: tuple[CpuOperator, ...]
    partition_of: dict[str, int]
    crossing: dict[str, int]
    """For each buffer that the CPU keeps, the bytes that go to and from delegates in a call."""


def survey(program: ExportedProgram, bytes_permuted: Mapping[frozenset[str], int]) -> Survey:
    """Read a graph whose delegates are in place. `bytes_permuted` goes by `partition_key`."""
    module, partitions = program.graph_module, list[Partition]()
    on_cpu, partition_of = [], {}
    for node in module.graph.nodes:
        if _is_delegate(node):
            lowered: Any = getattr(module, node.args[0].target)
            inner = lowered.original_module.graph_module
            work = [n for n in inner.graph.nodes if _is_work(n)]
            partition_of.update({Mark.NODE.of(n): len(partitions) for n in work})
            partitions.append(
                Partition(
                    backend=lowered.backend_id,
                    operators=len(work),
                    multiply_adds=sum(map(multiply_adds, work)),
                    bytes_in=sum(map(bytes_of, node.all_input_nodes)),
                    bytes_out=bytes_of(node),
                    bytes_permuted=bytes_permuted.get(partition_key(inner), 0),
                )
            )
        elif _is_work(node) and not _is_free_on_cpu(node):
            on_cpu.append(
                CpuOperator(
                    op=op_name(node),
                    reason=Mark.CPU.of(node) or node.meta.get(REFUSAL) or "the backend left it",
                    source=source_of(node),
                    node=Mark.NODE.of(node) or "",
                    multiply_adds=multiply_adds(node),
                )
            )
    return Survey(tuple(partitions), tuple(on_cpu), partition_of, _crossing(program))


def _is_delegate(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "executorch_call_delegate"


def _crossing(program: ExportedProgram) -> dict[str, int]:
    signature, nodes = program.graph_signature, {node.name: node for node in program.graph.nodes}
    buffers = {target: nodes[name] for name, target in signature.inputs_to_buffers.items()}
    found = {}
    for name, target in signature.buffers_to_mutate.items():
        old, new = buffers[target], nodes[name]
        new = new.all_input_nodes[-1] if writes_back(new) else new
        reads = {user for value in (old, new) for user in value.users if _is_delegate(user)}
        found[target] = bytes_of(old) * (len(reads) + any(map(_is_delegate, new.all_input_nodes)))
    return found


def partition_key(module: GraphModule) -> frozenset[str]:
    """What tells a partition from the others before and after the backend's own passes."""
    return frozenset(filter(None, (Mark.NODE.of(n) for n in module.graph.nodes if _is_work(n))))


def writes_back(node: Node) -> bool:
    """Whether the node stores a mutated input or buffer."""
    return family_of(node.target) is aten.copy and node.all_input_nodes[0].op == "placeholder"


def _is_work(node: Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    if is_qdq(node) or Mark.CONVERSION.of(node):
        return False
    # The cast of a zero point belongs to its dequantize node.
    is_encoding = all(is_qdq(user) and user.args[0] is not node for user in node.users)
    return bool(tensors_of(node)) and not writes_back(node) and not is_encoding


def _is_free_on_cpu(node: Node) -> bool:
    """ExecuTorch turns a view into a memory alias, unless it is a result."""
    is_view = overload_of(node.target) is not None and family_of(node.target) is aten.view
    return is_view and all(user.op != "output" for user in node.users)
