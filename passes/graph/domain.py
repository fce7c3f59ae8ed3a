"""The calls that the user declared beyond the samples, as calibration and the rules see them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

Inputs = tuple[Any, ...]
"""The flat inputs of one call."""


@dataclass(frozen=True)
class Run:
    """Calls that are made in order."""

    calls: tuple[Inputs, ...]
    state: Mapping[str, Tensor] = field(default_factory=dict)
    """The buffers that do not start at their first value, by name."""


@dataclass(frozen=True)
class Domain:
    """What was learnt from the declared sizes, the positions of a cache and a long stream."""

    runs: tuple[Run, ...] = ()
    """Value ranges are taken from these as well as from the user's samples."""
    memory: Mapping[str, float] = field(default_factory=dict)
    """For each buffer, the calls that it takes to forget a value; infinite if it never does."""
    drift: tuple[Run, Run] | None = None
    """Where state keeps growing: calls at the stream's end, and the same calls far beyond it."""
