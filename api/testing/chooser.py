"""The source of a model's random choices, which hypothesis or a seeded generator backs."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Mapping
from typing import TypeVar

T = TypeVar("T")


class Chooser:
    """Every choice comes from `below`, and 0 is the simplest, so failures shrink towards it.

    A choice may come with `advice`. A source follows it in place of chance, and ignores it where
    it replays or shrinks earlier choices. So the choices alone decide the model.
    """

    def __init__(
        self,
        below: Callable[[int], int],
        nested: Callable[[Callable[[], None]], None] = lambda choose: choose(),
        advise: Callable[[int], None] = lambda choice: None,
    ) -> None:
        self.below = below
        self.nested = nested
        """Runs a function whose choices a shrinker sees as one part."""
        self.advise = advise
        """Proposes the result of the next call of `below`."""

    def integer(self, least: int, greatest: int) -> int:
        return least + self.below(greatest - least + 1)

    def pick(self, *options: T) -> T:
        """One of the options. Put the simplest first, and repeat one to favour it."""
        return options[self.below(len(options))]

    def weighted(self, weights: Mapping[T, int], advice: T | None = None) -> T:
        options, ends = list(weights), list(itertools.accumulate(weights.values()))
        if advice is not None and advice in weights:
            self.advise(ends[options.index(advice)] - 1)
        return options[bisect.bisect_right(ends, self.below(ends[-1]))]

    def chance(self, probability: float, advice: bool | None = None) -> bool:
        if advice is not None:
            self.advise(99 * advice)
        return self.below(100) >= round(100 * (1 - probability))

    def shuffled(self, count: int) -> list[int]:
        left = list(range(count))
        return [left.pop(self.below(len(left))) for _ in range(count)]
