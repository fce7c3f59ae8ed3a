"""Simulate a long stream, until its state has settled or is seen to keep growing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.lowering.scenarios.samples import threads_for
from fxmend.passes.graph.domain import Inputs
from fxmend.passes.graph.draft import Draft, state_of
from fxmend.passes.graph.evaluate import Runner, constants, finite_range
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rules.float32.accumulators import accumulators

State = Mapping[str, Tensor]
# State has settled once the second half of the stream moved it by this share of all its way.
_SETTLED, _NOISE = 0.01, 1e-5
# State is growing where each doubling of the stream takes it this much further from its start.
_GROWTH = 1.3
_RECORD, _MOST_RECORDS, _FAR = 1.05, 24, 1000


@dataclass(frozen=True)
class Stream:
    """The calls that were made, and what they did to the state."""

    calls: list[Inputs]
    states: dict[int, State]
    """The state before those calls at which a tensor is largest, and before some others."""
    memory: dict[str, float]
    far: State
    """Where the state is heading, if it keeps growing."""
    is_refused: bool
    """The model raised an error at the next call, as it does when its cache is full."""


def simulate_stream(draft: Draft, calls: Iterable[Inputs], period: int | None) -> Stream:
    """Make the calls from the first state. Calls that repeat with a `period` may end early.

    Once such a stream has settled, its state repeats too, which is easy to tell.
    """
    records, made = _Records(draft), list[Inputs]()
    runner = Runner(draft, records.observe)
    history, regular = [_snapshot(runner)], dict[int, State]()
    memory: dict[str, float] = {}
    checkpoint, is_refused = period or 1, False
    for inputs in calls:
        records.begin(len(made), before := _snapshot(runner))
        try:
            with threads_for(draft):
                runner(inputs)
        except (IndexError, RuntimeError):
            is_refused = True
            break
        records.end()
        regular.pop(len(made) - 1 if len(made) != checkpoint // 2 else -1, None)
        regular[len(made)] = before
        made.append(inputs)
        if period and len(made) == checkpoint:
            history.append(_snapshot(runner))
            for name in history[0].keys() - memory.keys():
                if _has_settled(draft, name, history, len(made), records):
                    memory[name] = len(made) / 2 / -math.log(_SETTLED)
            records.rising.clear()
            if memory.keys() == history[0].keys():
                break
        checkpoint *= 2 if len(made) == checkpoint else 1
    is_endless = bool(period) and not is_refused
    unsettled = history[0].keys() - memory.keys()
    memory |= dict.fromkeys(unsettled, math.inf if is_endless else len(made))
    far = _extrapolated(history, unsettled) if is_endless else {}
    return Stream(made, dict(sorted((regular | records.states).items())), memory, far, is_refused)


def _snapshot(runner: Runner) -> State:
    return {name: runner.state[node].clone() for name, node in state_of(runner.draft).items()}


def _has_settled(
    draft: Draft, name: str, history: list[State], calls: int, records: _Records
) -> bool:
    if len(history) < 3:
        return False
    first, half, now = (history[at][name].double().nan_to_num(0, 0, 0) for at in (0, -2, -1))
    allowed = _SETTLED * (now - first).abs() + _NOISE * now.square().mean().sqrt()
    if ((now - half).abs() <= allowed).all():
        return True
    # A ring buffer and its pointer never repeat with the calls. They only fill up.
    is_full = calls >= 2 * max(now.shape, default=1) and name not in draft.analysis(accumulators)
    return is_full and state_of(draft)[name] not in records.rising


def _extrapolated(history: list[State], names: Iterable[str]) -> State:
    far = {}
    for name in names if len(history) > 3 else ():
        first, *last = (history[at][name].double().nan_to_num(0, 0, 0) for at in (0, -3, -2, -1))
        ways = [(each - first).norm() for each in last]
        if ways[2] > _GROWTH * ways[1] and ways[1] > _GROWTH * ways[0]:
            far[name] = (last[2] + _FAR * (last[2] - last[1])).to(history[0][name].dtype)
    return far


class _Records:
    """Follows each tensor's range, and keeps the state before the call that last widened it."""

    def __init__(self, draft: Draft) -> None:
        fixed = draft.analysis(constants)
        self.watched = {n for n in draft.graph.nodes if is_float(n) and n not in fixed}
        self.watched |= set(state_of(draft).values())
        self.ranges: dict[Node, tuple[float, float]] = {}
        self.holders: dict[Node, int] = {}
        self.states: dict[int, State] = {}
        self.rising: set[Node] = set()
        """The tensors whose range has widened in this half of the stream."""

    def begin(self, call: int, state: State) -> None:
        self.call, self.state, self.widened = call, state, list[Node]()

    def observe(self, node: Node, value: Any) -> Any:
        if node in self.watched and value.dtype is not torch.bool:
            (low, high), (least, most) = finite_range(value), self.ranges.get(node, (0.0, 0.0))
            if low < least * _RECORD or high > most * _RECORD:
                self.ranges[node] = min(low, least), max(high, most)
                self.widened.append(node)
        return value

    def end(self) -> None:
        if self.widened:
            self.rising.update(self.widened)
            self.holders |= dict.fromkeys(self.widened, self.call)
            self.states[self.call] = self.state
            kept = sorted(self.states.keys() & self.holders.values())[-_MOST_RECORDS:]
            self.states = {call: self.states[call] for call in kept}
