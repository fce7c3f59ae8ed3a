"""Where a pass acted on the models that it was checked on, and where it never did."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple


class IdlePassWarning(UserWarning):
    """A property test ended, and its pass had acted on none of the examples."""


class Site(NamedTuple):
    """A node of a model's graph."""

    label: str
    """The name of its ATen operator, or the code of a rule that fired on it."""
    line: str
    """The text of its source line."""


@dataclass(frozen=True)
class Observation:
    """What one pass did on one model."""

    name: str
    nodes: tuple[Site, ...]
    acted: tuple[Site, ...]
    expected: Mapping[str, frozenset[str]]
    """The labels at which the pass is meant to act, each with the ATen operators that it needs."""
    mentioned: frozenset[str]
    """The ATen operators that its code or its rules name."""


@dataclass
class Activity:
    """What one pass did on all the models that `check_pass` gave it. It prints as a summary."""

    name: str
    models: int = 0
    """How many models the pass was checked on."""
    changed: int = 0
    """On how many of them it acted."""
    acted: Counter[str] = field(default_factory=Counter)
    """For each ATen operator and rule code, on how many models the pass acted there."""
    expected: set[str] = field(default_factory=set)
    """The codes of its rules, or else the operators that its code names."""

    @property
    def idle(self) -> list[str]:
        """The rules that never fired, and the named operators that were never changed."""
        return sorted(self.expected - set(self.acted))

    def add(self, seen: Observation) -> None:
        """Count one more model."""
        self.models += 1
        self.changed += bool(seen.acted)
        self.acted.update({site.label for site in seen.acted})
        self.expected.update(seen.expected)

    def __str__(self) -> str:
        places = ", ".join(f"{label} ({count})" for label, count in self.acted.most_common())
        text = f"{self.name} acted on {self.changed} of {self.models} models"
        text += f": {places}." if places else "."
        return f"{text} It never acted on: {', '.join(self.idle)}." if self.idle else text


_RECORDS: ContextVar[tuple[dict[str, Activity], ...]] = ContextVar("records", default=())


@contextlib.contextmanager
def record_activity() -> Iterator[dict[str, Activity]]:
    """Collect the `Activity` of each pass that `check_pass` gets in the block, by its name."""
    activities: dict[str, Activity] = {}
    token = _RECORDS.set((*_RECORDS.get(), activities))
    try:
        yield activities
    finally:
        _RECORDS.reset(token)


def record(seen: Observation) -> None:
    for activities in _RECORDS.get():
        activities.setdefault(seen.name, Activity(seen.name)).add(seen)
