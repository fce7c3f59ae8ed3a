"""Keep fxmend's work on graphs from touching the rest of the user's process."""

from __future__ import annotations

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator
from unittest import mock

import torch

# torch traces through process-wide state, so one thread at a time may work on graphs.
_TRACING = threading.Lock()
# These print the errors of a trace, which fxmend catches and reports in its own words.
_LOUD = (
    "torch.utils._pytree",
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.symbolic_shapes",
)


class _Turn(threading.local):
    held: contextlib.ExitStack | None = None

    def take(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_TRACING)
            stack.enter_context(warnings.catch_warnings())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            # Choosing NNPACK would put a guard on a dynamic batch.
            stack.enter_context(torch.backends.nnpack.flags(False))
            warnings.simplefilter("ignore")
            for name in _LOUD:
                stack.enter_context(mock.patch.object(logging.getLogger(name), "disabled", True))
            self.held = stack.pop_all()

    def give_up(self) -> None:
        held, self.held = self.held, None
        if held:
            held.close()


_turn = _Turn()


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Work on graphs without another thread, a printed warning or a change to torch's seed."""
    if _turn.held:
        yield
        return
    _turn.take()
    try:
        yield
    finally:
        _turn.give_up()


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Let other threads work meanwhile, with the process's warning filters and seed restored."""
    if not _turn.held:
        yield
        return
    _turn.give_up()
    try:
        yield
    finally:
        _turn.take()


@contextlib.contextmanager
def on_threads(most: int) -> Iterator[None]:
    """On a busy machine, threads wait longer for each other than a small operator takes."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(most, before))
    try:
        yield
    finally:
        torch.set_num_threads(before)
