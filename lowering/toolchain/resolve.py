"""Resolve the toolchain of `fxmend.lower`, by probes of what is installed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fxmend.diagnostics import Target
from fxmend.lowering.toolchain.compat.probes import PATCHES, failed_probes
from fxmend.lowering.worker.client import Task, submit
from fxmend.passes.checking.planning import Planner
from fxmend.passes.checking.toolchain import Feature, Toolchain

_PROBE_SECONDS = 120


def resolve_toolchain(target: Target, passes: Iterable[Any]) -> Toolchain:
    """Give the toolchain with each feature whose probe passes, and the planners among `passes`."""
    failed = {
        feature: why
        for feature, why in submit(Task("lower", failed_probes), _PROBE_SECONDS).items()
        if PATCHES[feature].backend in (None, target.backend)
    }
    planners = tuple(each for each in passes if isinstance(each, Planner))
    return Toolchain(frozenset(Feature) - failed.keys(), planners, tuple(failed.items()))


def probe_notes(toolchain: Toolchain) -> list[str]:
    """Say which features this ExecuTorch has no place for, but for those that only save time."""
    return [
        f"This ExecuTorch does not allow {feature.value}, so the rules' own fixes apply ({why})."
        for feature, why in toolchain.failed_probes
        if not PATCHES[feature].is_shortcut
    ]
