"""The sizes of dynamic dimensions: the least, the greatest and some between."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxmend.diagnostics.report import Assumption
from fxmend.lowering.scenarios.blends import MOST_IN_A_ROW, blends
from fxmend.lowering.scenarios.positions import Positions
from fxmend.lowering.scenarios.probes import assumed
from fxmend.lowering.scenarios.samples import (
    Coverage,
    GraphSession,
    Origin,
    Sample,
    Simulation,
    answer_of,
    has_state,
    is_answered,
)
from fxmend.passes.graph.domain import Inputs
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import as_planned
from fxmend.passes.graph.guards import guards_of, length_of
from fxmend.passes.graph.tensors import dense_like, depends_on_data, tensors_in, tensors_of
from fxmend.runtime.compare import ratios

Sizes = Mapping[Any, int]
"""A value for each symbol of the graph's dynamic dimensions."""
Shapes = Sequence[Sequence[int] | None]

# A larger tensor would not fit in memory beside all that the comparison makes of it.
_MOST_ELEMENTS = 2**27
_NEIGHBOURS, _SMALL_SAMPLES, _SAME_DB = 64, 4, 60
_FROZEN = ", since export kept only that side of a branch"


def symbols_of(fakes: Any) -> dict[Any, Any]:
    """The dynamic dimensions of some fake tensors, each with what knows its bounds."""
    sizes: list[Any] = [s for t in tensors_in(fakes) for s in t.shape if not isinstance(s, int)]
    return {symbol: s.node.shape_env for s in sizes for symbol in s.node.expr.free_symbols}


def at_sizes(fake: Any, sizes: Sizes) -> list[int]:
    return [s if isinstance(s, int) else int(s.node.expr.subs(sizes)) for s in fake.shape]


def resized(value: Any, fake: Any, sizes: Sizes, more: Sequence[Any] = (), at: float = 0) -> Any:
    """`value`, cropped or tiled to the shape that `fake` has at these sizes.

    `more` values are joined to it before it repeats. Positions that count up go on counting. A crop
    is taken `at` a place between the start, 0, and the end, 1.
    """
    if not isinstance(value, Tensor):
        return value
    shape = at_sizes(fake, sizes)
    for axis, size in enumerate(shape):
        if _counts_up(value, axis):
            steps = torch.arange(size, dtype=value.dtype).view(-1, *[1] * (len(shape) - axis - 1))
            value = value.narrow(axis, 0, 1) + steps
        elif size <= value.shape[axis]:
            value = value.narrow(axis, int(at * (value.shape[axis] - size)), size)
        else:
            parts = [value]
            for other in more:
                own = [*value.shape[:axis], other.shape[axis], *value.shape[axis + 1 :]]
                parts.append(_tiled(other, own))
            value = _tiled(torch.cat(parts, axis), [*shape[: axis + 1], *value.shape[axis + 1 :]])
    return dense_like(value, fake)


def _tiled(value: Tensor, shape: Sequence[int]) -> Tensor:
    for axis, size in enumerate(shape):
        if size != value.shape[axis]:
            value = value.index_select(axis, torch.arange(size) % max(1, value.shape[axis]))
    return value


def _counts_up(value: Tensor, axis: int) -> bool:
    is_number = value.dtype is not torch.bool and not value.is_complex()
    return is_number and value.shape[axis] > 1 and bool((value.diff(dim=axis) == 1).all())


def guard_assumptions(draft: Draft) -> list[Assumption]:
    inputs = {node.name: node for node in draft.inputs}
    guards = guards_of(draft.model.program)
    return [assumed(inputs[guard.input], f"{guard}{_FROZEN}") for guard in guards]


def size_coverage(
    draft: Draft, model: Simulation, calls: Sequence[Inputs], largest: Shapes | None = None
) -> Coverage:
    """Samples of other sizes, made of the user's `calls`.

    A dimension without a maximum ends where an input reaches its `largest` shape. By default that
    is the example's, for which ExecuTorch then plans the memory.
    """
    space = _Space(draft, model, calls, largest)
    if not space.example:
        return Coverage()
    samples, taken = list[Sample](), list[Sizes]()
    for wish in space.wishes():
        if (sizes := space.nearest_to(wish)) and sizes not in taken:
            taken.append(sizes)
            # A small input has few values, so one of them says little of their range.
            count = min(len(calls), _SMALL_SAMPLES) if sizes == taken[0] else 1
            made = [space.inputs_at(sizes, len(samples) + n) for n in range(count)]
            if has_state(draft) and sum(_is_alike(made[0], call) for call in calls) >= count:
                # The user's calls of this size follow their past, which a made one would lack.
                continue
            name, fresh = f"a sample with {space.describe(sizes)}", has_state(draft)
            samples += [Sample(inputs, name, Origin.SIZES, fresh=fresh) for inputs in made]
    spans = {s: [each[s] for each in (*taken, space.example)] for s in space.example}
    least, most = ({s: end(values) for s, values in spans.items()} for end in (min, max))
    return Coverage(
        samples,
        description=[space.describe(least, most)],
        assumptions=list(dict.fromkeys(space.assumptions)),
        notes=space.notes,
    )


def _is_alike(one: Inputs, other: Inputs) -> bool:
    return [t.shape for t in tensors_in(one)] == [t.shape for t in tensors_in(other)]


class _Space:
    """The sizes that a graph's inputs may have."""

    def __init__(
        self, draft: Draft, model: Simulation, calls: Sequence[Inputs], largest: Shapes | None
    ) -> None:
        self.draft, self.model, self.calls = draft, model, calls
        self.fakes = [node.meta.get("val") for node in draft.inputs]
        self.shapes = symbols_of(self.fakes)
        self.example = {s: int(shapes.backed_var_to_val[s]) for s, shapes in self.shapes.items()}
        self.largest = largest or [
            at_sizes(fake, self.example) if isinstance(fake, Tensor) else None
            for fake in self.fakes
        ]
        self.guards = guards_of(draft.model.program) if self.example else []
        self.assumptions = guard_assumptions(draft)
        self.notes: list[str] = []
        positions = Positions.of(draft, calls) if self.example and has_state(draft) else None
        self.position_places = positions.places if positions else ()

    def wishes(self) -> Iterator[Sizes]:
        """All dimensions at once from the least to the greatest, and then each long by itself."""
        least, most = {s: self._least(s) for s in self.example}, self._greatest()
        yield least
        yield {s: min(least[s] + 1, most[s]) for s in least}
        for share in (1 / 3, 2 / 3):
            # Odd, since sizes that divide well hide faults.
            between = {s: round(least[s] * (most[s] / least[s]) ** share) | 1 for s in least}
            yield {s: min(size, most[s]) for s, size in between.items()}
        yield most
        for symbol in least if len(least) > 1 else ():
            yield {**least, symbol: most[symbol]}

    def nearest_to(self, wish: Sizes) -> Sizes | None:
        """The first sizes on the way to the example's that the guards and the model take."""
        allowed = (sizes for sizes in self._towards_example(wish) if self._meets_guards(sizes))
        for tried, sizes in enumerate(dict.fromkeys(tuple(each.items()) for each in allowed)):
            # The neighbours are all tried at first, and then ever fewer.
            if (tried < 8 or tried % 8 == 0) and self._is_right_at(dict(sizes)):
                return dict(sizes)
        return None

    def inputs_at(self, sizes: Sizes, first: int = 0) -> Inputs:
        """Where the calls are too few to fill the sizes, blends of them follow."""
        first %= len(self.calls)
        copies = max(math.ceil(size / max(1, self.example[s])) for s, size in sizes.items())
        more = itertools.islice(
            blends(self.calls), max(0, min(copies, MOST_IN_A_ROW) - len(self.calls))
        )
        values = zip(*self.calls[first:], *self.calls[:first], *more, strict=True)
        made = [
            resized(value, fake, sizes, more)
            for (value, *more), fake in zip(values, self.fakes, strict=True)
        ]
        # The call finds the state as it is at first, and no app leaves a gap in its cache.
        for place in self.position_places:
            start = resized(self.calls[0][place], self.fakes[place], sizes)
            steps = torch.arange(start.shape[-1], dtype=start.dtype) if start.dim() else None
            made[place] = start if steps is None else start[..., :1] + steps
        return tuple(made)

    def describe(self, sizes: Sizes, up_to: Sizes | None = None) -> str:
        """As in "`x` of [1, 1, 16] to [1, 256, 16]", for the first input of each dimension."""
        named = dict.fromkeys(self._place_of(symbol)[0] for symbol in self.example)
        ends = [sizes] if up_to is None else [sizes, up_to]
        return ", ".join(
            f"`{node.name}` of "
            + " to ".join(dict.fromkeys(str(at_sizes(node.meta["val"], end)) for end in ends))
            for node in named
        )

    def _bounds(self, symbol: Any) -> Any:
        declared = self.draft.model.program.range_constraints
        return declared.get(symbol) or self.shapes[symbol].var_to_range[symbol]

    def _least(self, symbol: Any) -> int:
        return max(1, int(self._bounds(symbol).lower))

    def _greatest(self) -> Sizes:
        most = dict(self.example)
        for symbol, example in self.example.items():
            if (upper := self._bounds(symbol).upper).is_Integer:
                most[symbol] = int(upper)
            else:
                sizes = range(example, 2**31)
                over = bisect.bisect(sizes, False, key=lambda n: self._exceeds({symbol: n}))
                most[symbol] = max(example, example + over - 1)
        declared = most
        while most != self.example and self._elements(most) > _MOST_ELEMENTS:
            most = {s: max(min(self.example[s], n), n * 3 // 4) for s, n in most.items()}
        if most != declared:
            self.notes.append(
                f"Not checked on {self.describe(declared)}, which is too large for this machine."
            )
        return most

    def _exceeds(self, sizes: Sizes) -> bool:
        return any(
            size > limit
            for fake, shape in zip(self.fakes, self.largest, strict=True)
            if shape
            for size, limit in zip(at_sizes(fake, {**self.example, **sizes}), shape, strict=True)
        )

    def _elements(self, sizes: Sizes) -> int:
        tensors = (t for node in self.draft.graph.nodes for t in tensors_of(node))
        shapes = {str(t.shape): t for t in tensors if symbols_of(t) and not depends_on_data(t)}
        return max(math.prod(at_sizes(tensor, sizes)) for tensor in shapes.values())

    def _towards_example(self, wish: Sizes) -> Iterator[Sizes]:
        doubling = (_NEIGHBOURS * 2**n for n in range(32))
        for step in itertools.chain(range(_NEIGHBOURS), doubling):
            yield {s: n + max(-step, min(step, self.example[s] - n)) for s, n in wish.items()}

    def _meets_guards(self, sizes: Sizes) -> bool:
        if not self.guards:
            return True
        blanks = [
            torch.empty(at_sizes(fake, sizes), device="meta") if isinstance(fake, Tensor) else fake
            for fake in self.fakes
        ]
        return all(guard.holds(blanks) for guard in self.guards)

    def _is_right_at(self, sizes: Sizes) -> bool:
        """Export takes a dynamic size for more than 1, and keeps no guard of that."""
        inputs = self.inputs_at(sizes)
        if not is_answered(self.model, inputs):
            return False
        if not (ones := [symbol for symbol, size in sizes.items() if size == 1]):
            return True
        graph = GraphSession(self.draft, as_planned)
        want, got = (answer_of(each, inputs) for each in (self.model, graph))
        if want and got and min(ratios(want, got)) >= _SAME_DB:
            return True
        if len(ones) == 1 or all(self._is_right_at({**self.example, s: 1}) for s in ones):
            for node, axis in map(self._place_of, ones):
                longer = f"{length_of(node.name, axis)} is more than 1"
                self.assumptions.append(assumed(node, longer + _FROZEN))
        return False

    def _place_of(self, symbol: Any) -> tuple[Any, int]:
        return next(
            (node, axis)
            for node in self.draft.inputs
            for tensor in tensors_of(node)
            for axis, size in enumerate(tensor.shape)
            if not isinstance(size, int) and symbol in size.node.expr.free_symbols
        )
