"""Export a buffer as one, also where `forward` reaches it through a plain object or a list.

The static caches of transformers do so. Export by itself would take the tensor for a constant.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from fxmend.passes.graph.attributes import Attributes


@contextlib.contextmanager
def with_buffers_followed(model: nn.Module, attributes: Attributes) -> Iterator[None]:
    """During a call, all that holds a buffer gets the tensor that export traces in its place."""
    names = {buffer: name for name, buffer in model.named_buffers()}
    aliases = [(holder, key, holder[key]) for holder, key in attributes.holders_of(names)]
    traced: list[Any] = []

    def enter(*_: Any) -> None:
        traced[:] = [model.get_buffer(names[buffer]) for _, _, buffer in aliases]
        for (holder, key, _), tensor in zip(aliases, traced, strict=True):
            holder[key] = tensor

    def leave(*_: Any) -> None:
        for (holder, key, buffer), tensor in zip(aliases, traced, strict=True):
            with contextlib.suppress(LookupError):
                holder[key] = buffer if holder[key] is tensor else holder[key]

    with model.register_forward_pre_hook(enter), model.register_forward_hook(leave, prepend=True):
        yield
