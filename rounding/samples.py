"""The calls that rounding is fitted to, and those that are held out to judge it by."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxmend.passes.graph.domain import Inputs
from fxmend.passes.graph.draft import Draft, state_of

_MOST_CALLS, _MOST_IN_A_STREAM, _ONE_IN = 128, 512, 6
_DIGITS = 6


@dataclass(frozen=True)
class RoundingSamples:
    """Calls in the order in which they are made. One alone cannot be split, and counts as none."""

    calls: Sequence[Inputs] = ()
    is_stream: bool = False

    @classmethod
    def of(cls, draft: Draft) -> RoundingSamples:
        calls = draft.model.calibration
        if len(calls) < 2:
            return cls()
        if state_of(draft):
            return cls(calls[:_MOST_IN_A_STREAM], is_stream=True)
        return cls(calls[:: math.ceil(len(calls) / _MOST_CALLS)])

    @classmethod
    def named(cls, draft: Draft, digests: str) -> RoundingSamples | None:
        """Find the calls with these `digests` among the calibration samples, if all are there."""
        known = {_digest(inputs): inputs for inputs in draft.model.calibration} if digests else {}
        wanted = [digests[at : at + _DIGITS] for at in range(0, len(digests), _DIGITS)]
        if not known.keys() >= set(wanted):
            return None
        return cls([known[digest] for digest in wanted], bool(state_of(draft)))

    @property
    def digests(self) -> str:
        return "".join(map(_digest, self.calls))

    @property
    def held_out(self) -> range:
        """The places of every sixth call, or of the last sixth of a stream."""
        count = len(self.calls)
        if self.is_stream:
            return range(count - math.ceil(count / _ONE_IN), count)
        return range(count - 1, 0, -_ONE_IN)


def _digest(inputs: Inputs) -> str:
    digest = hashlib.sha256()
    for value in inputs:
        if isinstance(value, Tensor):
            flat = (
                value.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
            )
            digest.update(flat.view(torch.uint8).numpy().data)
        else:
            digest.update(repr(value).encode())
    return digest.hexdigest()[:_DIGITS]
