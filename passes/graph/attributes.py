"""A record of a model's Python attributes, to tell which ones a call changes and to undo that."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

ABSENT = object()
"""The value of a key that a dictionary lacks."""
_MODULE_KEYS = frozenset(vars(nn.Module()))
_PLAIN = (bool, int, float, complex, str, bytes, type(None))


@dataclass(frozen=True)
class Change:
    """A key of a dictionary or of an object that has another value, or a whole list or set."""

    name: str
    """As in `encoder.cache['last']`."""
    holder: Any
    key: Any
    """`ABSENT` where the change is that of `holder` as a whole."""
    before: Any

    @property
    def now(self) -> Any:
        return self.holder if self.key is ABSENT else self.holder.get(self.key, ABSENT)

    def undo(self) -> None:
        if isinstance(self.holder, np.ndarray):
            self.holder[...] = self.before
        elif isinstance(self.holder, set):
            self.holder.intersection_update(self.before)
            self.holder.update(self.before)
        elif self.key is ABSENT:
            self.holder.clear()
            self.holder.extend(self.before)
        elif self.before is ABSENT:
            del self.holder[self.key]
        else:
            self.holder[self.key] = self.before


class Attributes:
    """All that the modules of a model reach through containers and through the user's objects."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        """The tensors in attributes. A buffer is among them if an attribute holds it too."""
        self._held: list[tuple[str, Any, Any, bool]] = []
        self._buffers: list[tuple[str, Any, dict[str, Any]]] = []
        pending: deque[tuple[str, Any]] = deque(model.named_modules())
        seen: set[int] = set()
        while pending:
            name, value = pending.popleft()
            if id(value) not in seen:
                seen.add(id(value))
                pending += self._record(name, value)

    def changes(self) -> list[Change]:
        """A buffer counts only where there was none, since export keeps the others as state."""
        found = [change for each in self._held for change in _changes(*each)]
        return found + [c for c in self._buffer_changes() if not isinstance(c.before, Tensor)]

    def restore(self, but: Container[str] = ()) -> None:
        for change in self.changes():
            if change.name not in but:
                change.undo()

    def holders_of(self, tensors: Container[Tensor]) -> Iterator[tuple[Any, Any]]:
        """Give each dictionary, object or list that holds one of these tensors, with its key."""
        for _, holder, before, _ in self._held:
            if isinstance(holder, dict | list):
                items = before.items() if isinstance(holder, dict) else enumerate(before)
                yield from ((holder, k) for k, v in items if isinstance(v, Tensor) and v in tensors)

    def restore_buffers(self) -> None:
        """Put back the tensors that an assignment has replaced."""
        for change in self._buffer_changes():
            change.undo()

    def _buffer_changes(self) -> list[Change]:
        return [change for each in self._buffers for change in _changes(*each, True)]

    def _record(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """Note what `value` holds, and give those of its parts that may hold more."""
        parts: list[tuple[str, Any]] = []
        if isinstance(value, Tensor):
            self.tensors += [] if isinstance(value, nn.Parameter) else [value]
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.dtype.kind != "O":
                self._held.append((name, value, value.copy(), False))
        elif isinstance(value, list | deque | set | tuple):
            if not isinstance(value, tuple):
                self._held.append((name, value, list(value), False))
            parts = [(f"{name}[{i}]", v) for i, v in enumerate(value) if type(v) not in _PLAIN]
        elif isinstance(value, dict):
            self._held.append((name, value, dict(value), False))
            parts = [(f"{name}[{k!r}]", v) for k, v in value.items() if type(v) not in _PLAIN]
        elif _has_own_fields(value):
            fields = dict(vars(value))
            self._held.append((name, vars(value), fields, True))
            if isinstance(value, nn.Module):
                if isinstance(value._buffers, dict):
                    self._buffers.append((name, value._buffers, dict(value._buffers)))
                fields = {k: v for k, v in fields.items() if k not in _MODULE_KEYS}
                fields |= dict(value._modules.items())
            parts = [(_field(name, k), v) for k, v in fields.items() if type(v) not in _PLAIN]
        return parts


@contextlib.contextmanager
def values_kept(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Undo what is written to these tensors meanwhile."""
    plain = (t for t in tensors if type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided)
    saved = [(t, t.detach().clone(), t.is_leaf) for t in plain if not t.is_meta]
    try:
        yield
    finally:
        for tensor, before, was_leaf in saved:
            if was_leaf and not tensor.is_leaf:
                tensor.detach_()
            if not (torch.equal(before, tensor) or _differ_only_by_nan(before, tensor)):
                tensor.data.copy_(before)


def _differ_only_by_nan(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _has_own_fields(value: Any) -> bool:
    """A logger or a lock is the process's, and not the model's."""
    if isinstance(value, nn.Module | SimpleNamespace):
        return True
    package = str(type(value).__module__).partition(".")[0]
    is_foreign = package == "torch" or package in sys.stdlib_module_names
    return not is_foreign and type(getattr(value, "__dict__", None)) is dict


def _field(owner: str, key: Any) -> str:
    return f"{owner}.{key}" if owner else str(key)


def _changes(name: str, holder: Any, before: Any, is_object: bool) -> Iterator[Change]:
    if isinstance(holder, dict):
        for key in before | holder:
            old = before.get(key, ABSENT)
            if not _is_same(old, holder.get(key, ABSENT)):
                path = _field(name, key) if is_object else f"{name}[{key!r}]"
                yield Change(path, holder, key, old)
        return
    if isinstance(holder, np.ndarray):
        is_same = holder.tobytes() == before.tobytes()
    elif isinstance(holder, set):
        is_same = holder == set(before)
    else:
        is_same = len(holder) == len(before) and all(map(_is_same, before, holder))
    if not is_same:
        yield Change(name, holder, ABSENT, before)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _PLAIN and old == new)
