"""The explanations of a log, for a terminal."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from fxmend.diagnostics.logs import Explanation
from fxmend.diagnostics.tracebacks import clues_in, likeliest_lines, target_in
from fxmend.diagnostics.wording import inert

_CAPTURE_MORE = (
    "No line speaks of a failure. Native code prints its reason on standard error (2>&1), and on"
    " Android in `adb logcat`."
)
_OF_THE_RUNTIME = re.compile(r"executorch:\w+\.(?:cpp|h)|ExecuTorch *[:(]|org\.pytorch")


def render(explanations: Sequence[Explanation], log: str = "") -> str:
    blocks = [_block(explanation) for explanation in explanations]
    if not any(each.role in ("cause", "symptom") for each in explanations):
        lines = likeliest_lines(log, {each.line_number for each in explanations})
        if lines or not explanations:
            blocks.append(_unknown(log, lines))
        else:
            blocks.append(
                "note: none of these ends a run by itself. If yours failed with another error, "
                f"that one is not known.\n  = next: {_CAPTURE_MORE}"
            )
    return "\n\n".join(blocks)


def _unknown(log: str, lines: Mapping[int, str]) -> str:
    if not lines:
        return f"not known: fxmend knows no error in this log.\n  = next: {_CAPTURE_MORE}"
    clues, width = clues_in(log), len(str(max(lines)))
    seen = {"raised in": clues.step, "operator named": clues.operator} if clues else {}
    target = clues.target if clues else target_in(log)
    if not clues and _OF_THE_RUNTIME.search(log):
        seen["next"] = (
            "`fxmend inspect model.pte` lists what the program takes and needs. `fxmend verify"
            " MODEL model.pte` executes it here, which tells a fault of the program from one of"
            " the app."
        )
    else:
        seen["next"] = (
            f"`fxmend lower MODEL -t {target}` searches for the node at fault, and"
            f" `fxmend reduce MODEL -t {target} -o repro.py` shrinks the model for a report."
        )
    return "\n".join(
        (
            "not known: fxmend does not know this error's cause. Its likeliest lines are:",
            *(f"{number:>{width}} | {inert(line)}" for number, line in lines.items()),
            *(
                f"{' ' * width} = {heading}: {inert(text)}"
                for heading, text in seen.items()
                if text
            ),
        )
    )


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
