"""FoldQDQ: pairs become their tensors' encodings where that loses nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch.export import ExportedProgram
from torch.fx import Node

from fxmend.diagnostics import Target
from fxmend.passes.checking.pipeline import Repaired
from fxmend.passes.checking.planning import EdgeGraph, Planner
from fxmend.passes.checking.rule import Rule
from fxmend.passes.fold_qdq import rules
from fxmend.passes.fold_qdq.plan import FoldPlan, is_matched, plan_fold
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.qdq import Encoding


class FoldQDQ(Planner):
    """Called on a program, it repairs what breaks its preconditions. `plan` gives the folding."""

    preconditions: tuple[Rule, ...] = (
        rules.MismatchedPair(),
        rules.PerChannelActivation(),
        rules.TwoEncodings(),
        rules.MoveChangesEncoding(),
        rules.HalfQuantized(),
    )
    own_preconditions: tuple[Rule, ...] = (rules.UnmatchedCodes(), rules.SecondEncoding())

    def work(self, edge: EdgeGraph, unfit: Collection[Node]) -> list[Node]:
        edge.plan = plan_fold(edge.graph, edge.is_constant, unfit)
        return [node for node in edge.graph.nodes if node.name in edge.plan.encodings]

    def faults_of_plan(self, edge: EdgeGraph) -> Iterable[str]:
        """Name each pair whose rounding the plan would lose or change."""
        plan: FoldPlan = edge.plan
        encodings = plan.encodings | plan.weights | plan.requantizations
        for node in edge.graph.nodes:
            if node.name in plan.folded:
                if encodings.get(tensor := plan.folded[node.name]) != Encoding.of(node):
                    yield f"{node.name} folds into {tensor}, which does not get its encoding"
            elif is_matched(node) and node.name not in plan.requantizations:
                yield f"the pair of {node.name} is neither folded nor a requantization"

    def plan(self, program: ExportedProgram, target: str | Target = "qnn:SM8650:8a8w") -> FoldPlan:
        """Say which pairs of an ATen or Edge program fold, and which become requantizations."""
        draft = Draft(capture(program))
        return self.planned(draft.graph, draft.stored.__contains__, Target.parse(target))[0]

    def __call__(
        self, program: ExportedProgram, target: str | Target = "qnn:SM8650:8a8w"
    ) -> Repaired:
        return super().__call__(program, target)
