"""How a model ends on unmodified ExecuTorch: the truth that rules are held to."""

from __future__ import annotations

from dataclasses import dataclass

from fxmend.diagnostics import Effect, Target
from fxmend.lowering.compiler.attempt import Attempt, Result
from fxmend.lowering.scenarios.samples import Sample
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.graph.capture import Model
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.qdq import is_quantized
from fxmend.runtime.session import Executor


@dataclass(frozen=True)
class Outcome:
    """`effect` is None for a program that is right and wholly delegated."""

    effect: Effect | None
    detail: str = ""
    failure: Failure | None = None


def lower_with_stock(draft: Draft, target: Target, device: Executor | None = None) -> Result:
    """Quantize where the target asks for it, lower, execute and compare; or raise a `Failure`."""
    attempt = Attempt(target, device=device)
    if target.quantized and not draft.analysis(is_quantized):
        draft = attempt.quantize_faithfully(draft, [Sample(draft.model.samples[0])])
    return attempt.lower(draft, [Sample(draft.model.inputs or ())])


def stock_outcome(model: Model, target: Target, device: Executor | None = None) -> Outcome:
    try:
        result = lower_with_stock(open_draft(model), target, device)
    except Failure as failure:
        effect = Effect.WRONG_RESULT if failure.is_wrong_result else Effect.CRASH
        return Outcome(effect, failure.message, failure)
    left = [operator.op for operator in result.survey.cpu_operators]
    if left and target.capabilities.delegates:
        return Outcome(Effect.CPU_FALLBACK, ", ".join(left))
    return Outcome(None, f"{min((each.db for each in result.verdict.outputs), default=0):.0f} dB")
