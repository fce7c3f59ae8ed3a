"""The inputs that say where in a cache a call writes, and calls that walk them to its end."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.lowering.scenarios.samples import GraphSession, answer_of, has_state
from fxmend.passes.graph.bounds import is_integer
from fxmend.passes.graph.domain import Inputs
from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.ops import family_of, ops
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rules.float32.paths import upstream

_UPDATES = ops("index_put index_copy index_add scatter scatter_add slice_scatter select_scatter")
# A model that takes a position this far out has no end of its own, as a ring buffer has none.
_ENDLESS = 2**20


@dataclass(frozen=True)
class Positions:
    """Integer inputs that count on together from call to call."""

    places: tuple[int, ...]
    """Among the flat inputs. The first is the one that `end` is for."""
    end: int | None
    """The first position that the model refuses."""

    @classmethod
    def of(cls, draft: Draft, calls: Sequence[Inputs]) -> Positions | None:
        integers = [place for place, node in enumerate(draft.inputs) if is_integer(node)]
        indices = _indices_of_updates(draft)
        writing = [place for place in integers if draft.inputs[place] in indices]
        counting = [p for p in integers if has_state(draft) and _counts([c[p] for c in calls])]
        leader = next(iter([*(p for p in writing if p in counting), *writing, *counting]), None)
        if leader is None or not all(_is_span(call[leader]) for call in calls):
            return None
        followers = [
            place
            for place in integers
            if place in counting or "pos" in draft.inputs[place].name
            if place != leader and all(_is_span(call[place]) for call in calls)
        ]
        endless = cls((leader, *followers), None)
        return cls(endless.places, endless._first_refused(draft, calls[0]))

    def first(self, inputs: Inputs) -> int:
        return int(inputs[self.places[0]].min())

    def after(self, inputs: Inputs) -> int:
        """Where the next call begins."""
        return int(inputs[self.places[0]].max()) + 1

    def moved(self, inputs: Inputs, first: int) -> Inputs:
        shift = first - self.first(inputs)
        return tuple(v + shift if at in self.places else v for at, v in enumerate(inputs))

    def walk(self, calls: Sequence[Inputs], first: int) -> Iterator[Inputs]:
        """The calls in turn, each where the one before it ended. The last ends at the end."""
        for inputs in itertools.cycle(calls):
            length = self.after(inputs) - self.first(inputs)
            if self.end is not None and first >= self.end:
                return
            yield self.moved(inputs, min(first, (self.end or _ENDLESS) - length))
            first += length

    def _first_refused(self, draft: Draft, inputs: Inputs) -> int | None:
        length, first = self.after(inputs) - self.first(inputs), self.first(inputs)

        def is_refused(position: int) -> bool:
            return answer_of(GraphSession(draft), self.moved(inputs, position)) is None

        # The end is mostly the length of an axis of the state, which saves the search.
        for size in sorted({n for node in written_placeholders(draft) for n in _shape(node)})[::-1]:
            if size - length >= first and not is_refused(size - length):
                if is_refused(size - length + 1):
                    return size
                break
        if not is_refused(_ENDLESS):
            return None
        return first + bisect.bisect(range(first, _ENDLESS), False, key=is_refused) + length - 1


def _shape(node: Node) -> list[int]:
    return [size for size in node.meta["val"].shape if isinstance(size, int)]


def _indices_of_updates(draft: Draft) -> set[Node]:
    """All that decides which rows of a buffer, or of a cache that is an input, are written."""
    caches = written_placeholders(draft) | set(filter(is_float, draft.inputs))
    deciding = []
    for node in draft.operations:
        op, operands = family_of(node.target), node.all_input_nodes
        is_update = op in _UPDATES and operands[0] in caches
        if is_update or (op in ops("where") and written_placeholders(draft) & set(operands)):
            deciding += [a for a in operands[int(is_update) :] if not is_float(a)][:1]
    return upstream(deciding, lambda node: not is_float(node))


def _is_span(value: Tensor) -> bool:
    """Whether it holds one position, or some in a row."""
    if not value.numel() or value.min() < 0:
        return False
    return value.dim() == 0 or bool((value.diff() == 1).all())


def _counts(values: list[Tensor]) -> bool:
    """Whether most calls begin where the one before them ended. A new text begins anew."""
    pairs = [(a, b) for a, b in itertools.pairwise(values) if a.numel() and b.numel()]
    steps = [torch.equal(a.max() + 1, b.min()) for a, b in pairs]
    return len(steps) >= 2 and 2 * sum(steps) > len(steps)
