"""Tensors in `.pt`, `.npy` and `.npz` files. Reading one runs no code from it."""

from __future__ import annotations

import functools
import io
import pickle
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from fxmend.cli.paths import Kind, kind_of
from fxmend.diagnostics import InputError
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.files import write_whole
from fxmend.passes.graph.datasets import CallReader, tensor_of
from fxmend.passes.graph.parameters import in_order_of
from fxmend.runtime.pte.contents import Method
from fxmend.runtime.slots import slots_of

Inputs = tuple[Any, ...] | dict[str, Any]
"""The arguments of one call, in order or by name."""


def read_tensors(path: Path) -> Any:
    """What the file holds. An `.npz` is a tuple, or a dict where its arrays have names."""
    try:
        if kind_of(path) is Kind.TORCH_SAVE:
            return torch.load(path, map_location="cpu", weights_only=True)
        arrays = np.load(path, allow_pickle=False)
        if isinstance(arrays, np.ndarray):
            return tensor_of(arrays)
        with arrays:
            named = {name: tensor_of(array) for name, array in arrays.items()}
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds objects other than tensors, and loading those could run code. "
            "Save plain tensors, or a tuple, list or dict of them."
        ) from error
    except Exception as error:
        raise InputError(
            f"Cannot read tensors from {path}: {summarize(error)}\nSave numeric tensors again."
        ) from error
    unnamed = list(named) == [f"arr_{i}" for i in range(len(named))]
    return tuple(named.values()) if unnamed else named


def as_inputs(content: Any, path: Path) -> Inputs:
    if isinstance(content, dict):
        return content
    if isinstance(content, tuple | list):
        return tuple(content)
    if isinstance(content, torch.Tensor):
        return (content,)
    raise InputError(f"{path} holds a {type(content).__name__}. Save a tuple of tensors.")


def read_inputs(paths: Sequence[Path]) -> Inputs:
    """The arguments that the files hold, one file after the other."""
    parts = [as_inputs(read_tensors(path), path) for path in paths]
    named = [part for part in parts if isinstance(part, dict)]
    if not named:
        return tuple(value for part in parts for value in part)
    if len(named) < len(parts):
        raise InputError("Some of the files name their tensors and some do not. Choose one way.")
    names = Counter(name for part in named for name in part)
    if twice := [name for name, count in names.items() if count > 1]:
        raise InputError(f"Several of the files hold {twice[0]!r}. Give each input once.")
    return {name: value for part in named for name, value in part.items()}


def flat_for(method: Method, inputs: Inputs) -> list[Any]:
    """The values in the method's order: by their names, wherever both sides have names."""
    if isinstance(inputs, dict):
        # Export has fixed a string, and the program takes none.
        inputs = {name: value for name, value in inputs.items() if not isinstance(value, str)}
    values, names = tree_leaves(inputs), method.names.inputs
    if not any(names) or len(values) == len(names) == 1:
        return values
    return in_order_of(names, inputs, f"{method.name} takes the inputs")


def read_items(path: Path) -> list[Inputs]:
    """A list holds several items. Anything else is one, which may be a stack or a batch."""
    content = read_tensors(path)
    return [as_inputs(item, path) for item in (content if isinstance(content, list) else [content])]


def read_call(paths: Sequence[Path], method: Method) -> list[Any]:
    """The flat inputs of one call, in the method's types where those are of the same kind."""
    values = flat_for(method, read_inputs(paths))
    pairs = zip(values, slots_of(method), strict=False)
    converted = [slot.converted(value) if slot else value for value, slot in pairs]
    return [*converted, *values[len(converted) :]]


def read_calls(path: Path, method: Method) -> tuple[list[list[Any]], list[str]]:
    """The flat inputs of each call that the file holds, and notes on what was left out."""
    names = list(filter(None, method.names.inputs))
    reader = CallReader(slots_of(method), functools.partial(flat_for, method), names)
    calls = [values for _, values in reader.calls(read_items(path), f"In {path}, item")]
    return calls, reader.notes


def write_tensors(path: Path, values: Sequence[Any]) -> None:
    buffer = io.BytesIO()
    if path.suffix.lower() == ".npz":
        # NumPy has no bfloat16.
        tensors = (torch.as_tensor(value) for value in values)
        np.savez(buffer, *(t.float() if t.dtype is torch.bfloat16 else t for t in tensors))
    else:
        torch.save(list(values), buffer)
    write_whole(path, buffer.getvalue())
