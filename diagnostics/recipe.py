"""Every decision of a lowering, as a document that a person can edit and keep."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, ValidationError, field_validator

from fxmend.diagnostics.errors import InputError

Stage = Literal["quantize", "lower", "execute"]
Kind = Literal["exception", "abort", "hang", "mismatch", "precision", "fallback"]


class _Part(BaseModel, frozen=True, extra="forbid"):
    pass


class RecipeFix(_Part):
    """What was done about a node at which the toolchain failed, and how it had failed."""

    node: str
    fix: str
    stage: Stage = "lower"
    kind: Kind = "exception"
    reason: str = "the recipe says so"
    origin: str = ""
    operator: str = ""
    """The model's node that `node` comes from, and its own operator. They find it after an edit."""


class RecipeRounding(_Part):
    """How to round the weights again as they were. Without it, they get the nearest codes."""

    transforms: bool = False
    """Whether the graph is rotated and equalized first."""
    samples: str = ""
    """Six characters for each calibration sample that the rounding is fitted to."""


class MethodRecipe(_Part):
    graph: str
    """Four characters for each node of the model, so that the first difference can be named."""
    withheld: tuple[str, ...] = ()
    """The rules whose fixes cost the model's answers."""
    precisions: dict[str, Literal["wide", "float", "cpu"]] = {}
    """By the names of `Report.graph`."""
    ranges: dict[str, tuple[FiniteFloat, FiniteFloat]] = {}
    """Of each quantized activation, by its name and bits."""
    rounding: RecipeRounding | None = None
    cures: tuple[RecipeFix, ...] = ()
    nodes: dict[str, str] = {}
    """For each name that a decision may use, its place among the modules and a digest."""

    @field_validator("ranges")
    @classmethod
    def _hold_zero(cls, ranges: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
        for name, (low, high) in ranges.items():
            if not (low <= 0 <= high and low < high):
                raise ValueError(f"the range of {name} must hold zero and more")
        return ranges


class RecipeOptions(_Part):
    """Those arguments of `fxmend.lower` that shape the program."""

    select: tuple[str, ...] | None = None
    ignore: tuple[str, ...] = ()
    keep_float: tuple[str, ...] = ()
    keep_on_cpu: tuple[str, ...] = ()
    xnnpack_fallback: bool = False
    min_partition_operators: int = Field(default=0, ge=0)
    quantized_io: bool = False
    java_types: bool = False
    share_weights: bool = False
    state_as_io: bool = False
    max_context_bytes: int | None = None


class Recipe(_Part):
    format_version: Literal[1] = 1
    target: str
    options: RecipeOptions = RecipeOptions()
    methods: dict[str, MethodRecipe]

    @classmethod
    def read(cls, given: Any) -> Recipe:
        """From a dictionary, the text of one, or the path of a file."""
        origin = "The recipe"
        if isinstance(given, os.PathLike) or (isinstance(given, str) and "{" not in given[:8]):
            try:
                origin, given = str(given), Path(given).read_bytes()
            except OSError as error:
                raise InputError(f"Cannot read {given}: {error.strerror}.") from None
        try:
            document = json.loads(given) if isinstance(given, str | bytes) else given
        except (ValueError, RecursionError) as error:
            raise InputError(f"{origin} is not JSON: {error}") from None
        if not isinstance(document, Mapping) or "methods" not in document:
            raise InputError(f"{origin} is not a recipe. Give what `lowered.recipe` holds.")
        if (version := document.get("format_version")) != 1:
            raise InputError(f"{origin} has format {version}, and this fxmend reads format 1.")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise InputError(f"{origin} is wrong at {where}: {first['msg']}.") from None
