"""Assign layouts by a minimum cut on the bytes that are permuted."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass

import networkx as nx
from networkx.algorithms.flow import boykov_kolmogorov
from torch.fx import Graph, Node

from fxmend.layout.demands import Demand, demand_of, laid_out_operands
from fxmend.passes.graph.tensors import bytes_of


@dataclass(frozen=True)
class Permute:
    """One copy of a tensor in the other layout, shared by all the nodes that need it."""

    tensor: str
    to_channels_last: bool
    readers: tuple[str, ...]
    bytes: int


@dataclass(frozen=True)
class LayoutPlan:
    """Nodes by name. A constant costs no permute: each reader gets it laid out ahead of time."""

    channels_last: frozenset[str]
    permutes: tuple[Permute, ...]

    @property
    def bytes_permuted(self) -> int:
        return sum(permute.bytes for permute in self.permutes)


def plan_layout(
    graph: Graph, is_constant: Callable[[Node], bool], unfit: Collection[Node]
) -> LayoutPlan:
    """The cheapest consistent plan. Among equals it has the most channels-last nodes.

    The `unfit` nodes keep PyTorch's layout.
    """
    # A node's vertex is the terminal that it is fixed to, or else the node itself.
    vertex: dict[Node, Hashable] = {}
    readers: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        demand = Demand.PYTORCH if node in unfit else demand_of(node)
        if node.target is operator.getitem:
            vertex[node] = vertex[node.args[0]] if demand is Demand.FREE else Demand.PYTORCH
            continue
        vertex[node] = node if demand is Demand.FREE else demand
        for operand in laid_out_operands(node):
            if not is_constant(operand):
                readers.setdefault(operand, []).append(node)
    chosen = _cut(({vertex[n] for n in (t, *rs)}, bytes_of(t)) for t, rs in readers.items())
    last = {node for node in vertex if vertex[node] in chosen}
    permutes = []
    for tensor, nodes in readers.items():
        if others := tuple(n.name for n in nodes if (n in last) != (tensor in last)):
            permutes.append(Permute(tensor.name, tensor not in last, others, bytes_of(tensor)))
    return LayoutPlan(frozenset(node.name for node in last), tuple(permutes))


def _cut(tensors: Iterable[tuple[set[Hashable], int]]) -> set[Hashable]:
    """The channels-last vertices. A tensor costs its size once, unless all who touch it agree."""
    network = nx.DiGraph()

    def connect(tail: Hashable, head: Hashable, size: int) -> None:
        before = network.get_edge_data(tail, head, {"capacity": 0})["capacity"]
        network.add_edge(tail, head, capacity=before + size)

    for number, (ends, size) in enumerate(tensors):
        if len(ends) == 2:
            one, other = ends
            connect(one, other, size)
            connect(other, one, size)
        elif len(ends) > 2:
            # An edge without a capacity is never cut, so all paths share the one that has it.
            connect((number, "in"), (number, "out"), size)
            network.add_edges_from((end, (number, "in")) for end in ends)
            network.add_edges_from(((number, "out"), end) for end in ends)
    source, sink = Demand.CHANNELS_LAST, Demand.PYTORCH
    if source not in network:
        return {source}
    network.add_node(sink)
    chosen: set[Hashable] = {source}
    # Each augmenting path scans the terminals' edges, so one cut of the whole is quadratic.
    free = nx.restricted_view(network, (source, sink), ())
    for region in nx.weakly_connected_components(free):
        part = nx.DiGraph()
        part.add_nodes_from((source, sink))
        part.add_edges_from(network.in_edges(region, data=True))
        part.add_edges_from(network.out_edges(region, data=True))
        _, (source_side, _) = nx.minimum_cut(part, source, sink, flow_func=boykov_kolmogorov)
        chosen |= source_side
    return chosen
