"""The repair that `lower` begins with. A fix that costs the model's answers is taken back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fxmend.diagnostics import Report, Target
from fxmend.lowering.recovery.minimize import minimize
from fxmend.lowering.verification.verdict import Readings
from fxmend.lowering.verification.verifier import Verifier
from fxmend.passes.checking.engine import Engine
from fxmend.passes.checking.pipeline import Context, Pipeline
from fxmend.passes.graph.draft import ASSERT_METADATA, Draft, state_of
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.ops import aten


@dataclass(frozen=True)
class Repair:
    draft: Draft
    context: Context
    report: Report


def repaired(
    original: Draft, pipeline: Pipeline, target: Target, withheld: Iterable[str] = (), why: str = ""
) -> Repair:
    """A new draft of the same model, with the same marks. `withheld` are codes that get no fix."""
    draft = open_draft(original.model)
    draft.drop_string_inputs()
    marks = {
        node.name: node.meta["custom"] for node in original.operations if "custom" in node.meta
    }
    for node in draft.operations:
        node.meta |= {"custom": marks[node.name]} if node.name in marks else {}
    _drop_unread_state(draft)
    context = Context(Engine(pipeline.rules, target))
    context.engine.withheld = dict.fromkeys(withheld, why)
    return Repair(draft, context, pipeline.run(draft, context))


def faithful(repair: Repair, pipeline: Pipeline, verifier: Verifier) -> tuple[Repair, Readings]:
    """`repair`, or else one without the fewest fixes that it fails by; and how it compares."""
    readings = verifier.simulate(repair.draft)
    failure = verifier.verdict(readings).failure
    codes = list(dict.fromkeys(code for code, _ in repair.context.engine.fixed))
    if not (failure and codes):
        return repair, readings

    def without(some: list[str]) -> Repair:
        why = f"with it, {failure}"
        return repaired(verifier.original, pipeline, repair.context.target, some, why)

    def passes(some: list[str]) -> bool:
        return not verifier.verdict(verifier.simulate(without(some).draft)).failure

    if not passes(codes):
        return repair, readings
    repair = without(minimize(codes, passes))
    return repair, verifier.simulate(repair.draft)


def _drop_unread_state(draft: Draft) -> None:
    """No call can tell whether it was written. transformers keeps one such for each layer."""
    for name, buffer in state_of(draft).items():
        users = [user for user in buffer.users if user.target is not ASSERT_METADATA]
        is_unread = len(users) == 1 and users[0].target is aten.copy_.default
        if is_unread and buffer not in users[0].args[1:] and name not in draft.model.shared:
            operands = users[0].all_input_nodes
            draft.graph.erase_node(users[0])
            draft.sweep(operands)
            draft.edits += 1
    draft.forget()
