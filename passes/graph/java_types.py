"""Give a model inputs and outputs of the types that Android's Java API can make and read."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only, tree_unflatten

from fxmend.diagnostics import InputError
from fxmend.diagnostics.names import Names
from fxmend.diagnostics.needs import JAVA_STAND_INS
from fxmend.passes.graph.capture import Model, capture

_STAND_INS = {getattr(torch, old): getattr(torch, new) for old, new in JAVA_STAND_INS.items()}


def with_java_types(model: Model, dimensions: Sequence[Any] | None) -> Model:
    """Cast at the ends, and leave out each None. `dimensions` are those of the flat inputs."""
    results = [
        getattr(r, "meta", {"val": r})["val"] for r in model.program.graph.output_node().args[0]
    ]
    results = results[len(results) - len(model.names.outputs) :]
    if model.inputs is None:
        raise InputError("java_types needs example inputs, and there are none.")
    if not any(
        v is None or getattr(v, "dtype", 0) in _STAND_INS for v in (*model.inputs, *results)
    ):
        return model
    structure = model.program.call_spec.in_spec

    def call_of(flat: Sequence[Any]) -> Any:
        return _for_java(tree_unflatten(flat, structure))

    (args, kwargs), shapes = call_of(model.inputs), torch.export.ShapesCollection()
    sizes = (
        each
        for value, each in zip(model.inputs, dimensions or (), strict=False)
        if value is not None
    )
    for tensor, each in zip(tree_leaves((args, kwargs)), sizes, strict=False):
        if isinstance(tensor, Tensor):
            shapes[tensor] = each
    samples = (list(map(call_of, each)) or None for each in (model.calibration, model.validation))
    changed = capture(_JavaTyped(model), args, kwargs, shapes if dimensions else None, *samples)
    given = (value for value in model.inputs if not isinstance(value, str))
    inputs = tuple(n for n, v in zip(model.names.inputs, given, strict=True) if v is not None)
    outputs = tuple(n for n, v in zip(model.names.outputs, results, strict=True) if v is not None)
    return dataclasses.replace(
        changed, names=Names(inputs, outputs), frozen=model.frozen, notes=model.notes
    )


def _for_java(values: Any) -> Any:
    def cast(x: Tensor) -> Tensor:
        return x.to(_STAND_INS[x.dtype]) if x.dtype in _STAND_INS else x

    return _without_none(tree_map_only(Tensor, cast, values))


def _without_none(value: Any) -> Any:
    """Containers that hold a None become plain dictionaries and tuples without it."""
    if all(leaf is not None for leaf in tree_leaves(value)):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return tuple(_without_none(item) for item in value or () if item is not None)


class _JavaTyped(nn.Module):
    """It holds the model's parts as its own, so that their paths stay."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        inner = model.program.module(check_guards=False) if model.module is None else model.module
        for part in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[part] = vars(inner)[part]
        self.inner, self.training = [inner], False
        self.structure = model.program.call_spec.in_spec
        self.types = [v if v is None else getattr(v, "dtype", type(v)) for v in model.inputs or ()]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = iter(tree_leaves((args, kwargs)))
        flat = [None if kind is None else _restored(next(given), kind) for kind in self.types]
        args, kwargs = tree_unflatten(flat, self.structure)
        return _for_java(self.inner[0].forward(*args, **kwargs))


def _restored(value: Any, kind: Any) -> Any:
    if kind is torch.bool:
        return value != 0
    return value.to(kind) if kind in _STAND_INS else value
