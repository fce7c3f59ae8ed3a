"""A digest of a value by its content, which is the same in any process."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Mapping, Set
from enum import Enum
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from fxmend.lowering.worker.shelf import Shelf
from fxmend.passes.graph.compat import OpOverload, OpOverloadPacket

_SPELT_OUT = (
    *(str, int, float, complex, range, type(None), os.PathLike, Enum),
    *(torch.dtype, OpOverload, OpOverloadPacket),
)
# The code of these packages is part of every key.
_KEYED_CODE = ("fxmend.", "executorch.")


class NoDigest(Exception):
    """The value holds something whose behaviour no digest covers, such as the user's function."""


def digest_of(value: Any) -> str:
    digest = hashlib.sha256()
    _add(digest, value)
    return digest.hexdigest()


def _add(digest: Any, value: Any) -> None:
    if isinstance(value, _SPELT_OUT):
        digest.update(f"{value!r};".encode(errors="backslashreplace"))
    elif isinstance(value, bytes | bytearray | memoryview):
        digest.update(hashlib.sha256(value).digest())
    elif type(value) in (Tensor, torch.nn.Parameter):
        data = value.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data
        _add(digest, (value.dtype, tuple(value.shape), value.stride(), data))
    elif isinstance(value, list | tuple):
        digest.update(b"[%d" % len(value))
        for item in value:
            _add(digest, item)
    elif isinstance(value, Mapping):
        _add(digest, ("mapping", *value.items()))
    elif isinstance(value, Set):
        _add(digest, ("set", *sorted(map(digest_of, value))))
    elif not isinstance(value, Shelf):  # what lies on a shelf is named by its content
        _add(digest, (type(value).__qualname__, fields_of(value)))


def fields_of(value: Any, *left_out: str) -> dict[str, Any]:
    """Give the fields of one of fxmend's own records, so that a new field is keyed by itself."""
    if not type(value).__module__.startswith(_KEYED_CODE):
        raise NoDigest(type(value))
    if isinstance(value, BaseModel):
        names = list(type(value).model_fields)
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        raise NoDigest(type(value))
    return {name: getattr(value, name) for name in names if name not in left_out}
