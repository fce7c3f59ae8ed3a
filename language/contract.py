"""What a runner expects of a program: its methods, its metadata, and the order of the calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxmend.diagnostics import Target
from fxmend.passes.graph.export import Export

if TYPE_CHECKING:
    from fxmend.language.agreement import RunnerResult
    from fxmend.lowering import Lowered


class Contract(ABC):
    """One runner's way to call a model. `model` is in float32, and holds `max_length` tokens."""

    runner: str
    """What `check` runs the program through, as the report names it."""

    def __init__(self, model: Any, max_length: int) -> None:
        self.model, self.max_length = model, max_length

    @abstractmethod
    def export(self, target: Target) -> Export:
        """Export the methods in the form that the target takes."""

    @abstractmethod
    def generate(self, lowered: Lowered, prompt: Tensor, forced: Sequence[int]) -> Iterator[int]:
        """Call the program as the runner does, and give the likeliest tokens up to the end."""

    @abstractmethod
    def check(self, lowered: Lowered, seconds: float) -> RunnerResult:
        """Have the runner generate from the program, and ask the model about each token."""

    @property
    def end_tokens(self) -> list[int]:
        ends = self.model.generation_config.eos_token_id
        return [ends] if isinstance(ends, int) else list(ends or ())

    def metadata(self, **particular: Any) -> dict[str, Any]:
        """Give the constant methods. A runner takes unequal lengths for a sliding window."""
        values = {
            "get_max_seq_len": self.max_length,
            "get_max_context_len": self.max_length,
            "get_vocab_size": self.model.config.get_text_config(decoder=True).vocab_size,
            "get_eos_ids": self.end_tokens or None,
            "use_kv_cache": True,
            "use_sdpa_with_kv_cache": False,
        }
        return {name: value for name, value in (values | particular).items() if value is not None}

    def greedy(self, logits: Tensor, at: int, step: Callable[[int, int], Tensor]) -> Iterator[int]:
        """Give the token that `logits` choose for position `at`, and go on by `step(token, at)`."""
        while True:
            yield (token := int(logits[0, -1].argmax()))
            if token in self.end_tokens or at + 1 >= self.max_length:
                return
            logits, at = step(token, at), at + 1


def call_at(tokens: Sequence[int], at: int) -> tuple[Tensor, Tensor]:
    """Give the inputs that put `tokens` into the cache from position `at` on."""
    return torch.tensor([list(tokens)]), torch.arange(at, at + len(tokens))
