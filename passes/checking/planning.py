"""A pass whose own work is a plan for the Edge graph, which a backend's adapter writes down."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from fxmend.diagnostics import FxmendError, Target
from fxmend.diagnostics.report import PassRecord
from fxmend.passes.checking.engine import Engine
from fxmend.passes.checking.pipeline import Pass
from fxmend.passes.checking.rule import Rule
from fxmend.passes.graph.marks import origin_of


class PostconditionError(FxmendError):
    """A pass made a plan that breaks its own postcondition, so the plan was not applied."""


@dataclass
class EdgeGraph:
    """A graph inside a backend's pipeline. `Planner.work` gives it its plan."""

    graph: Graph
    is_constant: Callable[[Node], bool]
    plan: Any = None


class Planner(Pass):
    """A pass that `lower` runs on the Edge graph, in the place of ExecuTorch's pass of that name.

    `preconditions` get an ATen graph through ExecuTorch's pass. `own_preconditions` guard this one,
    and a node that breaks one of them gets the plan's fallback.
    """

    own_preconditions: tuple[Rule, ...] = ()

    def work(self, edge: EdgeGraph, unfit: Collection[Node]) -> Collection[Node]:
        """Set `edge.plan`, and return the nodes that it changes."""
        raise NotImplementedError

    def faults_of_plan(self, edge: EdgeGraph) -> Iterable[str]:
        """Say in which ways `edge.plan` breaks the pass's postcondition."""
        raise NotImplementedError

    def planned(
        self, graph: Graph, is_constant: Callable[[Node], bool], target: Target
    ) -> tuple[Any, PassRecord]:
        """Check the preconditions, make the plan, and check the postcondition."""
        edge, engine = EdgeGraph(graph, is_constant), Engine(self.own_preconditions, target)
        walk = engine.walk(edge)  # type: ignore[arg-type]
        unfit = {found.node: found.unfit for found in walk.unknown + walk.violations}
        changed = self.work(edge, unfit)
        if fault := next(iter(self.faults_of_plan(edge)), None):
            raise PostconditionError(f"{type(self).__name__} breaks its postcondition: {fault}.")
        return edge.plan, PassRecord(
            name=type(self).__name__,
            stage="edge",
            own=True,
            preconditions=tuple(engine.checked),
            checked=len(set().union(*engine.checked.values())),
            transformed=tuple(dict.fromkeys(map(origin_of, changed))),
            fallbacks=tuple(dict.fromkeys(unfit.values())),
        )
