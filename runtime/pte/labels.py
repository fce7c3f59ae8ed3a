"""What a `.pte` says of its inputs and outputs beyond their types: their names, and padding.

fxmend writes this as JSON in the file's named data, where it is no method that a runner could meet.
Of another program, only the keywords and keys that ExecuTorch itself records are known.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from fxmend.diagnostics.names import Path, keys_in, name_of
from fxmend.runtime.pte.checked_table import Malformed
from fxmend.runtime.pte.contents import Method, Value

KEY = "fxmend.labels"


class Label(BaseModel, frozen=True, ser_json_inf_nan="strings"):
    """These become the fields of a `Value`."""

    name: str | None = None
    padding: float | None = None
    padded_axes: tuple[int, ...] = ()


class Labels(BaseModel, frozen=True):
    """Those of one method."""

    inputs: tuple[Label, ...] = ()
    outputs: tuple[Label, ...] = ()


_BY_METHOD = TypeAdapter(dict[str, Labels])


def encoded(labels: Mapping[str, Labels]) -> bytes:
    return _BY_METHOD.dump_json(dict(labels), exclude_defaults=True)


def decoded(data: bytes) -> dict[str, Labels]:
    try:
        return _BY_METHOD.validate_json(data)
    except ValidationError:
        raise Malformed("the names of its inputs and outputs cannot be read") from None


def from_containers(inputs: str, outputs: str) -> Labels:
    """The labels in torch's JSON for the structure of `(args, kwargs)` and of the results."""
    try:
        given, results = (list(_paths(json.loads(text)[1], ())) for text in (inputs, outputs))
    except (ValueError, LookupError, TypeError, RecursionError):
        return Labels()  # a constant method has another text, and no keys
    return Labels(
        inputs=tuple(_label(path[1:]) for path in given), outputs=tuple(map(_label, results))
    )


def labelled(method: Method, labels: Labels) -> Method:
    """Outputs count from the end, since a method first gives the inputs that it wrote to."""

    def each(values: tuple[Value, ...], known: tuple[Label, ...]) -> tuple[Value, ...]:
        if len(known) > len(values):
            return values
        known = (*[Label()] * (len(values) - len(known)), *known)
        pairs = zip(values, known, strict=True)
        return tuple(value.model_copy(update=dict(label)) for value, label in pairs)

    inputs = labels.inputs if len(labels.inputs) == len(method.inputs) else ()
    update = {
        "inputs": each(method.inputs, inputs),
        "outputs": each(method.outputs, labels.outputs),
    }
    return method.model_copy(update=update)


def _label(path: Path) -> Label:
    return Label(name=name_of(path))


def _paths(spec: Any, path: Path) -> Iterator[Path]:
    if spec["type"] is None:
        yield path
    children, context = spec["children_spec"], spec["context"]
    is_list = isinstance(context, str) and context.startswith("[")
    keys = keys_in(json.loads(context), len(children)) if is_list else None
    for place, child in enumerate(children):
        yield from _paths(child, (*path, place if keys is None else str(keys[place])))
