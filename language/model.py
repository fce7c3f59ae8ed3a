"""`LanguageModel`, which chooses the runner's contract for a model of transformers."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxmend.diagnostics import FxmendError, InputError, Target
from fxmend.diagnostics.errors import only_own_errors, summarize
from fxmend.language.tokenizer import encode, files_of, tokenizer_of

if TYPE_CHECKING:
    from fxmend.language.contract import Contract
    from fxmend.lowering import Lowered
    from fxmend.lowering.stages.settings import Settings
    from fxmend.passes.graph.export import Export

_LEAST_LENGTH = 4


class LanguageModel:
    """A causal language model or an encoder-decoder, to give to `lower`, `diagnose` or `verify`.

    Args:
        model: What `from_pretrained` returns. It is not changed.
        samples: To calibrate and check on: strings, lists of token ids, or the encoder's inputs.
            Without them, a causal model writes its own.
        max_length: The tokens that the cache holds.
        prefill_length: With `separate_prefill`, the most tokens in one call of `prefill`; a backend
            without dynamic shapes takes exactly so many. Otherwise only 1 has an effect: `forward`
            then takes one token at a time.
        tokenizer: A tokenizer or processor. By default, that of the model's checkpoint.
        separate_prefill: Make `prefill` and `decode`, which ExecuTorch's runners cannot use, in
            place of one `forward`.
    """

    @only_own_errors
    def __init__(
        self,
        model: Any,
        samples: Sequence[Any] | None = None,
        max_length: int = 256,
        prefill_length: int = 16,
        *,
        tokenizer: Any = None,
        separate_prefill: bool = False,
    ) -> None:
        if getattr(model, "generation_config", None) is None:
            raise InputError(
                f"{type(model).__name__} is not a model of transformers that generates."
            )
        self.model, self.max_length, self.prefill_length = model, max_length, prefill_length
        self.has_encoder = bool(model.config.is_encoder_decoder)
        self._check_lengths(separate_prefill)
        given = [samples] if isinstance(samples, str) else [] if samples is None else list(samples)
        if tokenizer is None:
            tokenizer = tokenizer_of(model, downloads=any(isinstance(s, str) for s in given))
        self.tokenizer = tokenizer
        self.samples = [self._as_input(sample) for sample in given]
        if not self.samples and (self.has_encoder or samples is not None):
            raise InputError("Give as samples at least one text, or one input of the encoder.")
        try:
            self._contract = self._choose_contract(separate_prefill)
        except FxmendError:
            raise
        except Exception as error:
            raise InputError(
                f"The model does not run with a static cache: {summarize(error)}"
            ) from error

    def export(self, target: Target) -> Export:
        """Export the methods that the runner calls, with their samples and the metadata."""
        return self._contract.export(target)

    def finish(self, lowered: Lowered, settings: Settings) -> Lowered:
        """Add the result of the runner's check to the report, and the tokenizer's files."""
        from fxmend.language.reporting import with_runner_check

        report = with_runner_check(self._contract, lowered, settings)
        return dataclasses.replace(lowered, report=report, companions=files_of(self.tokenizer))

    @only_own_errors
    def generate(
        self, lowered: Lowered, prompt: Any, max_new_tokens: int = 32, forced: Sequence[int] = ()
    ) -> list[int]:
        """Give the likeliest tokens, one by one, up to an end token or the cache's end.

        `prompt` is given as a sample is. `forced` are the first tokens after an encoder-decoder's
        start token, such as a language.
        """
        tokens: Any = self._contract.generate(lowered, self._as_input(prompt), forced)
        with contextlib.closing(tokens):
            return list(itertools.islice(tokens, max(0, max_new_tokens)))

    def _check_lengths(self, separate_prefill: bool) -> None:
        if self.max_length < _LEAST_LENGTH:
            raise InputError(f"max_length must be at least {_LEAST_LENGTH}.")
        config = self.model.config.get_text_config(decoder=True)
        positions = getattr(config, "max_target_positions", None)
        positions = positions or getattr(config, "max_position_embeddings", None)
        # Rotary positions have no end, and a table of positions has.
        if positions and self.max_length > positions and not hasattr(config, "rope_parameters"):
            raise InputError(f"The model has {positions} positions. Lower max_length to that.")
        if separate_prefill and self.has_encoder:
            raise InputError("separate_prefill is for causal models. Leave it out.")
        if separate_prefill and not 2 <= self.prefill_length < self.max_length:
            raise InputError("prefill_length must be at least 2, and less than max_length.")

    def _choose_contract(self, separate_prefill: bool) -> Contract:
        # These import transformers, which the rest of fxmend does without.
        from fxmend.language.causal import Forward, PrefillAndDecode
        from fxmend.language.seq2seq import EncoderAndTextDecoder
        from fxmend.language.steps import in_float32

        model = in_float32(self.model)
        if self.has_encoder:
            return EncoderAndTextDecoder(model, self.max_length, self.samples)
        texts = [sample[0].tolist() for sample in self.samples]
        if separate_prefill:
            return PrefillAndDecode(model, self.max_length, texts, self.prefill_length)
        return Forward(model, self.max_length, texts, takes_prompts=self.prefill_length != 1)

    def _as_input(self, sample: Any) -> Tensor:
        if isinstance(sample, str):
            sample = encode(self.tokenizer, sample)
        try:
            tensor = torch.as_tensor(sample)
        except (TypeError, ValueError, RuntimeError):
            what = type(sample).__name__
            raise InputError(f"A sample is a {what}. Give text, token ids or features.") from None
        tensor = tensor[None] if tensor.dim() == 1 else tensor
        if not (tensor.dim() and tensor.numel() and len(tensor) == 1):
            raise InputError("A sample or prompt must be one text or input, and not an empty one.")
        if tensor.is_floating_point() and self.has_encoder:
            return tensor.float()
        count = self.model.get_input_embeddings().weight.shape[0]
        if tensor.is_floating_point() or not 0 <= tensor.min() <= tensor.max() < count:
            raise InputError(f"Token ids must be whole numbers from 0 to {count - 1}.")
        return tensor.long()
