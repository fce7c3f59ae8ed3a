"""QNN binds outputs in the order in which the graph makes them, not that in which it lists them."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import networkx as nx
from torch.fx import Graph, Node


def order_by_outputs(graph: Graph, buffers: int = 0) -> None:
    """Move nodes as little as needed for the two orders to agree. A new permute can part them.

    The first `buffers` outputs are state that the delegate keeps, which it binds by name.
    """
    listed: Any = graph.output_node().args[0]
    listed = listed[buffers:]
    makers: list[Any] = [
        n.args[0] if n.target is operator.getitem else n for n in listed if isinstance(n, Node)
    ]
    makers = [node for node in dict.fromkeys(makers) if node.op == "call_function"]
    if makers == sorted(makers):
        return
    calls = {node: place for place, node in enumerate(graph.nodes) if node.op == "call_function"}
    after = nx.DiGraph((a, node) for node in calls for a in node.all_input_nodes if a in calls)
    after.add_nodes_from(calls)
    after.add_edges_from(itertools.pairwise(makers))
    end = graph.output_node()
    for node in list(nx.lexicographical_topological_sort(after, key=calls.__getitem__)):
        end.prepend(node)
