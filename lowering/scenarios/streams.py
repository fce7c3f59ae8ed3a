"""Later calls of a model with state: every position of a cache, and a long stream."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from fxmend.lowering.scenarios.blends import blends, missing_calls
from fxmend.lowering.scenarios.positions import Positions
from fxmend.lowering.scenarios.samples import (
    Coverage,
    GraphSession,
    Origin,
    Sample,
    has_state,
    is_answered,
    simulation_work,
)
from fxmend.lowering.scenarios.simulation import State, Stream, simulate_stream
from fxmend.passes.graph.domain import Inputs, Run
from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.evaluate import Runner
from fxmend.passes.graph.ops import is_custom, overload_of
from fxmend.passes.graph.tensors import bytes_of, is_float
from fxmend.runtime.session import Calls

# A stream is simulated for about half a minute at most. The longest passes what fp16 counts to.
_SIMULATED_WORK, _SIMULATED_CALLS = 6e10, (64, 4096)
_VARIED_STREAMS, _VARIED_CALLS, _VARIED_SNAPSHOTS = 4, 256, 10
_LONGEST_PERIOD, _TRIAL_CALLS = 16, 64
# Of the executed calls, so many are compared: all positions of a usual cache, some of a stream.
_COMPARED_POSITIONS, _COMPARED_CALLS, _COMPARED_BYTES = 1024, 64, 2**27


@dataclass(frozen=True)
class Later:
    """What a method meets after the user's samples."""

    coverage: Coverage = field(default_factory=Coverage)
    memory: Mapping[str, float] = field(default_factory=dict)
    drift: tuple[Run, Run] | None = None
    stream: Stream | None = None


def later_calls(draft: Draft, method: str, calls: Sequence[Inputs], executable: int) -> Later:
    """Repeat the user's `calls`, of which the program gets at most `executable`."""
    if _is_written_by_native_code(draft):
        note = "Later calls were not checked, since a custom operator would not survive the end."
        return Later(Coverage(notes=[note]))
    positions = Positions.of(draft, calls)
    if not (has_state(draft) or (positions and positions.end)):
        return Later()
    least, most = _SIMULATED_CALLS
    count = min(most, max(least, int(_SIMULATED_WORK // draft.analysis(simulation_work))))
    if positions and positions.end:
        return _walk(draft, method, calls, positions, count, executable)
    cycle = _furthest_reaching(draft, calls)
    count = len(cycle) * 2 ** round(math.log2(count / len(cycle)))
    endless = positions.walk(cycle, positions.first(calls[0])) if positions else None
    stream = simulate_stream(
        draft, itertools.islice(endless or itertools.cycle(cycle), count), len(cycle)
    )
    names = [f"call {number:,} of a stream" for number in range(1, len(stream.calls) + 1)]
    checked = stream.calls[:executable]
    coverage = Coverage(
        _snapshots(stream, names),
        _long_run(draft, method, checked, names, _COMPARED_CALLS),
        description=[_describe_stream(stream, len(checked))],
    )
    return Later(
        coverage, stream.memory, _drift(draft, stream, stream.calls[-len(cycle) :]), stream
    )


def varied_calls(draft: Draft, calls: Sequence[Inputs], with_tails: bool) -> Coverage:
    """Of some runs of blends, the calls at which a tensor is largest.

    Few samples lack the rare values, and repeated ones take a state along one path only.
    """
    if len(calls) < 2 or not any(map(is_float, draft.inputs)) or _is_written_by_native_code(draft):
        return Coverage()
    past, missing = len(calls) * has_state(draft), missing_calls(calls) * with_tails
    affordable = int(_SIMULATED_WORK / 4 // draft.analysis(simulation_work))
    left = min(_VARIED_CALLS, affordable, _VARIED_CALLS if past else missing)
    positions, samples = Positions.of(draft, calls) if left else None, list[Sample]()
    fresh: Iterator[Inputs] = itertools.islice(blends(calls, bool(missing)), 4 * _VARIED_CALLS)
    if missing:
        # A value past the samples' may lie outside the domain of `log` or `acos`.
        fresh = filter(functools.partial(is_answered, GraphSession(draft)), fresh)
    for _ in range(_VARIED_STREAMS):
        some = list(itertools.islice(fresh, min(left, _VARIED_CALLS // 2)))
        if len(some) <= past:
            break
        walk = positions.walk(some, positions.first(calls[0])) if positions else some
        stream = simulate_stream(draft, itertools.islice(walk, len(some)), None)
        names = [f"call {n:,} of a varied stream" for n in range(1, len(stream.calls) + 1)]
        samples += _snapshots(stream, names)[-_VARIED_SNAPSHOTS:]
        left -= len(stream.calls)
    return Coverage(samples)


def read_after(
    later: Later,
    writer: str,
    names: Mapping[str, str],
    calls: Sequence[Inputs],
    before: Calls,
    executable: int,
) -> Later:
    """Another method's `calls` along a writer's stream. `names` are its names for the buffers."""
    if not (stream := later.stream) or not stream.states:
        return Later()

    def renamed(state: State) -> State:
        return {names[name]: value for name, value in state.items() if name in names}

    samples = [
        Sample(inputs, f"a call after {at:,} of {writer}", Origin.STREAM, fresh=True, state=state)
        for (at, state), inputs in zip(
            ((at, renamed(state)) for at, state in stream.states.items()), itertools.cycle(calls)
        )
    ]
    last = max(stream.states)
    lead = [*before, *((writer, inputs) for inputs in stream.calls[:last])]
    long_runs = [replace(samples[-1], lead=lead)] if 0 < last <= executable else []
    drift = later.drift and tuple(Run(tuple(calls), renamed(run.state)) for run in later.drift)
    return Later(Coverage(samples, long_runs), drift=drift)  # type: ignore[arg-type]


def _furthest_reaching(draft: Draft, calls: Sequence[Inputs]) -> Sequence[Inputs]:
    """The calls to repeat. A flag may reset or hold the state, and an app may never set it."""
    cycles = [calls]
    for values in zip(*calls, strict=True):
        if all(isinstance(value, Tensor) and value.numel() == 1 for value in values):
            flags = [value.item() for value in values]
            if set(flags) == {0, 1}:
                cycles += [
                    list(itertools.compress(calls, (f == on for f in flags))) for on in (0, 1)
                ]
    cycles = [cycle[:: math.ceil(len(cycle) / _LONGEST_PERIOD)] for cycle in cycles]

    def reach(cycle: Sequence[Inputs]) -> float:
        trial = simulate_stream(draft, itertools.islice(itertools.cycle(cycle), _TRIAL_CALLS), None)
        states = (value for state in trial.states.values() for value in state.values())
        return max(
            (float(value.double().nan_to_num(0, 0, 0).norm()) for value in states), default=0
        )

    return max(cycles, key=reach) if cycles[1:] else cycles[0]


def _drift(draft: Draft, stream: Stream, calls: Sequence[Inputs]) -> tuple[Run, Run] | None:
    """An integer that grows may be an index, whose cache ends long before the far state."""
    floats = {name: value for name, value in stream.far.items() if value.is_floating_point()}
    for growing in filter(None, (stream.far, floats)):
        last = stream.states[max(stream.states)]
        with contextlib.suppress(IndexError, RuntimeError):
            Runner(draft).play([far := Run(tuple(calls), {**last, **growing})])
            return Run(tuple(calls), last), far
    return None


def _walk(
    draft: Draft,
    method: str,
    calls: Sequence[Inputs],
    positions: Positions,
    simulated: int,
    executable: int,
) -> Later:
    """Go on from the user's furthest call. Where time is short, positions are skipped evenly."""
    assert positions.end
    name, first = draft.inputs[positions.places[0]].name, min(map(positions.first, calls))
    span = f"`{name}` from {first:,} to {positions.end - 1:,}"
    furthest = max(range(len(calls)), key=lambda at: positions.after(calls[at]))
    past = list(calls[: furthest + 1]) if has_state(draft) else []
    rest = list(positions.walk(calls, positions.after(past[-1]) if past else first))
    if not rest:
        return Later(Coverage(description=[span]))

    def names(walked: Sequence[Inputs]) -> list[str]:
        return [f"the call at position {positions.first(inputs):,}" for inputs in walked]

    walked = past + _spread(rest, simulated)
    stream = simulate_stream(draft, walked, None)
    # The user's own samples are calibrated on already.
    snapshots = _snapshots(stream, names(walked), since=len(past))
    checked = stream.calls
    if len(checked) > executable:
        checked = _spread(past + rest, executable)
    since = len(past) if checked is stream.calls else 0
    long_run = _long_run(draft, method, checked, names(checked), _COMPARED_POSITIONS, since)
    if len(checked) < len(past) + len(rest):
        span += f" ({len(walked):,} calls simulated, {len(checked):,} executed)"
    return Later(Coverage(snapshots, long_run, description=[span]), stream.memory, None, stream)


def _spread(calls: list[Inputs], count: int) -> list[Inputs]:
    """So many at most, with the first and the last."""
    if len(calls) <= count:
        return calls
    return [calls[round(n * (len(calls) - 1) / (count - 1))] for n in range(count)]


def _snapshots(stream: Stream, names: Sequence[str], since: int = 0) -> list[Sample]:
    return [
        Sample(stream.calls[at], names[at], Origin.STREAM, fresh=True, state=state)
        for at, state in stream.states.items()
        if at >= since
    ]


def _long_run(
    draft: Draft, method: str, calls: list[Inputs], names: Sequence[str], most: int, since: int = 0
) -> list[Sample]:
    """One scenario of all the calls, of which at most so many are compared, the last among them."""
    results = [*draft.output.all_input_nodes, *written_placeholders(draft) & set(draft.inputs)]
    most = max(2, min(most, _COMPARED_BYTES // max(1, sum(map(bytes_of, results)))))
    # Odd, so that the compared calls do not keep in step with the period.
    step = math.ceil((len(calls) - since) / most) | 1
    compared = range(len(calls) - 1, since - 1, -step)[::-1]
    return [
        Sample(
            calls[at],
            names[at],
            Origin.STREAM,
            fresh=not start,
            lead=[(method, inputs) for inputs in calls[start:at]],
        )
        for start, at in zip((0, *(at + 1 for at in compared)), compared, strict=False)
    ]


def _describe_stream(stream: Stream, executed: int) -> str:
    text = f"a stream of {len(stream.calls):,} calls"
    if stream.is_refused:
        text += ", the most that the model takes"
    elif stream.far:
        text += f", in which {_listed(stream.far)} keeps growing"
    elif not math.isinf(max(stream.memory.values(), default=math.inf)):
        text += ", in which the state settles"
    return text if executed == len(stream.calls) else f"{text} ({executed:,} executed)"


def _listed(names: Mapping[str, object]) -> str:
    first, *others = sorted(names)
    return f"`{first}`" + (f" with {len(others)} more" if others else "")


def _is_written_by_native_code(draft: Draft) -> bool:
    """A kernel may abort the process at a position past its cache, where PyTorch would raise."""

    def readers() -> Iterator[object]:
        for user in (user for node in written_placeholders(draft) for user in node.users):
            yield from (user.target, *user.args[:1])

    return any(overload and is_custom(overload) for overload in map(overload_of, readers()))
