"""MODEL, `--inputs` and `--calibration`: checked at once, and loaded when the work begins."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxmend.cli.paths import Kind, check_tensor_file, kind_of
from fxmend.diagnostics import InputError

_FORMS = "a .pt2 from torch.export.save, or file.py:name, a function that returns (module, inputs)"
_NO_CODE = "Load it into its module in a function that returns (module, inputs); give file.py:name."
_WAYS_OUT = {
    Kind.TORCH_SAVE: _NO_CODE,
    Kind.SAFETENSORS: _NO_CODE,
    Kind.PTE: "It is already lowered: use `fxmend inspect` or `fxmend run`, or give its model.",
    Kind.EMPTY: "Save or copy it again.",
    Kind.CUT_SHORT: "Save or copy it again.",
}


@dataclass(frozen=True)
class ModelFiles:
    origin: Path | str
    """A file, or the name of an importable module."""
    factory: str | None
    inputs: list[Path]
    calibration: list[Path]

    @classmethod
    def check(
        cls, model: str, inputs: list[Path] | None, calibration: list[Path] | None
    ) -> ModelFiles:
        files = cls(*_parse(model), inputs or [], calibration or [])
        for path in (*files.inputs, *files.calibration):
            check_tensor_file(path)
        return files

    @property
    def paths(self) -> list[Path]:
        return [p for p in (self.origin, *self.inputs, *self.calibration) if isinstance(p, Path)]

    def load(self) -> dict[str, Any]:
        """The model, its inputs and its calibration, as arguments of the library's functions."""
        return importlib.import_module("fxmend.cli.loading").load_arguments(self)


def _parse(model: str) -> tuple[Path | str, str | None]:
    origin, _, factory = model.rpartition(":")
    if origin.endswith(".py"):
        kind_of(Path(origin))  # raises if it cannot be read
        if factory:
            return Path(origin), factory
    elif all(name.isidentifier() for name in (*origin.split("."), factory)):
        return origin, factory
    if model.endswith((".py", ".py:")):
        raise InputError(f"{model} names no function. Give {_FORMS}.")
    kind = kind_of(Path(model))
    if kind is not Kind.PT2:
        way_out = _WAYS_OUT.get(kind, f"fxmend needs the PyTorch model: give {_FORMS}.")
        raise InputError(f"{model} is {kind.value}. {way_out}")
    return Path(model), None
