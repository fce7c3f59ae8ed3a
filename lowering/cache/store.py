"""The cache's folder: private to the user, bounded in size, and safe for concurrent callers."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import diskcache
import platformdirs
from pydantic import ByteSize, TypeAdapter, ValidationError

from fxmend.diagnostics import InputError
from fxmend.passes.graph.capture import log

_DEFAULT_SIZE = "5GB"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Store:
    """Holds bytes by key. An entry that cannot be read whole and unchanged is a miss."""

    folder: Path
    most_bytes: int

    @classmethod
    def of_user(cls) -> Store | None:
        """Give the store that the environment names, unless it is switched off."""
        folder = os.environ.get("FXMEND_CACHE_DIR", platformdirs.user_cache_dir("fxmend"))
        size = os.environ.get("FXMEND_CACHE_SIZE") or _DEFAULT_SIZE
        try:
            most_bytes = TypeAdapter(ByteSize).validate_python(size)
        except ValidationError:
            raise InputError(f"FXMEND_CACHE_SIZE is {size!r}. Give a size such as 5GB.") from None
        return cls(Path(folder).expanduser().absolute() / "store", most_bytes) if folder else None

    def get(self, key: str) -> bytes | None:
        with self._forgiving(), self._opened() as entries:
            if entry := entries.get(key):
                data = entry[_CHECKSUM_BYTES:]
                if entry[:_CHECKSUM_BYTES] == _checksum(key, data):
                    return data
            entries.delete(key)
        return None

    def has(self, key: str) -> bool:
        """Say whether there is an entry, without reading it."""
        with self._forgiving(), self._opened() as entries:
            return key in entries
        return False

    def put(self, key: str, data: bytes) -> None:
        with self._forgiving(), self._opened() as entries:
            if len(data) < self.most_bytes:
                entries.set(key, _checksum(key, data) + data)
                entries.cull()

    def _opened(self) -> diskcache.Cache:
        """Entries are pickles, so a folder that anyone else can write to is never read."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if (status := self.folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
            raise PermissionError(f"{self.folder} is not private to this user")
        policy = {"size_limit": self.most_bytes, "eviction_policy": "least-recently-used"}
        return diskcache.Cache(str(self.folder), **policy)

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        """A full disk or a damaged index only costs the time that the cache would have saved."""
        try:
            yield
        except Exception as error:
            log.debug("The cache in %s is passed over: %s", self.folder, error)
            if isinstance(error, sqlite3.DatabaseError):
                shutil.rmtree(self.folder, ignore_errors=True)


def _checksum(key: str, data: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(data)
    return digest.digest()
