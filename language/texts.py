"""The texts that a causal model is calibrated and checked on, and the calls that feed them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxmend.language.contract import call_at

Text = list[int]
Calls = list[tuple[Tensor, Tensor]]

_WRITTEN_TEXTS, _WRITTEN_TOKENS = 4, 40
# Each call is a run of the whole model, so these bound the time that calibration takes.
_MOST_PROMPTS, _MOST_STEPS, _LEAST_STEPS_OF_TEXT = 16, 32, 4


def written_by(decoder: Any, start: int, max_length: int) -> list[Text]:
    """Have the model write texts from the token `start`, drawn by its own probabilities."""
    generator, texts = torch.Generator().manual_seed(0), list[Text]()
    for _ in range(_WRITTEN_TEXTS):
        texts.append(text := [start])
        while len(text) < min(_WRITTEN_TOKENS, max_length):
            with torch.no_grad():
                chances = decoder(*call_at(text[-1:], len(text) - 1))[0, -1].softmax(-1)
            text.append(int(torch.multinomial(chances, 1, generator=generator)))
    return texts


def joined(texts: Sequence[Text], length: int, skip: int = 0) -> Text:
    """Give `length` tokens of the texts one after another, repeated if need be."""
    return list(itertools.islice(itertools.cycle(itertools.chain(*texts)), skip, skip + length))


def one_by_one(text: Text, start: int = 0) -> Calls:
    return [call_at([text[at]], at) for at in range(start, len(text))]


def single_token_calls(texts: Sequence[Text], max_length: int) -> Calls:
    """Feed one text that fills the cache, and then the start of several others."""
    others = _spread(texts[1:], _MOST_STEPS // _LEAST_STEPS_OF_TEXT)
    starts = [text[: _MOST_STEPS // len(others)] for text in others]
    return [call for text in (joined(texts, max_length), *starts) for call in one_by_one(text)]


def prompt_calls(texts: Sequence[Text], max_length: int) -> Calls:
    """Feed prompts with a few steps after each, a second turn, and the longest prompt."""
    chosen = _spread(texts, _MOST_PROMPTS)
    long = joined(texts, max_length)
    turn = max(2, min(max_length // 4, 8))
    calls = [call_at(long[:turn], 0), call_at(long[turn : 2 * turn], turn)]
    calls += [call_at(long[:-1], 0), *one_by_one(long, max_length - 1)]
    for text in chosen:
        prompt = max(2, len(text) - _MOST_STEPS // len(chosen))
        calls += [call_at(text[:prompt], 0), *one_by_one(text, prompt)]
    return calls


def _spread(texts: Sequence[Text], most: int) -> Sequence[Text]:
    return texts[:: -(-len(texts) // most)] if texts else texts
