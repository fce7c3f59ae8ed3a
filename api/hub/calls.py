"""Let the library's calls take the name of a checkpoint in place of a model."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import statistics
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from fxmend.diagnostics import Report
from fxmend.diagnostics.wording import counted
from fxmend.hub.arguments import Resolved
from fxmend.hub.names import is_checkpoint

P = ParamSpec("P")
T = TypeVar("T")
_MEASURED = 8


def takes_checkpoints(call: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(call)
    def resolving(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_checkpoint(name := args[0] if args else kwargs.get("model")):
            return call(*args, **kwargs)
        bound = inspect.signature(call).bind(*args, **kwargs)
        bound.apply_defaults()
        resolved = Resolved(name, dict(bound.arguments))
        result: Any = call(**resolved.arguments)  # type: ignore[call-arg]
        if isinstance(result, Report):
            return _with_notes(result, *resolved.notes)
        if not hasattr(result, "report"):
            return result
        changes: Any = {"report": _with_notes(result.report, *resolved.notes)}
        if hasattr(result, "companions"):
            changes["companions"] = {**resolved.checkpoint.companions, **result.companions}
            changes["report"] = _with_notes(changes["report"], *_task_notes(resolved, result))
        return dataclasses.replace(result, **changes)

    return resolving


def _with_notes(report: Report, *notes: str) -> Any:
    return report.model_copy(update={"notes": (*report.notes, *notes)})


def _task_notes(resolved: Resolved, lowered: Any) -> list[str]:
    """Score the program by the task's measure. That informs, and the comparison decides."""
    kind = "validation" if resolved.calls.get("validation") else "calibration"
    if not ((calls := resolved.calls.get(kind)) and lowered.report.verified):
        return []
    calls, checkpoint = calls[:: max(1, len(calls) // _MEASURED)][:_MEASURED], resolved.checkpoint
    with lowered.session() as session, torch.no_grad():
        scores = [checkpoint.measure(checkpoint.module(*x), session.run(*x)) for x in calls]
    on = counted(len(calls), f"{kind} sample")
    return [
        f"By {checkpoint.measure.name}, the program scores {statistics.fmean(scores):.3f} on {on}."
    ]
