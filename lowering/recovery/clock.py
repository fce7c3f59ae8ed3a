"""The deadline of a call, its progress, and the work that it had to leave undone."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from torch.fx import Node

from fxmend.diagnostics.progress import Step
from fxmend.lowering.worker.failure import Failure

# A large model would otherwise get no search at all, and be refused to save a few minutes.
_MOST_RESERVED_SECONDS = 150


class GaveUp(Exception):
    """The search ends without a result. `nodes` are the fewest that were seen to fail."""

    def __init__(self, why: str, failure: Failure, nodes: Sequence[Node] = ()) -> None:
        super().__init__(why)
        self.failure, self.nodes = failure, nodes


class Clock:
    """Ends the searches in time for the work that must follow them, or at the first Ctrl-C.

    The work without which there is no verified program is always done.
    """

    def __init__(
        self, budget: float, progress: Callable[[str], None] | None, started: float | None = None
    ) -> None:
        self.budget, self.progress = budget, progress
        self.started = time.monotonic() if started is None else started
        self.undone: tuple[str, ...] = ()
        self.best_db: float | None = None
        self._prefix, self._replays, self._is_interrupted = "", False, False
        self._searches: list[str] = []
        self._searched, self._reserve, self._probes = 0.0, 0.0, 0
        self._method, self._methods, self._stage = 0, 1, 0.0

    def say(self, step: str, stage: float | None = None) -> None:
        """Tell the user of a step. `stage` is the share of the method's work that is done."""
        self._stage = max(self._stage, stage or 0)
        if self.progress:
            share = (self._method + self._stage) / self._methods
            self.progress(Step(self._prefix + step, share, self.best_db))

    def note_score(self, db: float | None) -> None:
        self.best_db = max((each for each in (db, self.best_db) if each is not None), default=None)

    def begin(self, method: str, place: int, methods: int, replays: bool) -> None:
        """Begin work on one of the methods. Where a recipe `replays`, nothing is searched for."""
        self._prefix = f"{method}, method {place + 1} of {methods}: " if methods > 1 else ""
        self._method, self._methods, self._stage = place, methods, 0.0
        self._replays, self.best_db = replays, None

    @contextlib.contextmanager
    def running(self, what: str = "the search for mixed precision") -> Iterator[None]:
        """Surround a search, or other work that can be left undone. Ctrl-C only ends that."""
        began = time.monotonic()
        if not self._searches:
            # What is still to be compiled and verified takes about as long as the work so far.
            ordinary = (began - self.started - self._searched) / (self._method + 1)
            self._reserve = min(ordinary * (self._methods - self._method), _MOST_RESERVED_SECONDS)
        self._searches.append(self._prefix + what)
        try:
            yield
        except KeyboardInterrupt:
            if self._is_interrupted:
                raise
            self._is_interrupted = True
            self._leave_undone()
            self.say("interrupted: finishing the best program so far. Ctrl-C again gives up")
        finally:
            self._searches.pop()
            self._searched += 0 if self._searches else time.monotonic() - began

    def must_stop(self) -> bool:
        """Say whether the search that is running must end, and if so note it as left undone."""
        is_late = time.monotonic() + self._reserve >= self.started + self.budget
        if (is_late or self._is_interrupted) and not self._replays:
            self._leave_undone()
        return is_late or self._is_interrupted or self._replays

    @property
    def why_over(self) -> str:
        if self._replays:
            return "a recipe is replayed with no search"
        used_up = f"the call used up its budget of {self.budget:g} s"
        return "the call was interrupted" if self._is_interrupted else used_up

    @property
    def has_time_to_spare(self) -> bool:
        """Whether to begin what is only nice to have, which gets the budget's first half."""
        return time.monotonic() + self._reserve < self.started + self.budget / 2

    def start_probe(self, what: str, failure: Failure) -> None:
        if self.must_stop():
            raise GaveUp(self.why_over, failure)
        self._probes += 1
        self.say(f"probe {self._probes}: {what}")

    def _leave_undone(self) -> None:
        said = (f"{what}, since {self.why_over}" for what in self._searches[-1:])
        self.undone = tuple(dict.fromkeys((*self.undone, *said)))
