"""The explanations of a log, for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from fxmend.diagnostics.logs import Explanation
from fxmend.diagnostics.tracebacks import Clues
from fxmend.diagnostics.wording import inert

_NEXT_STEP = (
    "Capture standard error too (2>&1), or all of `adb logcat`: native code prints its reason "
    "there. If a lowering failed, `fxmend lower MODEL -t TARGET` searches for the node at fault."
)


def render(explanations: Sequence[Explanation], clues: Clues | None = None) -> str:
    blocks = [_block(explanation) for explanation in explanations]
    if clues and not any(each.role in ("cause", "symptom") for each in explanations):
        blocks.append(_unknown(clues))
    elif not explanations:
        blocks = [f"not known: fxmend knows no error in this log.\n  = next: {_NEXT_STEP}"]
    elif not any(each.role in ("cause", "symptom") for each in explanations):
        blocks.append(
            "note: none of these ends a run by itself. If yours failed with another error, "
            f"that one is not known.\n  = next: {_NEXT_STEP}"
        )
    return "\n\n".join(blocks)


def _unknown(clues: Clues) -> str:
    seen = {"error": clues.error, "raised in": clues.step, "operator named": clues.operator}
    lines = [f"  = {heading}: {inert(text)}" for heading, text in seen.items() if text]
    way_on = (
        f"`fxmend lower MODEL -t {clues.target}` searches for the node at fault, and"
        f" `fxmend reduce MODEL -t {clues.target} -o repro.py` shrinks the model for a report."
    )
    opening = "not known: fxmend does not know this error's cause. The traceback shows:"
    return "\n".join((opening, *lines, f"  = next: {way_on}"))


def _block(explanation: Explanation) -> str:
    gutter = " " * len(str(explanation.line_number))
    lines = [
        f"{explanation.role}[{explanation.id}]: {explanation.cause}",
        f"{explanation.line_number} | {inert(explanation.line)}",
        f"{gutter} = remedy: {explanation.remedy}",
    ]
    if explanation.url:
        lines.append(f"{gutter} = see: {explanation.url}")
    return "\n".join(lines)
