"""A folder of tensors that both processes map, each written once and named by its content."""

from __future__ import annotations

import ctypes
import gc
import hashlib
import os
import secrets
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fxmend.diagnostics import ToolchainError
from fxmend.lowering.worker.scratch import remove_if_own, scratch

LEAST_BYTES = 2**16
"""A smaller tensor is not worth a file."""
_LARGE_BYTES, _MADV_PAGEOUT = 2**27, 21
_mapped: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


@dataclass(frozen=True)
class Shelved:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class Shelf:
    """The folder goes with the object that was made here. A worker's copy does not own it."""

    def __init__(self) -> None:
        self.folder = Path(scratch(), f"weights-{secrets.token_hex(8)}")
        weakref.finalize(self, remove_if_own, self.folder, os.getpid())

    def put(self, tensor: Tensor) -> Shelved:
        data = tensor.detach().reshape(-1).view(torch.uint8).numpy().data
        if not self.has(name := hashlib.sha256(data).hexdigest()):
            self.write(name, data)
        return Shelved(name, tensor.dtype, tuple(tensor.shape))

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def write(self, name: str, data: bytes | memoryview) -> None:
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            (part := self.folder / f"{name}.part").write_bytes(data)
            part.rename(self.folder / name)
        except OSError as error:
            raise ToolchainError(
                f"Cannot write the weights to {self.folder.parent}: {error.strerror}."
                " Set TMPDIR to a folder with room for them."
            ) from None

    def get(self, shelved: Shelved) -> Tensor:
        """A private mapping: a write to it changes no other."""
        path = self.folder / shelved.name
        data = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8)
        _mapped.add(data.untyped_storage())
        return data.view(shelved.dtype).view(shelved.shape)

    def mapped(self, tensor: Tensor) -> Tensor:
        """Give a tensor's values from a file, if it is large, so that they take no memory."""
        return self.get(self.put(tensor)) if tensor.nbytes >= LEAST_BYTES else tensor


class NamingShelf(Shelf):
    """Only names the tensors, for a program whose digest is all that is wanted."""

    def has(self, name: str) -> bool:
        return True


def make_room(size: int) -> None:
    """Give back all the memory that can be, where work on so many bytes is worth that time."""
    if size > _LARGE_BYTES:
        # Graphs are cycles, and glibc keeps what they free.
        gc.collect()
        if sys.platform == "linux":
            ctypes.CDLL(None).malloc_trim(0)
        page_out()


def page_out() -> None:
    """Give back the memory of all mapped tensors. They keep their values, and are read again."""
    for storage in list(_mapped) if sys.platform == "linux" else ():
        start, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        ctypes.CDLL(None).madvise(start, size, _MADV_PAGEOUT)
