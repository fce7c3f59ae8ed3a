"""The cache of a transformers model, held in buffers that an exported program keeps."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer


def static_cache(model: Any, length: int) -> Any:
    """Make an empty cache in which every attention layer holds `length` positions."""
    cache = StaticCache(config=model.config.get_text_config(decoder=True), max_cache_len=length)
    cache.layers = [_without_window(layer, length) for layer in cache.layers]
    return cache


def _without_window(layer: Any, length: int) -> Any:
    """A sliding layer branches on its length. The mask alone keeps a full layer to the window."""
    if not isinstance(layer, StaticSlidingWindowLayer):
        return layer
    if hasattr(layer, "conv_states"):
        hybrid = cache_utils.LinearAttentionAndStaticFullAttentionLayer
        return hybrid(max_cache_len=length, number_of_states=layer.number_of_states)
    return StaticLayer(length)


@dataclass(frozen=True)
class _CacheSlot:
    """The place of one tensor of a cache: a layer's attribute, or an entry of one."""

    buffer: str
    holder: dict[Any, Any]
    key: Any

    @property
    def is_by_position(self) -> bool:
        """Whether the attention mask hides what an earlier conversation left in it."""
        return self.key in ("keys", "values")


def _slots(cache: Any) -> Iterator[_CacheSlot]:
    for index, layer in enumerate(cache.layers):
        for field, value in vars(layer).items():
            if isinstance(value, dict):
                slots = [_CacheSlot(f"{field}_{index}_{key}", value, key) for key in value]
            else:
                slots = [_CacheSlot(f"{field}_{index}", vars(layer), field)]
            for slot in slots:
                held = slot.holder[slot.key]
                if isinstance(held, Tensor) and held.is_floating_point():
                    yield slot


class CacheBuffers(nn.Module):
    """Buffers for the tensors of `cache`, whose layers have learnt their shapes from one step."""

    def __init__(self, cache: Any) -> None:
        super().__init__()
        self.template = cache
        for slot in _slots(cache):
            self.register_buffer(slot.buffer, torch.zeros_like(slot.holder[slot.key]), False)
            slot.holder[slot.key] = torch.empty(0)

    def open(self, position: Tensor) -> Any:
        """Give a cache for a call that starts at `position`. It writes keys and values in place.

        A runner's `reset()` clears no buffer, so other state starts from zero at position 0.
        """
        cache = copy.copy(self.template)
        cache.layers = [_copy_at(layer, position) for layer in cache.layers]
        for slot in _slots(cache):
            buffer = getattr(self, slot.buffer)
            if not slot.is_by_position:
                buffer = buffer * position.clamp(max=1).to(buffer.dtype)
            slot.holder[slot.key] = buffer
        return cache

    def close(self, cache: Any) -> None:
        """Store what the call left in the state that is not kept by position."""
        for slot in _slots(cache):
            if not slot.is_by_position:
                getattr(self, slot.buffer).copy_(slot.holder[slot.key])


def _copy_at(layer: Any, position: Tensor) -> Any:
    layer = copy.copy(layer)
    for field, value in vars(layer).items():
        if isinstance(value, dict):
            setattr(layer, field, dict(value))
        elif field.startswith("cumulative_length"):
            setattr(layer, field, position.clone())
    return layer
