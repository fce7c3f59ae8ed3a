"""Inputs to judge a program on. A list of samples is a scenario: its calls are made in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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


Samples = Sequence[Sample]


def answers(session: Session, samples: Samples, method: str = "forward") -> Answers:
    """The results of each call. The session is closed afterwards."""
    results: Answers = []
    try:
        for sample in samples:
            if sample.fresh and results:
                session.reset()
            results.append(session.call(method, sample.inputs))
    finally:
        session.close()
    return results


class GraphSession(Runner):
    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        return self(inputs)

    def close(self) -> None:
        self.state.clear()
