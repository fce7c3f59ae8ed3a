"""Find the most accurate program within `max_bytes`."""

from __future__ import annotations

from collections.abc import Callable

from fxmend.diagnostics import FxmendError
from fxmend.lowering.lowered import Lowered
from fxmend.lowering.stages.settings import Settings

_TRIES = 3


def within_size(lower: Callable[[Settings], Lowered], settings: Settings) -> Lowered:
    """Only a compiled program tells its size, so the smallest is made first."""
    if not (limit := settings.max_bytes):
        return lower(settings)
    # The smallest program may miss a tolerance that a larger one meets.
    settings = settings.model_copy(update={"spare_bytes": 0})
    smallest = lower(settings.model_copy(update={"tolerance": None}))
    if (spare := limit - (size := len(smallest.buffer))) < 0:
        raise FxmendError(
            f"The smallest program for {settings.target.name} has {size:,} bytes, and max_bytes is"
            f" {limit:,}. Raise it, or choose a target with narrower weights.",
            smallest.report,
        )
    may_lift = settings.target.quantized and settings.mixed_precision and not settings.recipe
    for _ in range(_TRIES if may_lift else 0):
        share = spare // len(smallest.recipe["methods"])
        larger = lower(settings.model_copy(update={"spare_bytes": share}))
        if len(larger.buffer) <= limit:
            return larger if larger.report.ok or not smallest.report.ok else smallest
        # The lifts took more than was foreseen, so they get less by the same factor.
        foreseen = sum(lifted.added_bytes for lifted in larger.report.lifted)
        spare = min(spare, foreseen) * (limit - size) // (len(larger.buffer) - size)
    return smallest if settings.tolerance is None else lower(settings)
