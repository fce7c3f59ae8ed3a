"""The explanations of a log, for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from fxmend.diagnostics.logs import Explanation
from fxmend.diagnostics.render.text import _inert

_NEXT_STEP = (
    "Capture standard error too (2>&1), or all of `adb logcat`: native code prints its reason "
    "there. If a lowering failed, `fxmend lower MODEL -t TARGET` searches for the node at fault."
)


def render(explanations: Sequence[Explanation]) -> str:
    blocks = [_block(explanation) for explanation in explanations]
    if not explanations:
        blocks = [f"not known: fxmend knows no error in this log.\n  = next: {_NEXT_STEP}"]
    elif not any(each.role in ("cause", "symptom") for each in explanations):
        blocks.append(
            "note: none of these ends a run by itself. If yours failed with another error, "
            f"that one is not known.\n  = next: {_NEXT_STEP}"
        )
    return "\n\n".join(blocks)


def _block(explanation: Explanation) -> str:
    gutter = " " * len(str(explanation.line_number))
    lines = [
        f"{explanation.role}[{explanation.id}]: {explanation.cause}",
        f"{explanation.line_number} | {_inert(explanation.line)}",
        f"{gutter} = remedy: {explanation.remedy}",
    ]
    if explanation.url:
        lines.append(f"{gutter} = see: {explanation.url}")
    return "\n".join(lines)
