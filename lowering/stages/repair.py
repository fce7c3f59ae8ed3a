"""The repair that `lower` begins with. A fix that costs the model's answers is taken back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from fxmend.lowering.quantization.mixed_precision import mark_precisions
from fxmend.lowering.recovery.minimize import minimize
from fxmend.lowering.recovery.replay import require_known
from fxmend.lowering.scenarios.declared import Scenarios
from fxmend.lowering.stages.candidate import Candidate, MethodTask
from fxmend.lowering.verification.policy import Limits
from fxmend.lowering.verification.verifier import Verifier
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.graph.draft import Draft, live_nodes
from fxmend.passes.graph.evaluate import is_random
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.ops import aten

EXPORT_DIFFERS = "the exported graph already differs from the model in eager mode"


def repair(method: MethodTask, scenarios: Scenarios | None = None) -> Candidate:
    """Apply the rules' fixes to a method, and compare the repaired graph with the model."""
    method.clock.say("repairing", stage=0.1)
    original, recipe, declaration = method.original, method.recipe, method.declaration
    if declaration:
        scenarios = scenarios or declaration.scenarios(method.splits[0])
        original.model = scenarios.for_rules(original.model)
    candidate = _repaired(method, recipe.withheld if recipe else (), "the recipe withholds it")
    fatal = {rule.code for rule in method.settings.pipeline.rules if rule.stops_lowering}
    if stop := next((f for f in candidate.report.findings if f.stands and f.code in fatal), None):
        return replace(candidate, refusal=Failure("lower", "exception", stop.message))
    if declaration and scenarios:
        limits = _limits(method, candidate.draft)
        candidate = _simulated(candidate, Verifier(original, declaration.model, scenarios, limits))
        candidate = candidate if recipe else _without_harmful_fixes(candidate)
        if _failure_of(candidate):
            candidate = replace(candidate, why_lost=EXPORT_DIFFERS)
    if recipe:
        known = (node.name for node in candidate.report.graph)
        require_known(recipe.precisions, known, "a precision")
        mark_precisions(candidate.draft, recipe.precisions)
        candidate = replace(candidate, precisions=recipe.precisions)
    return replace(candidate, not_executed=_why_not_execute(method, candidate.draft))


def reopened(original: Draft) -> Draft:
    """Open a new draft of the model, with the same marks and without state that nothing reads."""
    draft = open_draft(original.model)
    draft.drop_string_inputs()
    marks = {n.name: n.meta["custom"] for n in original.operations if "custom" in n.meta}
    for node in draft.operations:
        node.meta |= {"custom": marks[node.name]} if node.name in marks else {}
    # transformers has such a buffer in each layer.
    for write in draft.graph.find_nodes(op="call_function", target=aten.copy_.default):
        if write not in draft.analysis(live_nodes):
            operands = write.all_input_nodes
            draft.graph.erase_node(write)
            draft.sweep(operands)
            draft.edits += 1
    draft.forget()
    return draft


def _repaired(method: MethodTask, withheld: Iterable[str], why: str) -> Candidate:
    """Repair a new draft of the model. The codes `withheld` get no fix."""
    draft, pipeline = reopened(method.original), method.settings.pipeline
    engine = pipeline.engine(method.settings.target)
    engine.withheld = dict.fromkeys(withheld, why)
    return Candidate(method, draft, engine, pipeline.run(draft, engine))


def _simulated(candidate: Candidate, verifier: Verifier) -> Candidate:
    return replace(candidate, verifier=verifier, simulated=verifier.simulate(candidate.draft))


def _failure_of(simulated: Candidate) -> Failure | None:
    return simulated.verifier.verdict(simulated.simulated).failure if simulated.verifier else None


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


def _without_harmful_fixes(candidate: Candidate) -> Candidate:
    """Undo the rule fixes that make the graph disagree with the model, found by bisection."""
    verifier, failure = candidate.verifier, _failure_of(candidate)
    codes = list(dict.fromkeys(code for code, _ in candidate.engine.fixed))
    if not (verifier and failure and codes):
        return candidate

    def without(some: list[str]) -> Candidate:
        return _simulated(_repaired(candidate.method, some, f"with it, {failure}"), verifier)

    if _failure_of(without(codes)):
        return candidate
    return without(minimize(codes, lambda some: not _failure_of(without(some))))
