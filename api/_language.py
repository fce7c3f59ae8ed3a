"""A model of transformers as `prefill` and `decode`, with the metadata of ExecuTorch's runner."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxmend.diagnostics import InputError, Target
from fxmend.diagnostics.errors import only_own_errors, summarize

if TYPE_CHECKING:
    from fxmend.lowering import Lowered

_MOST_STEPS = 48
"""Of `decode`, to calibrate and check on."""


class LanguageModel:
    """A causal language model or an encoder-decoder, to give to `lower`, `diagnose` or `verify`.

    Args:
        model: What `from_pretrained` returns. It is not changed.
        samples: To calibrate and check on: lists of token ids, or the encoder's inputs.
        max_length: The tokens that the cache holds.
        prefill_length: The most tokens in one call of a causal model's `prefill`. A backend without
            dynamic shapes takes exactly so many.
    """

    @only_own_errors()
    def __init__(
        self,
        model: Any,
        samples: Sequence[Any],
        max_length: int = 256,
        prefill_length: int = 16,
    ) -> None:
        from fxmend._steps import Decoder, Encoder

        if not hasattr(model, "generation_config"):
            raise InputError(
                f"{type(model).__name__} is not a model of transformers that generates."
            )
        self.model = model
        self.max_length, self.prefill_length = max_length, prefill_length
        self.has_encoder = bool(self.model.config.is_encoder_decoder)
        if max_length < 2 or not (self.has_encoder or 2 <= prefill_length < max_length):
            raise InputError("prefill_length must be at least 2, and less than max_length.")
        self.samples = [self._as_input(sample) for sample in samples]
        if not self.samples or not all(sample.numel() for sample in self.samples):
            raise InputError("Give as samples at least one list of token ids, or encoder input.")
        if self.has_encoder and len({sample.shape for sample in self.samples}) > 1:
            raise InputError("The encoder's inputs differ in shape. Pad them to one length.")
        try:
            self.decoder = Decoder(model, max_length, self.samples[0] if self.has_encoder else None)
        except Exception as error:
            raise InputError(
                f"The model does not run with a static cache: {summarize(error)}"
            ) from error
        self.prefill = Encoder(self.decoder) if self.has_encoder else self.decoder

    def arguments(self, target: Target) -> tuple[Any, ...]:
        """The methods, their inputs, keywords, dynamic shapes and samples."""
        is_dynamic = target.capabilities.takes_dynamic_shapes and not self.has_encoder
        samples = self._of_encoder() if self.has_encoder else self._of_texts()
        length = torch.export.Dim("length", max=self.prefill_length)
        shapes = {"prefill": ({1: length}, {0: length})} if is_dynamic else None
        inputs = {name: calls[0] for name, calls in samples.items()}
        return {"prefill": self.prefill, "decode": self.decoder}, inputs, None, shapes, samples

    def metadata(self, target: Target) -> dict[str, Any]:
        config, is_dynamic = self.model.generation_config, target.capabilities.takes_dynamic_shapes
        values = {
            "get_max_seq_len": self.max_length if self.has_encoder else self.prefill_length,
            "get_max_context_len": self.max_length,
            "get_vocab_size": self.model.config.get_text_config(decoder=True).vocab_size,
            "get_bos_id": config.decoder_start_token_id
            if self.has_encoder
            else config.bos_token_id,
            "get_eos_ids": self._ends() or None,
            "use_kv_cache": True,
            "use_sdpa_with_kv_cache": False,
            "enable_dynamic_shape": is_dynamic and not self.has_encoder,
        }
        return {name: value for name, value in values.items() if value is not None}

    @only_own_errors()
    def generate(
        self, lowered: Lowered, prompt: Any, max_new_tokens: int = 32, forced: Sequence[int] = ()
    ) -> list[int]:
        """The likeliest tokens, one by one, up to an end token or the cache's end.

        `forced` are the first tokens after an encoder-decoder's start token, such as a language.
        """
        given, new = self._as_input(prompt), list[int]()
        pending = list(forced) if self.has_encoder else given[0].tolist()
        if not (given.numel() and len(pending) < self.max_length):
            raise InputError(f"The prompt must have from 1 to {self.max_length - 1} tokens.")
        least = (
            2 if lowered.report.target.capabilities.takes_dynamic_shapes else self.prefill_length
        )
        with lowered.session() as session:
            at = int(self.has_encoder)
            logits = session.run_method("prefill", given) if self.has_encoder else None
            while len(new) < max_new_tokens and not set(new[-1:]) & set(self._ends()):
                if not pending:
                    new.append(int(logits[0, -1].argmax()))  # type: ignore[index]
                    pending = new[-1:]
                if at >= self.max_length or len(new) == max_new_tokens:
                    break
                count = self.prefill_length if len(pending) >= least and not self.has_encoder else 1
                tokens, pending = pending[:count], pending[count:]
                logits = session.run_method(
                    "prefill" if count > 1 else "decode", *_call(tokens, at)
                )
                at += len(tokens)
        return new

    def _as_input(self, sample: Any) -> Tensor:
        if isinstance(sample, str):
            raise InputError(
                "A sample is text. Give its token ids, as tokenizer.encode returns them."
            )
        tensor = torch.as_tensor(sample)
        return tensor[None] if tensor.dim() == 1 else tensor

    def _ends(self) -> list[int]:
        ends = self.model.generation_config.eos_token_id
        return [ends] if isinstance(ends, int) else list(ends or ())

    def _of_texts(self) -> dict[str, list[Any]]:
        """The start of each text is prefilled. The last goes on, and then each is decoded anew."""
        texts, count = (
            [sample[0, : self.max_length].tolist() for sample in self.samples],
            self.prefill_length,
        )
        prefill = [_call((text * count)[:count], 0) for text in texts]
        steps = [(token, at) for at, token in enumerate(texts[-1]) if at >= count]
        steps = steps[: _MOST_STEPS // 2] + [(t, at) for text in texts for at, t in enumerate(text)]
        return {"prefill": prefill, "decode": [_call([t], at) for t, at in steps[:_MOST_STEPS]]}

    def _of_encoder(self) -> dict[str, list[Any]]:
        """`decode` gets what the model itself answers to the last input."""
        from fxmend._steps import Encoder

        decoder, steps = self.decoder.with_own_cache(), list[Any]()
        with torch.no_grad():
            logits = Encoder(decoder)(self.samples[-1])
            for at in range(1, min(self.max_length, _MOST_STEPS // 2)):
                steps.append(_call([int(logits[0, -1].argmax())], at))
                logits = decoder(*steps[-1])
        return {"prefill": [(sample,) for sample in self.samples], "decode": steps}


def _call(tokens: list[int], at: int) -> tuple[Tensor, Tensor]:
    return torch.tensor([tokens]), torch.arange(at, at + len(tokens))
