"""MODEL, its samples and its metric: checked at once, and loaded when the work begins."""

from __future__ import annotations

import importlib
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxmend.cli.paths import Kind, check_tensor_file, kind_of
from fxmend.diagnostics import InputError
from fxmend.hub.names import is_checkpoint

_FORMS = (
    "a .pt2 from torch.export.save, hf:NAME, timm:NAME, or file.py:name, a function that returns"
    " (module, inputs)"
)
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
    """A file, the name of an importable module, or that of a checkpoint."""
    factory: str | None
    inputs: list[Path]
    calibration: list[Path]
    validation: list[Path]
    metric: tuple[Path | str, str, float] | None
    """Where the function is, its name, and the floor."""

    @classmethod
    def check(
        cls,
        model: str,
        inputs: list[Path] | None,
        calibration: list[Path] | None,
        validation: list[Path] | None = None,
        metric: str | None = None,
        floor: float | None = None,
    ) -> ModelFiles:
        tensors = inputs or [], calibration or [], validation or []
        files = cls(*_parse(model), *tensors, _parse_metric(metric, floor))
        takes_media = is_checkpoint(files.origin)
        for path in files.inputs if takes_media else itertools.chain(*tensors):
            check_tensor_file(path)
        return files

    @property
    def paths(self) -> list[Path]:
        code = [self.origin, self.metric[0]] if self.metric else [self.origin]
        return [
            *filter(None, map(_file_of, code)),
            *self.inputs,
            *self.calibration,
            *self.validation,
        ]

    def load(self) -> dict[str, Any]:
        """The model, its samples and its metric, as arguments of the library's functions."""
        return importlib.import_module("fxmend.cli.loading").load_arguments(self)


def _file_of(origin: Path | str) -> Path | None:
    """A module's file is known before its import only where it lies under the working folder."""
    if isinstance(origin, Path):
        return origin
    if is_checkpoint(origin):
        return None
    stem = Path(*origin.split("."))
    return next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None)


def _function(name: str) -> tuple[Path | str, str] | None:
    origin, _, function = name.rpartition(":")
    if origin.endswith(".py"):
        kind_of(Path(origin))  # raises if it cannot be read
        return (Path(origin), function) if function else None
    is_importable = all(part.isidentifier() for part in (*origin.split("."), function))
    return (origin, function) if is_importable else None


def _parse_metric(metric: str | None, floor: float | None) -> tuple[Path | str, str, float] | None:
    if metric is None and floor is None:
        return None
    if metric is None or floor is None:
        raise InputError("--metric and --floor go together. Give both.")
    if not (function := _function(metric)):
        raise InputError(f"{metric} names no function. Give --metric as file.py:name.")
    return *function, floor


def _parse(model: str) -> tuple[Path | str, str | None]:
    if is_checkpoint(model):
        return model, None
    if function := _function(model):
        return function
    if model.endswith((".py", ".py:")):
        raise InputError(f"{model} names no function. Give {_FORMS}.")
    kind = kind_of(Path(model))
    if kind is not Kind.PT2:
        way_out = _WAYS_OUT.get(kind, f"fxmend needs the PyTorch model: give {_FORMS}.")
        raise InputError(f"{model} is {kind.value}. {way_out}")
    return Path(model), None
