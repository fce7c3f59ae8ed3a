"""Property-based tests for graph passes: random valid models, and the invariants to hold."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxmend.testing.activity import Activity, IdlePassWarning, record_activity
    from fxmend.testing.backend_check import check_backend
    from fxmend.testing.drawing import operator_names, seeded_models
    from fxmend.testing.pass_check import check_pass
    from fxmend.testing.strategies import models, single_operators

__all__ = [
    "Activity",
    "IdlePassWarning",
    "check_backend",
    "check_pass",
    "models",
    "operator_names",
    "record_activity",
    "seeded_models",
    "single_operators",
]
_HOMES = {
    "Activity": "activity",
    "IdlePassWarning": "activity",
    "check_backend": "backend_check",
    "check_pass": "pass_check",
    "models": "strategies",
    "operator_names": "drawing",
    "record_activity": "activity",
    "seeded_models": "drawing",
    "single_operators": "strategies",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that only the strategies need hypothesis.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
