"""Inputs to judge a program on. A scenario is samples that are called in order, from the start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

from torch import Tensor

from fxmend.diagnostics.report import Assumption
from fxmend.passes.graph.domain import Inputs
from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.evaluate import Runner
from fxmend.passes.graph.isolation import on_threads
from fxmend.passes.graph.tensors import bytes_of, tensors_in
from fxmend.passes.graph.work import multiply_adds
from fxmend.runtime.session import Calls, Session

Answers = list[list[Any]]
# Calling an operator from Python takes as long as so many multiply-adds.
_WORK_FOR_A_NODE = 100_000
_WORK_FOR_A_THREAD = 10**8


class Origin(Enum):
    """Where a sample comes from. Each origin must reach the floor by itself."""

    USER = "the user's samples"
    SIZES = "other sizes"
    STREAM = "later calls"
    VALUES = "other values"


@dataclass(frozen=True, eq=False)
class Sample:
    """The flat inputs of one call, and how a program comes to the state that it starts from."""

    inputs: Inputs
    name: str = "the example"
    origin: Origin = Origin.USER
    typical: bool = True
    """An app would give such inputs. On others only an error beyond rounding counts."""
    fresh: bool = False
    """A scenario begins with it. Otherwise it follows the sample before it."""
    calibrated: bool = True
    """The ranges of a quantized graph were taken from it."""
    held_out: bool = False
    """Neither calibration nor the search for precisions sees it."""
    lead: Calls = ()
    """Calls that come just before it, whose answers are not compared."""
    state: Mapping[str, Tensor] = field(default_factory=dict)
    """The buffers before the call, with which a simulation skips all earlier calls."""
    assumption: Assumption | None = None
    """For a probe: what a program assumes if it fails on it and cannot be mended."""


Samples = Sequence[Sample]


@dataclass(frozen=True)
class Coverage:
    """The samples for one part of the declared domain, and what the report says of that part."""

    samples: Samples = ()
    """These are calibrated on, and checked in the simulation."""
    long_runs: Samples = ()
    """These are only executed, on the finished program."""
    probes: Samples = ()
    """Values that the user may not mean to give. Each is executed alone, with its assumption."""
    description: Sequence[str] = ()
    assumptions: Sequence[Assumption] = ()
    notes: Sequence[str] = ()


class Simulation(Protocol):
    """A model or a graph in PyTorch. Unlike a program, it can start from any state."""

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]: ...

    def reset(self) -> None: ...

    def start_from(self, buffers: Mapping[str, Tensor]) -> None: ...


class GraphSession(Runner):
    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        return self(inputs)


def has_state(draft: Draft) -> bool:
    return not written_placeholders(draft).isdisjoint(draft.stored)


def work_of(draft: Draft) -> int:
    """The arithmetic and memory traffic of one call."""
    return sum(multiply_adds(node) + bytes_of(node) for node in draft.operations)


def simulation_work(draft: Draft) -> int:
    return work_of(draft) + _WORK_FOR_A_NODE * len(draft.graph.nodes)


def threads_for(draft: Draft) -> AbstractContextManager[None]:
    """Use no more threads than a call of the draft keeps busy."""
    return on_threads(1 + draft.analysis(simulation_work) // _WORK_FOR_A_THREAD)


def scenarios(samples: Samples, with_state: bool) -> list[tuple[Sample, ...]]:
    """Without state, each sample is a scenario of its own."""
    found: list[list[Sample]] = []
    for sample in samples:
        if sample.fresh or not (with_state and found):
            found.append([])
        found[-1].append(sample)
    return list(map(tuple, found))


def simulated(simulation: Simulation, samples: Samples) -> Iterator[list[Any]]:
    """The results of each sample. The simulation must be at its first state."""
    for place, sample in enumerate(samples):
        if sample.state:
            simulation.start_from(sample.state)
        elif sample.fresh and place:
            simulation.reset()
        for call in () if sample.state else sample.lead:
            simulation.call(*call)
        yield simulation.call("", sample.inputs)


def executed(session: Session, samples: Samples, method: str = "forward") -> Iterator[list[Any]]:
    """The results of each sample, none of which has a lead. The session is closed afterwards."""
    try:
        for place, sample in enumerate(samples):
            if sample.fresh and place:
                session.reset()
            yield session.call(method, sample.inputs)
    finally:
        session.close()


def answers(session: Session, samples: Samples, method: str = "forward") -> Answers:
    return list(executed(session, samples, method))


def answer_of(simulation: Simulation, *calls: Inputs) -> list[Any] | None:
    """The results of the last of some calls from the first state; None if the model refuses one."""
    try:
        simulation.reset()
        return [simulation.call("", inputs) for inputs in calls][-1]
    except Exception:
        return None


def is_answered(simulation: Simulation, *calls: Inputs) -> bool:
    """Whether the model takes the calls, and ends without NaN."""
    results = answer_of(simulation, *calls)
    return results is not None and not any(t.isnan().any() for t in tensors_in(results))
