"""Output files appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fxmend.diagnostics.errors import InputError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now what writing to `path` would raise after the long work."""
    with _scratch_beside(Path(path)):
        pass


def write_whole(path: str | os.PathLike[str], content: bytes | str) -> None:
    """Write `content` to `path`. On any failure an existing file stays as it was."""
    destination = Path(path).resolve()
    with _scratch_beside(destination) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
        if destination.exists():
            shutil.copymode(destination, scratch)
        scratch.replace(destination)


@contextlib.contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        with tempfile.TemporaryDirectory(prefix=".fxmend-", dir=path.parent) as folder:
            yield Path(folder, path.name)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
