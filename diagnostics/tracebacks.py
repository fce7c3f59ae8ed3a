"""What a log says of an error that no signature knows. Nothing here is a cause."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

_TAIL = 200_000
_FRAME = re.compile(r'File "([^"\n]{1,400})", line (\d+), in ')
_ERROR = re.compile(r"^[\w.]{0,200}(?:Error|Exception)\b.{0,300}", re.MULTILINE)
_NAMED_PASS = re.compile(r"running the '(\w+)' pass")
_STEP = re.compile(r"executorch[/\\].*[/\\](_passes|passes|builders|operators)[/\\](\w+)\.py$")
_OPERATOR = re.compile(r"\baten(?:\.|::)(\w+)")
_BUILDER = re.compile(r"^op_")
_MOST_LINES, _SHOWN = 3, 300
# How strongly a line's words speak of a failure.
_SIGNS = {
    re.compile(r"\w(?:Error|Exception)\b|\bwhat\(\)|(?i:fatal|assert|check failed|abort)"): 3,
    re.compile(r"\[ERROR\]|<E>|(?:^|\s)[EF][ /]|(?i:\berror\b)"): 2,
    re.compile(r"(?i)fail|cannot|can't|unable|invalid|unsupported|not (?:supported|found)"): 1,
}
_TARGETS = dict.fromkeys(("qualcomm", "qnn"), "qnn:SOC:PRECISION")
_TARGETS |= {"xnnpack": "xnnpack", "vulkan": "vulkan"}


class Clues(NamedTuple):
    step: str
    """The pass or builder that was running."""
    operator: str
    target: str


def likeliest_lines(log: str, known: Collection[int] = ()) -> dict[int, str]:
    """Give the lines that speak most of a failure, by number. `known` ones are explained already.

    Of equals the first wins, since later errors tend to follow from it.
    """
    tail = log[-_TAIL:]
    first = log.count("\n", 0, len(log) - len(tail)) + 1
    lines = {n: line.strip()[:_SHOWN] for n, line in enumerate(tail.split("\n"), first)}
    scores = {
        number: sum(weight for sign, weight in _SIGNS.items() if sign.search(line))
        for number, line in lines.items()
        if number not in known and not line.startswith(("raise ", "assert ", "File "))
    }
    # A repeated message counts once, whatever its numbers and time stamps.
    once = {re.sub(r"\d+", "", lines[n]): n for n in reversed(scores) if scores[n]}
    best = sorted(once.values(), key=lambda number: (-scores[number], number))[:_MOST_LINES]
    return {number: lines[number] for number in sorted(best)}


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
    return Clues(step, operator[1] if operator else built, target_in(" ".join(files)))


def target_in(text: str) -> str:
    """Give the form of the target whose backend a text names."""
    return next((target for key, target in _TARGETS.items() if key in text.lower()), "TARGET")
