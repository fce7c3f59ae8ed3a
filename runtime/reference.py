"""The precision in which a model of bfloat16 or float16 is run, to judge a program by."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.floats import HALF_FLOATS, InFloat32, computed_types
from fxmend.runtime.compare import ratios

NOISY_DB, MEANT_DB = 40, 20
"""A model whose own rounding costs it more than the first would blur a float program's floor of
30 dB. One that differs from float32 by more than the second means its rounding."""
_SAMPLES = 4


class ReferencePrecision:
    """The model runs as it is, unless its own rounding would be blamed on the program."""

    def __init__(self) -> None:
        self.widened: set[torch.dtype] = set()
        self.results: list[Any] = []

    def call(self, model: Callable[..., Any], args: Any, kwargs: Any) -> list[Any]:
        """Give the model's flat outputs, in the types that it declares."""
        if not self.widened:
            return tree_leaves(model(*args, **kwargs))
        with InFloat32(self.widened):
            outputs = tree_leaves(model(*args, **kwargs))
        pairs = zip(outputs, self.results, strict=True)
        return [value.to(dtype) if dtype else value for value, dtype in pairs]

    def choose(self, original: Draft, answer: Callable[[Sequence[Any]], list[Any]]) -> str:
        """Try both ways on the user's samples. Say so in a sentence if float32 is taken."""
        types, db = original.analysis(computed_types).intersection(HALF_FLOATS), None
        if not types:
            return ""
        results: Any = original.output.args[0]
        self.results = [getattr(getattr(r, "meta", {}).get("val"), "dtype", None) for r in results]
        calls = original.model.given[:_SAMPLES]
        with contextlib.suppress(Exception):
            own = list(map(answer, calls))
            self.widened = types
            db = min(min(ratios(answer(x), given)) for x, given in zip(calls, own, strict=True))
        if db is not None and MEANT_DB <= db < NOISY_DB:
            return (
                "Compared with the model as it computes in float32. Its own rounding to half"
                f" precision puts it {db:.1f} dB from that."
            )
        self.widened = set()
        return ""
