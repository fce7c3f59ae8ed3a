"""What a model is lowered for: a backend, a precision, a chip and an ExecuTorch version."""

from __future__ import annotations

import difflib
import functools
import importlib.metadata
import json
from collections.abc import Collection
from importlib.resources import files

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, model_validator

from fxmend.diagnostics.capabilities import (
    BACKENDS,
    FP32,
    BackendName,
    Capabilities,
    Precision,
    PrecisionName,
)
from fxmend.diagnostics.errors import InputError

FORMS = (
    "qnn:<SoC>:fp16|8a8w|16a8w|16a4w, xnnpack, xnnpack:int8|8da8w|8da4w, vulkan, vulkan:fp16"
    " or portable"
)
_WITHOUT_FP16 = frozenset(
    "QCM6490 SAR2230P SM7675 SM8635 SSG2115P SSG2125P SW6100 SXR1230P".split()  # noqa: SIM905
)


class Soc(BaseModel, frozen=True):
    """A Qualcomm chip's NPU: its Hexagon version and on-chip memory."""

    id: int
    htp: int
    vtcm_mb: int


@functools.cache
def socs() -> dict[str, Soc]:
    """The chips that ExecuTorch knows, by name."""
    table = json.loads(files(__package__).joinpath("socs.json").read_text())
    return {name: Soc(**row) for name, row in table.items()}


@functools.cache
def installed_executorch() -> str | None:
    """The version of the installed ExecuTorch, read without importing it."""
    try:
        return importlib.metadata.version("executorch")
    except importlib.metadata.PackageNotFoundError:
        return None


class Target(BaseModel, frozen=True):
    """A backend to lower for. `executorch` is None where the version is not known."""

    backend: BackendName
    precision: PrecisionName
    soc: str | None = None
    executorch: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, fields: dict[str, str | None]) -> dict[str, str | None]:
        backend = _choose("backend", fields.get("backend"), BACKENDS, f"Targets are {FORMS}.")
        offered = [each.name for each in BACKENDS[backend].precisions]
        precision = _choose(f"{backend} precision", fields.get("precision") or offered[0], offered)
        soc = fields.get("soc")
        if BACKENDS[backend].takes_soc:
            soc = _choose("SoC", soc, socs())
        elif soc is not None:
            raise InputError(f"{backend} takes no SoC. Targets are {FORMS}.")
        version = fields.get("executorch", installed_executorch())
        try:
            version = None if version is None else str(Version(version))
        except InvalidVersion:
            raise InputError(f"{version!r} is not an ExecuTorch version, such as 1.6.0.") from None
        return {"backend": backend, "precision": precision, "soc": soc, "executorch": version}

    @classmethod
    def parse(cls, target: str | Target) -> Target:
        """Read `qnn:SM8650:fp16`, `xnnpack:int8` or `qnn:SM8650:fp16@1.2.0`, in any letter case."""
        if isinstance(target, Target):
            return target
        if not isinstance(target, str):
            raise InputError(f"The target is a {type(target).__name__}. Targets are {FORMS}.")
        name, at, version = target.partition("@")
        parts = [part.strip() for part in name.split(":")]
        known = BACKENDS.get(parts[0].lower())
        with_soc = (known and known.takes_soc) or len(parts) > 2
        keys = ("backend", "soc", "precision") if with_soc else ("backend", "precision")
        if len(parts) > len(keys):
            raise InputError(f"Cannot read the target {target!r}. Targets are {FORMS}.")
        fields = dict(zip(keys, parts, strict=False))
        return cls.model_validate({**fields, "executorch": version} if at else fields)

    @property
    def capabilities(self) -> Capabilities:
        return BACKENDS[self.backend]

    @property
    def numbers(self) -> Precision:
        """What `precision` names."""
        return next(each for each in self.capabilities.precisions if each.name == self.precision)

    @property
    def quantized(self) -> bool:
        return self.numbers.quantized

    @property
    def chip(self) -> Soc | None:
        return socs()[self.soc] if self.soc else None

    @property
    def has_floats(self) -> bool:
        """Whether the backend takes float operators for this chip."""
        return self.soc not in _WITHOUT_FP16

    @property
    def name(self) -> str:
        """The target as it is typed, without the version."""
        precision = None if self.numbers is FP32 else self.precision
        return ":".join(filter(None, (self.backend, self.soc, precision)))

    def __str__(self) -> str:
        return f"{self.name}@{self.executorch}" if self.executorch else self.name


def _choose(what: str, given: str | None, known: Collection[str], hint: str = "") -> str:
    by_lower = {name.lower(): name for name in known}
    if given and given.lower() in by_lower:
        return by_lower[given.lower()]
    near = difflib.get_close_matches((given or "").lower(), by_lower, n=1, cutoff=0.5)
    problem = f"Unknown {what} {given!r}." if given else f"The target names no {what}."
    suggestion = f" Did you mean {by_lower[near[0]]}?" if near else ""
    raise InputError(f"{problem}{suggestion} {hint or 'Choose from ' + ', '.join(known) + '.'}")
