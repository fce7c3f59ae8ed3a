"""The budget of a call's searches."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from torch.fx import Node

from fxmend.lowering.worker.failure import Failure


class GaveUp(Exception):
    """The search ends without a result. `nodes` are the fewest that were seen to fail."""

    def __init__(self, why: str, failure: Failure, nodes: Sequence[Node] = ()) -> None:
        super().__init__(why)
        self.failure, self.nodes = failure, nodes


class Clock:
    """It runs only during a search, so that the ordinary work on each method costs no budget."""

    def __init__(
        self, budget: float, progress: Callable[[str], None] | None, replays: bool = False
    ) -> None:
        used_up = f"the search used up its budget of {budget:g} s"
        self.why_over = "a recipe is replayed with no search" if replays else used_up
        budget = 0 if replays else budget
        self.progress, self.prefix = progress, ""
        self.budget, self.left, self.deadline, self.probes = budget, budget, 0.0, 0

    def say(self, step: str) -> None:
        if self.progress:
            self.progress(self.prefix + step)

    @contextlib.contextmanager
    def within(self, prefix: str) -> Iterator[None]:
        self.prefix = prefix
        yield
        self.prefix = ""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.deadline = time.monotonic() + self.left
        try:
            yield
        finally:
            self.left = self.deadline - time.monotonic()

    @property
    def is_over(self) -> bool:
        return self.deadline <= time.monotonic()

    @property
    def has_time_to_spare(self) -> bool:
        """For what is only nice to have."""
        return self.deadline - time.monotonic() > self.budget * 3 / 4

    def start_probe(self, what: str, failure: Failure) -> None:
        if self.is_over:
            raise GaveUp(self.why_over, failure)
        self.probes += 1
        self.say(f"probe {self.probes}: {what}")
