"""A verdict in the words of a report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fxmend.diagnostics.report import OutputError, Verification
from fxmend.lowering.verification.samples import Samples
from fxmend.lowering.verification.verdict import Verdict
from fxmend.lowering.verification.verifier import Verifier


def verification_of(
    verifier: Verifier,
    verdict: Verdict,
    outputs: Sequence[OutputError],
    executed: Samples,
    where: str,
    milliseconds: Mapping[str, float | None],
) -> Verification:
    own = [sample for sample in verifier.samples if sample.typical and not sample.probes]
    return Verification(
        executed=True,
        how=f"executed on {where}",
        outputs=tuple(outputs),
        reference=verifier.model.description,
        samples=len(own),
        executed_samples=sum(sample in executed for sample in own),
        metrics=tuple(filter(None, [verdict.metric])),
        call_ms={name: time for name, time in milliseconds.items() if time is not None},
    )


def combined(parts: Mapping[str, Verification]) -> Verification:
    """Those of a program's methods, by name, as one. It was executed only if each was."""
    update: dict[str, object] = {
        field: tuple(
            item.model_copy(update={"method": name})
            for name, part in parts.items()
            for item in getattr(part, field)
        )
        for field in ("outputs", "metrics")
    }
    for field in ("samples", "executed_samples"):
        update[field] = sum(getattr(part, field) for part in parts.values())
    update["call_ms"] = {name: ms for part in parts.values() for name, ms in part.call_ms.items()}
    return min(parts.values(), key=lambda part: part.executed).model_copy(update=update)
