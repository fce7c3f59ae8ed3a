"""LayoutTransform: channels-last where QNN needs it, and the fewest bytes permuted."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable

from torch.export import ExportedProgram
from torch.fx import Node

from fxmend.diagnostics import Target
from fxmend.layout.demands import (
    Demand,
    SliceFromTheEnd,
    UnequalRanks,
    demand_of,
    laid_out_operands,
)
from fxmend.layout.plan import LayoutPlan, plan_layout
from fxmend.layout.stock import axis_rules, rules
from fxmend.passes.checking.planning import EdgeGraph, Planner
from fxmend.passes.checking.rule import Rule
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constants


class LayoutTransform(Planner):
    """Called on a program, it repairs what the stock pass fails on. `plan` gives the layouts."""

    preconditions: tuple[Rule, ...] = (
        rules.ReductionDropsAxis(),
        rules.StackAddsAxis(),
        rules.Repeat(),
        rules.LowerRankOperand(),
        rules.TriangleMask(),
        rules.TransposedProduct(),
        rules.OperandTwice(),
        rules.ConstantInBothLayouts(),
        rules.DeepChain(),
        axis_rules.NotTheLastAxis(),
        axis_rules.QuantizedCumulativeSum(),
        axis_rules.SortedIndices(),
        axis_rules.SoftmaxAlongChannels(),
        axis_rules.NegativeSliceAxis(),
        axis_rules.SlopesOnLastAxis(),
        rules.OutputsOutOfOrder(),
        axis_rules.PadAfterLastChannel(),
    )
    own_preconditions: tuple[Rule, ...] = (UnequalRanks(), SliceFromTheEnd())

    def work(self, edge: EdgeGraph, unfit: Collection[Node]) -> list[Node]:
        edge.plan = plan_layout(edge.graph, edge.is_constant, unfit)
        return [node for node in edge.graph.nodes if node.name in edge.plan.channels_last]

    def faults_of_plan(self, edge: EdgeGraph) -> Iterable[str]:
        """Name each node that is not in the layout that it needs, or reads a tensor in another."""
        plan: LayoutPlan = edge.plan
        permuted = {(p.tensor, r, p.to_channels_last) for p in plan.permutes for r in p.readers}
        for node in (node for node in edge.graph.nodes if node.target is not operator.getitem):
            is_last, demand = node.name in plan.channels_last, demand_of(node)
            if demand is (Demand.PYTORCH if is_last else Demand.CHANNELS_LAST):
                yield f"{node.name} needs {demand.value}"
            for operand in (each for each in laid_out_operands(node) if not edge.is_constant(each)):
                differs = (operand.name in plan.channels_last) != is_last
                if differs != ((operand.name, node.name, is_last) in permuted):
                    yield f"{node.name} reads {operand.name} in another layout than its own"

    def plan(self, program: ExportedProgram, target: str | Target = "qnn:SM8650") -> LayoutPlan:
        """Give the cheapest layouts for an ATen or Edge program."""
        draft = Draft(capture(program))
        is_constant = draft.analysis(constants).__contains__
        return self.planned(draft.graph, is_constant, Target.parse(target))[0]
