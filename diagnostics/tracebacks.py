"""What a Python traceback says of an error that no signature knows. Nothing here is a cause."""

from __future__ import annotations

import re
from typing import NamedTuple

_TAIL = 200_000
_FRAME = re.compile(r'File "([^"\n]{1,400})", line (\d+), in ')
_ERROR = re.compile(r"^[\w.]{0,200}(?:Error|Exception)\b.{0,300}", re.MULTILINE)
_NAMED_PASS = re.compile(r"running the '(\w+)' pass")
_STEP = re.compile(r"executorch[/\\].*[/\\](_passes|passes|builders|operators)[/\\](\w+)\.py$")
_OPERATOR = re.compile(r"\baten(?:\.|::)(\w+)")
_BUILDER = re.compile(r"^op_")
_TARGETS = {"qualcomm": "qnn:SOC:PRECISION", "xnnpack": "xnnpack", "vulkan": "vulkan"}


class Clues(NamedTuple):
    error: str
    step: str
    """The pass or builder that was running."""
    operator: str
    target: str


def clues_in(log: str) -> Clues | None:
    """Of the first traceback, since later ones only wrap its error."""
    start = log.find("Traceback (most recent call last)")
    text = log[start : start + _TAIL] if start >= 0 else ""
    if not (error := _ERROR.search(text)):
        return None
    files = [frame[1] for frame in _FRAME.finditer(text, 0, error.start())]
    steps = list(filter(None, map(_STEP.search, files)))
    named, operator = _NAMED_PASS.search(text), _OPERATOR.search(error[0])
    step, built = f"the pass {named[1]}" if named else "", ""
    if steps and _BUILDER.match(steps[-1][2]):
        step, built = f"the builder in {steps[-1][2]}.py", _BUILDER.sub("", steps[-1][2])
    elif steps and not named:
        step = f"the pass in {steps[-1][2]}.py"
    backends = (target for key, target in _TARGETS.items() if any(key in file for file in files))
    return Clues(error[0], step, operator[1] if operator else built, next(backends, "TARGET"))
