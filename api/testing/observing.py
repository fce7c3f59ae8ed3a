"""Find the nodes on which a pass acted."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxmend.diagnostics import Report
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.graph.source import source_of
from fxmend.testing.activity import Observation, Site
from fxmend.testing.mentions import mentioned_by, operator_name


def site_of(node: Node, label: str | None = None) -> Site:
    return Site(label or operator_name(node.target), source_of(node).text.strip())


class Snapshot:
    """A module's calls and weights, noted before a plain pass changes them."""

    def __init__(self, module: GraphModule) -> None:
        self.weights = {name: value.clone() for name, value in module.state_dict().items()}
        self.calls = {node.name: _described(node) for node in _calls(module.graph)}
        self.sites = {node.name: site_of(node) for node in _calls(module.graph)}

    def changed_in(self, module: GraphModule) -> list[Site]:
        """The calls that are gone or have other settings, or else those with other operands."""
        now = {node.name: _described(node) for node in _calls(module.graph)}
        names = [name for name, was in self.calls.items() if now.get(name, (None,))[0] != was[0]]
        names = names or [name for name, was in self.calls.items() if now[name] != was]
        for name, weight in module.state_dict().items():
            if name in self.weights and not torch.equal(weight, self.weights[name]):
                reads = module.graph.find_nodes(op="get_attr", target=name)
                names += [user.name for node in reads for user in node.users]
        added = [site_of(node) for node in _calls(module.graph) if node.name not in self.calls]
        return [self.sites[name] for name in names if name in self.sites] or added


def _described(node: Node) -> tuple[str, list[str]]:
    """A call's operator and settings, and then its operands."""
    operands: list[Node] = []
    settings: Any = torch.fx.map_arg((node.args, node.kwargs), operands.append)
    return f"{node.target}{settings}", [operand.name for operand in operands]


def _calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op.startswith("call_")]


def reported_sites(report: Report, graph: Graph) -> list[Site]:
    """The nodes that a `Pass` transformed, fixed or reported."""
    nodes, acts = {node.name: node for node in graph.nodes}, []
    for record in report.passes:
        acts += [(name, "") for name in record.transformed]
        acts += [(unfit.node, unfit.code) for unfit in (*record.fallbacks, *record.reported)]
    return [site_of(nodes[n], code) if n in nodes else Site(code or n, "") for n, code in acts]


def observation(name: str, a_pass: object, graph: Graph, acted: Iterable[Site]) -> Observation:
    mentioned = mentioned_by(a_pass)
    expected = {label: frozenset({label}) for label in mentioned}
    if isinstance(a_pass, RuleSet) and (rules := a_pass.preconditions):
        expected = {rule.code: mentioned_by(rule.ops or rule.check) for rule in rules}
        mentioned = mentioned.union(*expected.values())
    return Observation(name, tuple(map(site_of, _calls(graph))), tuple(acted), expected, mentioned)
