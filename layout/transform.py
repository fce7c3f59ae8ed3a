"""LayoutTransform: channels-last where QNN needs it, and the fewest bytes permuted."""

from __future__ import annotations

from collections.abc import Collection

from torch.export import ExportedProgram
from torch.fx import Node

from fxmend.layout.demands import SliceFromTheEnd, UnequalRanks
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

    def plan(self, program: ExportedProgram) -> LayoutPlan:
        """The cheapest layouts for an ATen or Edge program."""
        draft = Draft(capture(program))
        return self.planned(draft.graph, draft.analysis(constants).__contains__)[0]
