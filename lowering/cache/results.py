"""Look a result up by what it is made of, or else compute it and keep it."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fxmend.diagnostics.wording import counted
from fxmend.lowering.cache.digest import NoDigest, digest_of
from fxmend.lowering.cache.keys import environment_key
from fxmend.lowering.cache.store import Store
from fxmend.lowering.worker.channel import TensorPickler
from fxmend.lowering.worker.shelf import Shelf, Shelved

T = TypeVar("T")


@dataclass(frozen=True)
class Cache:
    """One call's view of the store. Without a store, it only computes."""

    store: Store | None = None
    hits: Counter[str] = field(default_factory=Counter)
    own: set[str] = field(default_factory=set)
    """The keys that this call has written, which are no news to the user when read again."""

    @property
    def summary(self) -> tuple[str, ...]:
        """Say what came from the cache, for the report."""
        return tuple(counted(count, what) for what, count in self.hits.items())

    def result(
        self,
        what: str,
        made_of: Callable[[], Any],
        compute: Callable[[], T],
        shelf: Shelf | None = None,
        is_final: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """Give what `compute` gave for the same `made_of()`. Its large tensors lie on `shelf`."""
        try:
            key = self.store and digest_of((what, environment_key(), made_of()))
        except NoDigest:
            key = None
        if not (self.store and key):
            return compute()
        if data := self.store.get(key):
            with contextlib.suppress(_Evicted):
                found: T = _Reader(data, self.store, shelf).load()
                self.hits.update([] if key in self.own else [what])
                return found
        if is_final(computed := compute()):
            self.store.put(key, _written(computed, self.store, shelf))
            self.own.add(key)
        return computed


class _Evicted(Exception):
    """A tensor that the result needs has left the store."""


def _written(value: Any, store: Store, shelf: Shelf | None) -> bytes:
    """Pickle a result. Each large tensor is an entry of its own, which results share."""

    class Writer(TensorPickler):
        def persistent_id(self, part: Any) -> Any:
            if isinstance(part, Shelved) and shelf:
                if not store.has(part.name):
                    store.put(part.name, shelf.read(part.name))
                return part.name, part.dtype, part.shape
            return "shelf" if isinstance(part, Shelf) else None

    with io.BytesIO() as file:
        Writer(file, protocol=5).dump(value)
        return file.getvalue()


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, store: Store, shelf: Shelf | None) -> None:
        super().__init__(io.BytesIO(data))
        self.store, self.shelf = store, shelf

    def persistent_load(self, name: Any) -> Any:
        if name == "shelf" or not self.shelf:
            return self.shelf
        shelved = Shelved(*name)
        if not self.shelf.has(shelved.name):
            if (data := self.store.get(shelved.name)) is None:
                raise _Evicted
            self.shelf.write(shelved.name, data)
        return shelved
