"""Keep fxmend's work on graphs from touching the rest of the user's process."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from fxmend.passes.graph.compat import TorchDispatchMode

T = TypeVar("T")
# torch traces through process-wide state, so one thread at a time may work on graphs.
_TRACING = threading.Lock()
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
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
            # Choosing NNPACK would put a guard on a dynamic batch.
            stack.enter_context(torch.backends.nnpack.flags(False))
            warnings.simplefilter("ignore")
            # A graph is many small objects, and each full collection walks all of them.
            stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            for logger in map(logging.getLogger, _LOUD):
                stack.callback(setattr, logger, "disabled", logger.disabled)
                logger.disabled = True
            self.held = stack.pop_all()

    def give_up(self) -> None:
        held, self.held = self.held, None
        if held:
            held.close()


_turn = _Turn()


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Work on graphs without another thread or a printed warning."""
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
    """Let other threads work meanwhile, with the process's warning filters restored."""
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


def copy_of(value: T, memo: dict[int, Any] | None = None) -> T:
    """Copy deeply, also where a call with gradients has left its history in a tensor."""
    with _WithoutHistory():
        return copy.deepcopy(value, memo)


class _WithoutHistory(TorchFunctionMode):
    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return copy.deepcopy(args[0].detach(), args[1])
        return call(*args, **kwargs or {})


@functools.cache
def may_draw(operator: Any) -> bool:
    """Whether an operator draws random numbers, with some arguments at least."""
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


class OwnRandomNumbers(TorchDispatchMode):
    """While open, this thread draws from a seeded generator, and leaves the process's alone.

    Restoring the process's generator afterwards would make other threads repeat their numbers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        family, kwargs = op.overloadpacket, kwargs or {}
        if not may_draw(op):
            return op(*args, **kwargs)
        schemas = (getattr(family, name)._schema for name in family.overloads())
        if kwargs.get("generator") or all("Generator" not in str(each) for each in schemas):
            return op(*args, **kwargs)
        return family(*args, **kwargs | {"generator": self.generator})
