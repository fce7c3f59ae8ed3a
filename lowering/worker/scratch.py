"""The one temporary folder of a process. It goes when the process does, however that ends."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
from pathlib import Path

_PREFIX, _LOCK = "fxmend-", "in-use"


def scratch() -> Path:
    """Give this process's folder. The server removes it if the process is killed."""
    if not _folder_of(os.getpid()).exists():  # a cleaner of old files has taken it
        _folder_of.cache_clear()
    return _folder_of(os.getpid())


@functools.cache
def _folder_of(owner: int) -> Path:
    _remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    # The kernel releases the lock when the process ends, so the file stays open.
    fcntl.flock(os.open(folder / "new", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    (folder / "new").rename(folder / _LOCK)
    atexit.register(remove_if_own, folder, owner)
    return folder


def remove_if_own(folder: Path, owner: int) -> None:
    """Remove a folder, unless this process is only a fork of the one that made it."""
    if owner == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    """Remove the folders of processes that were killed together with their servers."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError), lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
