"""Check, repair, lower and verify PyTorch models for ExecuTorch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxmend._calls import LanguageModel, diagnose, lower, reduce, repair, verify
    from fxmend.diagnostics import (
        Effect,
        Finding,
        FxmendError,
        InputError,
        Report,
        Target,
        ToolchainError,
    )
    from fxmend.lowering import Lowered
    from fxmend.passes import Call, Pass, Repaired, Rule, Scope, Violation

__all__ = [
    "Call",
    "Effect",
    "Finding",
    "FxmendError",
    "InputError",
    "LanguageModel",
    "Lowered",
    "Pass",
    "Repaired",
    "Report",
    "Rule",
    "Scope",
    "Target",
    "ToolchainError",
    "Violation",
    "diagnose",
    "lower",
    "reduce",
    "repair",
    "verify",
]


def __getattr__(name: str) -> Any:
    # Lazy, and lightest layer first, so that reports and the command line need no torch.
    if name in __all__:
        for layer in ("diagnostics", "passes", "lowering", "_calls"):
            module = importlib.import_module(f"fxmend.{layer}")
            if name in module.__all__:
                return getattr(module, name)
    raise AttributeError(f"module 'fxmend' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
