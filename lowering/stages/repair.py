"""The repair that `lower` begins with. A fix that costs the model's answers is taken back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from fxmend.diagnostics import Report, Target
from fxmend.lowering.quantization.mixed_precision import mark_precisions
from fxmend.lowering.recovery.minimize import minimize
from fxmend.lowering.recovery.replay import require_known
from fxmend.lowering.scenarios.declared import Scenarios
from fxmend.lowering.stages.candidate import Candidate, MethodTask
from fxmend.lowering.verification.policy import Limits
from fxmend.lowering.verification.verdict import Readings
from fxmend.lowering.verification.verifier import Verifier
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.engine import Engine
from fxmend.passes.checking.pipeline import Pipeline
from fxmend.passes.graph.draft import Draft, live_nodes
from fxmend.passes.graph.evaluate import is_random
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.ops import aten

EXPORT_DIFFERS = "the exported graph already differs from the model in eager mode"


@dataclass(frozen=True)
class Repair:
    draft: Draft
    engine: Engine
    report: Report


def repair(method: MethodTask, scenarios: Scenarios | None = None) -> Candidate:
    """Apply the rules' fixes to a method, and compare the repaired graph with the model."""
    method.clock.say("repairing", stage=0.1)
    original, settings, recipe = method.original, method.settings, method.recipe
    pipeline, declaration = settings.pipeline, method.declaration
    if declaration:
        scenarios = scenarios or declaration.scenarios(method.splits[0])
        original.model = scenarios.for_rules(original.model)
    withheld = recipe.withheld if recipe else ()
    made = repaired(original, pipeline, settings.target, withheld, "the recipe withholds it")
    fatal = {rule.code for rule in pipeline.rules if rule.stops_lowering}
    candidate = Candidate(method, made.draft, made.engine, made.report)
    if stop := next((f for f in made.report.findings if f.stands and f.code in fatal), None):
        return replace(candidate, refusal=Failure("lower", "exception", stop.message))
    if declaration and scenarios:
        verifier = Verifier(original, declaration.model, scenarios, _limits(method, made.draft))
        readings = verifier.simulate(made.draft)
        if not recipe:
            made, readings = _drop_harmful_fixes(made, readings, pipeline, verifier)
        candidate = Candidate(method, made.draft, made.engine, made.report)
        candidate = replace(candidate, verifier=verifier, simulated=readings)
        if verifier.verdict(readings).failure:
            candidate = replace(candidate, why_lost=EXPORT_DIFFERS)
    if recipe:
        require_known(recipe.precisions, (node.name for node in made.report.graph), "a precision")
        mark_precisions(made.draft, recipe.precisions)
        candidate = replace(candidate, precisions=recipe.precisions)
    return replace(candidate, not_executed=_why_not_execute(method, made.draft))


def repaired(
    original: Draft, pipeline: Pipeline, target: Target, withheld: Iterable[str] = (), why: str = ""
) -> Repair:
    """Repair a new draft of the model, with the same marks. The codes `withheld` get no fix."""
    draft = open_draft(original.model)
    draft.drop_string_inputs()
    marks = {
        node.name: node.meta["custom"] for node in original.operations if "custom" in node.meta
    }
    for node in draft.operations:
        node.meta |= {"custom": marks[node.name]} if node.name in marks else {}
    _drop_unread_state(draft)
    engine = pipeline.engine(target)
    engine.withheld = dict.fromkeys(withheld, why)
    return Repair(draft, engine, pipeline.run(draft, engine))


def _limits(method: MethodTask, draft: Draft) -> Limits:
    settings = method.settings
    if method.quantizes and settings.quantizer is None:
        limits = Limits.of_quantizing(settings.target, settings.tolerance)
    else:
        limits = Limits.of(draft, settings.target, settings.tolerance)
    return replace(limits, metric=settings.metric)


def _why_not_execute(method: MethodTask, draft: Draft) -> str | None:
    if not method.settings.verify:
        return "verification was switched off"
    if method.original.model.inputs is None:
        return "there are no example inputs"
    if any(map(is_random, method.original.operations)):
        return "the model draws random numbers, so its results cannot be compared"
    # A fix may have replaced a custom operator, so the repaired draft is asked.
    return method.attempt.executor.why_not or method.attempt.missing_kernel(draft)


def _drop_harmful_fixes(
    repair: Repair, readings: Readings, pipeline: Pipeline, verifier: Verifier
) -> tuple[Repair, Readings]:
    """Undo the rule fixes that make the graph disagree with the model, found by bisection."""
    failure = verifier.verdict(readings).failure
    codes = list(dict.fromkeys(code for code, _ in repair.engine.fixed))
    if not (failure and codes):
        return repair, readings

    def without(some: list[str]) -> Repair:
        why = f"with it, {failure}"
        return repaired(verifier.original, pipeline, repair.engine.target, some, why)

    def passes(some: list[str]) -> bool:
        return not verifier.verdict(verifier.simulate(without(some).draft)).failure

    if not passes(codes):
        return repair, readings
    repair = without(minimize(codes, passes))
    return repair, verifier.simulate(repair.draft)


def _drop_unread_state(draft: Draft) -> None:
    """Drop the buffers that are written and never read. transformers has one in each layer."""
    for write in draft.graph.find_nodes(op="call_function", target=aten.copy_.default):
        if write not in draft.analysis(live_nodes):
            operands = write.all_input_nodes
            draft.graph.erase_node(write)
            draft.sweep(operands)
            draft.edits += 1
    draft.forget()
