"""A pass whose own work is a plan for the Edge graph, which a backend's adapter writes down."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from fxmend.diagnostics import Target
from fxmend.diagnostics.report import PassRecord
from fxmend.passes.checking.engine import Engine
from fxmend.passes.checking.pipeline import Context, Pass
from fxmend.passes.checking.rule import Rule
from fxmend.passes.graph.marks import origin_of


@dataclass
class EdgeGraph:
    """A graph inside a backend's pipeline. `Planner.run` gives it its plan."""

    graph: Graph
    is_constant: Callable[[Node], bool]
    plan: Any = None


class Planner(Pass):
    """`preconditions` get an ATen graph through the stock pass, and `own_preconditions` guard this.

    A node that breaks one of the latter gets the plan's fallback.
    """

    own_preconditions: tuple[Rule, ...] = ()

    def work(self, edge: EdgeGraph, unfit: Collection[Node]) -> Collection[Node]:
        """Set `edge.plan`, and return the nodes that it changes."""
        raise NotImplementedError

    def run(self, graph: Any, context: Context) -> PassRecord:
        if not isinstance(graph, EdgeGraph):
            return super().run(graph, context)
        engine = Engine(self.own_preconditions, context.target)
        walk = engine.walk(graph)  # type: ignore[arg-type]
        unfit = {found.node: found.unfit for found in walk.unknown + walk.violations}
        return PassRecord(
            name=type(self).__name__,
            stage="edge",
            own=True,
            preconditions=tuple(engine.checked),
            checked=len(set().union(*engine.checked.values())),
            transformed=tuple(dict.fromkeys(map(origin_of, self.work(graph, unfit)))),
            fallbacks=tuple(dict.fromkeys(unfit.values())),
        )

    def planned(self, graph: Graph, is_constant: Callable[[Node], bool]) -> tuple[Any, PassRecord]:
        edge = EdgeGraph(graph, is_constant)
        record = self.run(edge, Context(Engine((), Target.parse("qnn:SM8650"))))
        return edge.plan, record
