"""The modules that become a program's methods. Each calls the user's model of transformers."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from fxmend.language.caches import CacheBuffers, static_cache
from fxmend.lowering.worker.shelf import Shelf
from fxmend.passes.graph.coded import LARGE_MODEL
from fxmend.passes.graph.isolation import copy_of

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


def in_float32(model: nn.Module) -> Any:
    """Copy the model for inference in float32. Tensors that need no conversion are shared.

    The copy of a large model lies in mapped files, which take no memory while a worker compiles.
    """
    memo: dict[int, Any] = {}
    shelf = Shelf() if sum(map(Tensor.numel, model.parameters())) > LARGE_MODEL else None
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_floating_point() or tensor.dtype is torch.float32:
            memo[id(tensor)] = tensor
        elif isinstance(tensor, nn.Parameter):
            value = tensor.detach().float()
            value = shelf.mapped(value) if shelf and not value.is_meta else value
            memo[id(tensor)] = nn.Parameter(value, requires_grad=False)
        else:
            memo[id(tensor)] = tensor.float()
    return copy_of(model, memo).eval()


class CausalDecoder(nn.Module):
    """Takes tokens and their positions, and gives the logits after the last token.

    With `gives_positions`, the model gets the positions and a mask, in place of making its own.
    """

    def __init__(self, model: Any, max_length: int, gives_positions: bool = False) -> None:
        super().__init__()
        self.model, self.max_length, self.gives_positions = model, max_length, gives_positions
        cache = static_cache(model, max_length)
        with torch.no_grad():
            _last_logits(model, cache, input_ids=_one_token())
        self.cache = CacheBuffers(cache)
        self.eval()

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        cache = self.cache.open(cache_position[0])
        inputs = {"input_ids": input_ids}
        if self.gives_positions:
            inputs["position_ids"] = cache_position[None]
            inputs["attention_mask"] = torch.ones(1, self.max_length, dtype=torch.int64)
        logits = _last_logits(self.model, cache, **inputs)
        self.cache.close(cache)
        return logits


class Encoder(nn.Module):
    """Gives the keys and values of the decoder's cross-attention, stacked into one tensor.

    The runner hands that tensor to each step, so the methods share no state and no step projects
    the encoder's states again. For text, one more entry of the stack holds the padding mask.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, source: Tensor) -> Tensor:
        masks = padding_mask(self.model, source)
        states = self.model.get_encoder()(source, **masks)[0]
        own, cross = (Cache(layer_class_to_replicate=DynamicLayer) for _ in range(2))
        given = {"decoder_input_ids": _one_token(), "encoder_outputs": BaseModelOutput(states)}
        _last_logits(self.model, EncoderDecoderCache(own, cross), **given, **masks)
        stack = [tensor for layer in cross.layers for tensor in (layer.keys, layer.values)]
        stack += [mask[:, None, :, None].float().expand_as(stack[0]) for mask in masks.values()]
        return torch.cat(stack)


class TextDecoder(nn.Module):
    """Takes a token, the result of `Encoder` and the token's position, and gives the logits."""

    def __init__(self, model: Any, max_length: int, source: Tensor) -> None:
        super().__init__()
        self.model, self.is_masked = model, not source.is_floating_point()
        cache = static_cache(model, max_length)
        with torch.no_grad():
            self.width = model.get_encoder()(source)[0].shape[-1]
            encoded = Encoder(model)(source)
            # The configuration may count the encoder's layers.
            count = len(encoded) // 2
            cache.layers = [copy.deepcopy(cache.layers[0]) for _ in range(count)]
            self._step(_one_token(), encoded, cache)
        self.cache = CacheBuffers(cache)
        self.eval()

    def forward(self, input_ids: Tensor, encoded: Tensor, cache_position: Tensor) -> Tensor:
        return self._step(input_ids, encoded, self.cache.open(cache_position[0]))

    def _step(self, tokens: Tensor, encoded: Tensor, own: Any) -> Tensor:
        cross = Cache(layers=[DynamicLayer() for _ in own.layers])
        for index, layer in enumerate(cross.layers):
            layer.keys, layer.values = (encoded[at : at + 1] for at in (2 * index, 2 * index + 1))
            layer.is_initialized = True
        # Its constructor would branch on the lengths of the layers.
        cache = EncoderDecoderCache(Cache(layers=[]), Cache(layers=[]))
        cache.self_attention_cache, cache.cross_attention_cache = own, cross
        cache.is_updated = dict.fromkeys(range(len(cross.layers)), True)
        # With the keys and values at hand, the model reads only the shape of the encoder's states.
        states = torch.zeros(()).expand(1, encoded.shape[2], self.width)
        given = {"decoder_input_ids": tokens, "encoder_outputs": BaseModelOutput(states)}
        if self.is_masked:
            given["attention_mask"] = (encoded[-1:, 0, :, 0] > 0.5).to(torch.int64)
        return _last_logits(self.model, cache, **given)


def padding_mask(model: Any, source: Tensor) -> dict[str, Tensor]:
    """Give the keyword that hides the pad tokens of a text. Features have none."""
    if source.is_floating_point():
        return {}
    pad = model.config.pad_token_id
    return {"attention_mask": (source != (-1 if pad is None else pad)).to(torch.int64)}


def with_own_cache(decoder: Any) -> Any:
    """Copy a decoder, so that calling it leaves the state of the one to be exported as it is."""
    return copy.deepcopy(decoder, {id(decoder.model): decoder.model})


def _one_token() -> Tensor:
    return torch.zeros(1, 1, dtype=torch.int64)


def _last_logits(model: Any, cache: Any, **inputs: Any) -> Tensor:
    takes = inspect.signature(model.forward).parameters
    options = dict.fromkeys(_CACHE_ARGUMENTS, cache) | {"logits_to_keep": 1}
    inputs |= {name: value for name, value in options.items() if name in takes}
    return model(**inputs, use_cache=True).logits[:, -1:]
