"""One thing that is wrong with a model, and where in the user's code it comes from."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum

from pydantic import BaseModel


class Effect(str, Enum):
    """What unmodified ExecuTorch would do, worst first."""

    CRASH = "crash"
    WRONG_RESULT = "wrong-result"
    CPU_FALLBACK = "cpu-fallback"
    DEVICE_RISK = "device-risk"
    STAYS_FLOAT = "stays-float"
    PRECISION_RISK = "precision-risk"
    SLOW = "slow"

    @property
    def is_alarm(self) -> bool:
        return self in (Effect.CRASH, Effect.WRONG_RESULT)

    def __str__(self) -> str:
        return self.value


class Status(str, Enum):
    """What fxmend did about a finding."""

    FOUND = "found"
    REPAIRED = "repaired"
    MOVED_TO_CPU = "moved-to-cpu"
    KEPT_IN_FLOAT = "kept-in-float"
    NOT_REPAIRED = "not-repaired"
    NOT_SEEN = "not-seen"
    """No fix was applied, and the program that fxmend lowered does not show the fault."""

    def __str__(self) -> str:
        return self.value


class Source(BaseModel, frozen=True):
    """A line of Python. `line` is 0 where the graph carries no stack trace."""

    file: str = "<unknown>"
    line: int = 0
    function: str = ""
    text: str = ""
    module: str = ""
    """The path of the innermost module, as in `named_modules()`."""
    module_type: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class Remedy(BaseModel, frozen=True):
    """A rewrite that mends a finding. An inexact one changes the model's results a little."""

    description: str
    exact: bool = True


class Finding(BaseModel, frozen=True):
    """A broken precondition, or a fault met while lowering, with all its repeats on one line."""

    code: str
    effect: Effect
    message: str
    help: str
    source: Source = Source()
    nodes: tuple[str, ...] = ()
    """The graph nodes at fault, by their names in `Report.graph`."""
    operator: str = ""
    """The first node's operator and shapes."""
    fix: Remedy | None = None
    status: Status = Status.FOUND
    certain: bool = True
    """False on an ExecuTorch version that the rule was not checked against."""
    method: str = "forward"
    about: str = ""
    """What the code stands for, whatever the model."""
    known: bool | None = None
    """Whether a baseline holds it; None where none was given."""

    @property
    def stands(self) -> bool:
        """Whether the model or program still has this fault."""
        return self.status in (Status.FOUND, Status.NOT_REPAIRED)


def grouped(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """One finding for each rule, source line and outcome, worst effect first."""
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in findings:
        place = (finding.source.file, finding.source.line or finding.message)
        groups.setdefault((finding.code, *place, finding.status, finding.method), []).append(
            finding
        )
    merged = [
        same[0].model_copy(update={"nodes": tuple(dict.fromkeys(n for f in same for n in f.nodes))})
        for same in groups.values()
    ]
    return tuple(sorted(merged, key=lambda finding: list(Effect).index(finding.effect)))
