"""Reports as JSON, their schema, and the way back."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import pydantic_core
from pydantic import ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from fxmend.diagnostics.errors import InputError, summarize
from fxmend.diagnostics.report import Report

FORMAT_VERSION: int = Report.model_fields["format_version"].default


def render(reports: Sequence[Report]) -> str:
    """One report is an object; several are an array of them."""
    data = [report.model_dump() for report in reports]
    # An output identical to its reference has infinite dB, for which JSON has no number.
    document = pydantic_core.to_json(
        data[0] if len(data) == 1 else data, indent=2, inf_nan_mode="strings"
    )
    return document.decode() + "\n"


def parse(document: str | bytes, origin: str = "The text") -> Report:
    """The report that `document` holds. `origin` names it in messages."""
    foreign = f"{origin} is not an fxmend report"
    way_out = "Write one with `fxmend diagnose --format json`."
    try:
        data = json.loads(document)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{foreign}: it is not JSON ({summarize(error)}). {way_out}") from None
    if isinstance(data, list):
        raise InputError(
            f"{origin} holds an array, not one report. "
            "For the reports of several targets, give each item to Report.model_validate."
        )
    version = data.get("format_version") if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{foreign}: it lacks a format_version. {way_out}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{origin} is a report of format {version}, and this fxmend reads format "
            f"{FORMAT_VERSION}. Upgrade fxmend."
        )
    try:
        return Report.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise InputError(f"{foreign}: {field}: {first['msg']}. {way_out}") from None
    except (AttributeError, TypeError):  # Target completes its fields before they are type-checked.
        raise InputError(f"{foreign}: its target is malformed. {way_out}") from None


class _WithInfinities(GenerateJsonSchema):
    def float_schema(self, schema: pydantic_core.core_schema.FloatSchema) -> JsonSchemaValue:
        return {"anyOf": [{"type": "number"}, {"enum": ["Infinity", "-Infinity", "NaN"]}]}


def schema() -> dict[str, Any]:
    """The JSON Schema of one report."""
    body = Report.model_json_schema(schema_generator=_WithInfinities)
    required = ["format_version", *body["required"]]
    return {"$schema": _WithInfinities.schema_dialect, **body, "required": required}
