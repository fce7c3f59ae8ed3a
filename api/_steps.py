"""A model of transformers with its cache in buffers. Only `LanguageModel` imports this."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import (
    EncoderDecoderCache,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
)
from transformers.modeling_outputs import BaseModelOutput


class Decoder(nn.Module):
    """Tokens and their positions give the logits after the last. `source` is an encoder's input."""

    def __init__(self, model: Any, room: int, source: Tensor | None) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.takes = set(inspect.signature(model.forward).parameters)
        self.caches, self.encoded = [_static_cache(model, room)], None
        self.mask: Tensor | None = None
        with torch.no_grad():
            if source is not None:
                mask = self.mask_of(source)
                del self.mask
                self.register_buffer("mask", mask, persistent=False)
                self.encoded = self.encode(source).shape
                self.caches.append(_static_cache(model, self.encoded[1]))
            # The layers of a cache learn their shapes from a first step.
            self.step(torch.zeros(1, 1, dtype=torch.int64), self.caches, self._blank(), fills=True)
        for name, layer, field in self._fields():
            self.register_buffer(name, torch.zeros_like(getattr(layer, field)), persistent=False)

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        return self.step(input_ids, self.bound(cache_position[0]), self._blank(), fills=False)

    def with_own_cache(self) -> Decoder:
        return copy.deepcopy(self, {id(self.model): self.model})

    def mask_of(self, source: Tensor) -> Tensor | None:
        is_text = not source.is_floating_point()
        return (source != self.model.config.pad_token_id).to(torch.int64) if is_text else None

    def encode(self, source: Tensor) -> Tensor:
        mask = {} if self.mask is None else {"attention_mask": self.mask}
        return self.model.get_encoder()(source, **mask)[0]

    def bound(self, position: Tensor) -> list[Any]:
        """Copies of the caches that hold this module's buffers, which export replaces."""
        caches = [copy.copy(cache) for cache in self.caches]
        for cache in caches:
            cache.layers = [copy.copy(layer) for layer in cache.layers]
            for layer in cache.layers:
                layer.cumulative_length = position.clone()
        for name, layer, field in self._fields(caches):
            setattr(layer, field, getattr(self, name))
        return caches

    def step(
        self, tokens: Tensor, caches: list[Any], encoded: Tensor | None, fills: bool
    ) -> Tensor:
        cache, given = caches[0], dict[str, Any](input_ids=tokens)
        if encoded is not None:
            cache = EncoderDecoderCache(*map(_as_empty, caches))
            cache.self_attention_cache, cache.cross_attention_cache = caches
            cache.is_updated = dict.fromkeys(range(len(caches[1].layers)), not fills)
            given = {"decoder_input_ids": tokens, "encoder_outputs": BaseModelOutput(encoded)}
            given |= {} if self.mask is None else {"attention_mask": self.mask}
        options = {"cache": cache, "past_key_values": cache, "logits_to_keep": 1}
        given |= {name: value for name, value in options.items() if name in self.takes}
        return self.model(**given, use_cache=True).logits[:, -1:]

    def _blank(self) -> Tensor | None:
        """With its keys and values in the cache, only the shape of the encoder's result is read."""
        zero = torch.zeros((), dtype=self.model.dtype)
        return zero.expand(self.encoded) if self.encoded else None

    def _fields(self, caches: list[Any] | None = None) -> list[tuple[str, Any, str]]:
        return [
            (f"{'cross_' * kind}{field}_{index}", layer, field)
            for kind, cache in enumerate(caches or self.caches)
            for index, layer in enumerate(cache.layers)
            for field, value in vars(layer).items()
            if isinstance(value, Tensor) and value.is_floating_point()
        ]


class Encoder(nn.Module):
    """The encoder's input gives the logits after the start token, and fills the caches."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder, self.training = decoder, False

    def forward(self, source: Tensor) -> Tensor:
        decoder = self.decoder
        if decoder.mask is not None:
            decoder.mask.copy_(decoder.mask_of(source))  # type: ignore[arg-type]
        start = torch.tensor([[decoder.model.generation_config.decoder_start_token_id]])
        return decoder.step(
            start, decoder.bound(torch.tensor(0)), decoder.encode(source), fills=True
        )


def _static_cache(model: Any, room: int) -> Any:
    cache = StaticCache(config=model.config.get_text_config(decoder=True), max_cache_len=room)
    # A sliding layer branches on its length. The mask alone keeps a full one to the window.
    is_sliding = [isinstance(layer, StaticSlidingWindowLayer) for layer in cache.layers]
    cache.layers = [
        StaticLayer(room) if s else layer for s, layer in zip(is_sliding, cache.layers, strict=True)
    ]
    return cache


def _as_empty(cache: Any) -> Any:
    """EncoderDecoderCache would branch on the lengths of the layers that it is made with."""
    empty = copy.copy(cache)
    empty.layers = []
    return empty
