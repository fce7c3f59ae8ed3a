"""How a model ends on unmodified ExecuTorch: the truth that rules are held to."""

from __future__ import annotations

from dataclasses import dataclass

from fxmend.diagnostics import Effect, Target
from fxmend.lowering.backends import LoweringOptions
from fxmend.lowering.failure import Failure
from fxmend.lowering.trial import Calls, Lowering, Trial
from fxmend.passes.capture import Subject
from fxmend.passes.draft import Draft
from fxmend.passes.functional import open_draft
from fxmend.passes.qdq import is_quantized


@dataclass(frozen=True)
class Outcome:
    """`effect` is None for a program that is right and wholly delegated."""

    effect: Effect | None
    detail: str = ""
    failure: Failure | None = None


def lower_with_stock(draft: Draft, calls: Calls, target: Target) -> Lowering:
    """Quantize where the target asks for it, lower, execute and compare; or raise a `Failure`."""
    trial = Trial(target, LoweringOptions(stock=True))
    if target.quantized and not draft.analysis(is_quantized):
        draft = trial.quantize_faithfully(draft, calls)
    return trial.lower(draft, () if target.backend == "vulkan" else calls)


def stock_outcome(subject: Subject, target: Target) -> Outcome:
    try:
        lowering = lower_with_stock(open_draft(subject), [subject.inputs or ()], target)
    except Failure as failure:
        effect = Effect.WRONG_RESULT if failure.is_wrong_result else Effect.CRASH
        return Outcome(effect, failure.message, failure)
    left = [operator.op for operator in lowering.survey.cpu_operators]
    if left and target.backend != "portable":
        return Outcome(Effect.CPU_FALLBACK, ", ".join(left))
    return Outcome(None, f"{min((output.db for output in lowering.outputs), default=0):.0f} dB")
