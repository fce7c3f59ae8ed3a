"""The one patch of hypothesis, by which the draws are steered."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock


def with_integers_from(data: Any, draw: Callable[..., int]) -> Any:
    """While open, one example's new integers come from `draw`, and are recorded for shrinking."""
    return mock.patch.object(data.provider, "draw_integer", draw)
