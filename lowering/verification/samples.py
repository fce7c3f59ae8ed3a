"""Inputs to judge a program on. A scenario is samples that are called in order, from the start."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fxmend.diagnostics.report import Assumption
from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.evaluate import Runner
from fxmend.runtime.session import Session

Answers = list[list[Any]]


@dataclass(frozen=True, eq=False)
class Sample:
    """The flat inputs of one call."""

    inputs: tuple[Any, ...]
    name: str = "the example"
    typical: bool = True
    """An app would give such inputs. On others only an error beyond rounding counts."""
    fresh: bool = False
    """The call starts from the initial state."""
    calibrated: bool = True
    """The ranges of a quantized graph were taken from it."""
    probes: Assumption | None = None
    """For a sample that shows what the user's do not: what a program that fails on it assumes."""


Samples = Sequence[Sample]


def has_state(draft: Draft) -> bool:
    return not written_placeholders(draft).isdisjoint(draft.stored)


def scenarios(samples: Samples, with_state: bool) -> list[tuple[Sample, ...]]:
    """Without state, each sample is a scenario of its own."""
    found: list[list[Sample]] = []
    for sample in samples:
        if sample.fresh or not (with_state and found):
            found.append([])
        found[-1].append(sample)
    return list(map(tuple, found))


def each_answer(session: Session, samples: Samples, method: str = "forward") -> Iterator[list[Any]]:
    """The results of each call. The session is closed afterwards."""
    try:
        for place, sample in enumerate(samples):
            if sample.fresh and place:
                session.reset()
            yield session.call(method, sample.inputs)
    finally:
        session.close()


def answers(session: Session, samples: Samples, method: str = "forward") -> Answers:
    return list(each_answer(session, samples, method))


class GraphSession(Runner):
    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        return self(inputs)

    def close(self) -> None:
        self.state.clear()
        self.restored.clear()
