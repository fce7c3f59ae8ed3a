"""All that goes into one program: its methods, its constant methods, and notes for its report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxmend.passes.graph.capture import Model


@dataclass(frozen=True)
class Export:
    methods: Mapping[str, Model]
    constants: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
