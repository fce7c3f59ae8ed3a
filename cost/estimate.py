"""Estimate the time of one call, node by node, with each crossing between the CPU and the NPU."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from torch.fx import Node

from fxmend.cost.npu import Amounts, NpuWork, Work
from fxmend.cost.rates import NPU_RATES, PORTABLE, XNNPACK, CpuRates, scaling_of
from fxmend.diagnostics import Target
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.marks import Mark, origin_of
from fxmend.passes.graph.ops import MOVES, RESHAPES, family_of
from fxmend.passes.graph.qdq import is_blockwise, is_transparent
from fxmend.passes.graph.tensors import bytes_of, tensors_of
from fxmend.passes.graph.work import multiply_adds


@dataclass(frozen=True)
class Estimate:
    by_node: dict[Node, float]
    """In milliseconds. A node on the CPU also has the crossings that it causes."""
    on_cpu: set[Node]
    crossings: int
    overhead: float
    """The time of one call of the delegate, which any program pays."""

    @property
    def milliseconds(self) -> float:
        return self.overhead + sum(self.by_node.values())


def estimate(draft: Draft, target: Target, left: Collection[str] = ()) -> Estimate:
    """Estimate a call in which the nodes named in `left`, and the pinned ones, run on the CPU."""
    work, factor, fixed = (
        NpuWork(draft, target),
        scaling_of(target).factor,
        draft.analysis(constants),
    )
    is_npu, delegates = target.backend == "qnn", target.capabilities.delegates
    nodes = [node for node in draft.operations if node not in fixed and tensors_of(node)]
    on_cpu = {n for n in nodes if not delegates or n.name in left or Mark.CPU.of(n)}
    by_node = dict.fromkeys(nodes, 0.0)
    for node in nodes:
        if node in on_cpu:
            by_node[node] += cpu_milliseconds(node, PORTABLE)
        elif is_npu:
            by_node[node] += factor * npu_milliseconds(work.of(node))
        elif not work.is_free(node):
            bits = work.precision(node).activation_bits or 32
            by_node[node] += cpu_milliseconds(node, XNNPACK) * bits / 32
    call = factor * NPU_RATES[Work.CALLS] if is_npu else XNNPACK.operator
    # A tensor that crosses is converted and copied by the CPU.
    for node in on_cpu if delegates else ():
        near = (
            n for n in (*node.all_input_nodes, node) if n.op != "placeholder" and n not in fixed
        )
        crossing = (n for n in near if not on_cpu.issuperset((n, *n.users)))
        by_node[node] += XNNPACK.byte * sum(map(bytes_of, crossing))
    splits, crossings = _splits(nodes, on_cpu)
    for node in splits:
        by_node[node] += call
    ends = sum(map(bytes_of, (*draft.inputs, *draft.output.all_input_nodes)))
    overhead = call + factor * NPU_RATES[Work.MEMORY] * ends if crossings else 0.0
    return Estimate(by_node, on_cpu, crossings, overhead)


def time_shares(draft: Draft, target: Target) -> dict[str, float]:
    """Give each of the model's nodes its share of the operators' estimated time."""
    by_node, shares = estimate(draft, target).by_node, defaultdict[str, float](float)
    total = sum(by_node.values()) or 1.0
    for node, milliseconds in by_node.items():
        shares[origin_of(node)] += milliseconds / total
    return shares


def npu_milliseconds(amounts: Amounts) -> float:
    return sum(NPU_RATES[kind] * amount for kind, amount in amounts.items())


def cpu_milliseconds(node: Node, rates: CpuRates) -> float:
    if _is_bookkeeping(node) or family_of(node.target) in RESHAPES:
        return 0.0
    read = [node] if family_of(node.target) in MOVES else node.all_input_nodes
    moved = sum(map(bytes_of, (node, *read)))
    return rates.operator + rates.multiply_add * multiply_adds(node) + rates.byte * moved


def _is_bookkeeping(node: Node) -> bool:
    return node.target is operator.getitem or is_transparent(node) or is_blockwise(node)


def _splits(nodes: list[Node], on_cpu: set[Node]) -> tuple[list[Node], int]:
    """Give one CPU node between each two partitions, and the least number of partitions."""
    before: dict[Node, int] = {}
    """How many partitions must have begun by the end of each node."""
    waits_for_cpu: dict[Node, Node | None] = {}
    splits: dict[int, Node | None] = {}
    for node in nodes:
        known = [a for a in node.all_input_nodes if a in before]
        last = max(known, key=lambda a: (before[a], bool(waits_for_cpu[a])), default=None)
        count, waits = (before[last], waits_for_cpu[last]) if last else (0, None)
        if node in on_cpu and not _is_bookkeeping(node):
            waits = waits or node
        elif not _is_bookkeeping(node) and (waits or not count):
            count += 1
            splits.setdefault(count, waits)
            waits = None
        before[node], waits_for_cpu[node] = count, waits
    return [node for count, node in splits.items() if node and count > 1], len(splits)
