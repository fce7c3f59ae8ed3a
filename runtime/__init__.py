"""Read a `.pte`, execute it, and compare its outputs. Importing this package imports no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxmend.runtime.pte.contents import Delegate, Method, ProgramFile, Value
    from fxmend.runtime.pte.reader import read_pte

__all__ = ["Delegate", "Method", "ProgramFile", "Value", "read_pte"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("fxmend.runtime.pte.reader"), name)
    raise AttributeError(f"module 'fxmend.runtime' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
