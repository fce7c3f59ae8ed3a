"""Match a model's methods with those of a program that was made elsewhere.

The file tells which sizes its maker declared, so they need not be declared again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.utils._pytree import tree_unflatten

from fxmend.diagnostics import InputError
from fxmend.lowering.methods.buckets import Buckets
from fxmend.passes.graph.capture import Model, capture
from fxmend.passes.graph.dimensions import Size, size_name
from fxmend.runtime.by_name import to_program_order
from fxmend.runtime.pte.contents import Method, ProgramFile, Value

Axes = Mapping[tuple[int, int], Any]
"""For a flat input's place and one of its axes, the `Dim` that it has."""


def matched(
    models: Mapping[str, Model], file: ProgramFile, has_dynamic_shapes: bool
) -> tuple[dict[str, Model], list[Buckets]]:
    """A model for each method to check, by its name in the file, and the buckets among them.

    `has_dynamic_shapes` says that the user declared the models' dynamic dimensions.
    """
    in_file = {method.name: method for method in file.methods}
    found, buckets = dict[str, Model](), []
    for name, model in models.items():
        sizes = _bucket_sizes(name, file) if name not in in_file else []
        if sizes:
            methods = [in_file[f"{name}_{size_name(size)}"] for size in sizes]
            buckets.append(_buckets(name, model, sizes, methods, has_dynamic_shapes))
            found |= buckets[-1].models()
            continue
        if list(models) == ["forward"] and len(in_file) == 1:
            (name,) = in_file
        if name not in in_file:
            raise InputError(f"The program has no method {name!r}. It has {', '.join(in_file)}.")
        axes = {} if has_dynamic_shapes else _dynamic_axes(model, in_file[name])
        found[name] = _with_dimensions(model, axes)
    return found, buckets


def inputs_of(method: Method, model: Model) -> list[Value]:
    """The method's inputs in the model's order."""
    places = to_program_order(range(len(method.inputs)), model.names, method)
    return [method.inputs[places.index(place)] for place in range(len(places))]


def _bucket_sizes(name: str, file: ProgramFile) -> list[Size]:
    matches = (re.fullmatch(rf"{re.escape(name)}_(\d+(x\d+)*)", m.name) for m in file.methods)
    return sorted(tuple(map(int, match[1].split("x"))) for match in matches if match)


def _buckets(
    name: str, model: Model, sizes: list[Size], methods: list[Method], has_dynamic_shapes: bool
) -> Buckets:
    values, axes = inputs_of(methods[-1], model), {}
    dimensions = [(Dim(f"size{n}"), lengths) for n, lengths in enumerate(zip(*sizes, strict=True))]
    for at, value in enumerate(() if has_dynamic_shapes else values):
        for turn, axis in enumerate(value.padded_axes):
            own = tuple((inputs_of(each, model)[at].shape or ())[axis] for each in methods)
            alike = [dim for dim, lengths in dimensions if lengths == own] or [dimensions[0][0]]
            axes[at, axis] = alike[turn % len(alike)]
    model = _with_dimensions(model, axes)
    names = model.program.graph_signature.user_inputs
    fills = {n: v.padding for n, v in zip(names, values, strict=False) if v.padding is not None}
    return Buckets(name, model, sizes, fills or None)


def _dynamic_axes(model: Model, method: Method) -> Axes:
    """The axes on which the program takes more than a sample has, from the least sample on."""
    axes, dimensions = {}, dict[tuple[Any, ...], Any]()
    for place, value in enumerate(inputs_of(method, model)):
        seen = [inputs[place] for inputs in model.given if place < len(inputs)]
        if not (value.dynamic and value.shape and all(_has_rank(t, value.shape) for t in seen)):
            continue
        for axis, most in enumerate(value.shape):
            sizes = tuple(tensor.shape[axis] for tensor in seen)
            if min(sizes) < most and max(sizes) <= most and sizes[0] > 1:
                # Axes that agree in the file and in every sample are one dimension.
                new = Dim(f"size{len(dimensions)}", min=min(sizes), max=most)
                axes[place, axis] = dimensions.setdefault((sizes, most), new)
    return axes


def _has_rank(value: Any, shape: Sequence[int]) -> bool:
    return isinstance(value, Tensor) and value.dim() == len(shape)


def _with_dimensions(model: Model, axes: Axes) -> Model:
    """The module exported again with these dimensions, where it takes them."""
    if not (axes and model.module and model.inputs):
        return model
    structure = model.program.call_spec.in_spec
    if structure.num_leaves != len(model.inputs):
        return model
    args, kwargs = tree_unflatten(model.inputs, structure)
    for chosen in (axes, {at: Dim.AUTO(min=d.min, max=_max_of(d)) for at, d in axes.items()}):
        shapes = torch.export.ShapesCollection()
        for place in {place for place, _ in chosen}:
            shapes[model.inputs[place]] = {a: d for (at, a), d in chosen.items() if at == place}
        # A named dimension is refused where the model branches on it.
        with contextlib.suppress(InputError):
            again = capture(model.module, args, kwargs, shapes)
            return dataclasses.replace(again, validation=model.validation)
    return model


def _max_of(dimension: Any) -> int | None:
    return dimension.max if isinstance(dimension.max, int) else None
