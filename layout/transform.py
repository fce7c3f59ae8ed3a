"""LayoutTransform: channels-last where QNN needs it, and the fewest bytes permuted."""

from __future__ import annotations

from torch.export import ExportedProgram

from fxmend.layout import axis_rules, rules
from fxmend.layout.plan import LayoutPlan, plan_layout
from fxmend.passes.base import Pass
from fxmend.passes.capture import capture
from fxmend.passes.draft import Draft
from fxmend.passes.evaluate import constants
from fxmend.passes.rule import Rule


class LayoutTransform(Pass):
    """Called on a program, it mends what the stock pass would fail on. `plan` gives the layouts."""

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

    def plan(self, program: ExportedProgram) -> LayoutPlan:
        """The cheapest layouts for an ATen or Edge program."""
        draft = Draft(capture(program))
        return plan_layout(draft.graph, draft.analysis(constants).__contains__)
