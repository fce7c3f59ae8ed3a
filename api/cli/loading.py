"""Fit a model and the tensors from files together, as the library's functions take them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, float64, is_tensor, nn
from torch.export import ExportedProgram
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves, tree_map_only

from fxmend.cli.factory import call_factory, function_of, imported
from fxmend.cli.model_files import ModelFiles
from fxmend.cli.paths import holds_tensors
from fxmend.cli.pt2 import load_pt2
from fxmend.cli.tensor_files import Inputs, read_inputs, read_items, read_tensors
from fxmend.diagnostics import InputError
from fxmend.hub.names import is_checkpoint
from fxmend.language import LanguageModel
from fxmend.passes.graph.capture import as_call
from fxmend.passes.graph.parameters import Parameters

_EXPORT_OPTIONS = {"kwargs", "dynamic_shapes"}


def load_arguments(files: ModelFiles) -> dict[str, Any]:
    module_of = functools.cache(imported)  # the model and the metric may come from one file
    if is_checkpoint(files.origin):
        call: dict[str, Any] = {"model": files.origin, "inputs": None}
    elif files.factory is None:
        call = {"model": load_pt2(Path(files.origin)), "inputs": None}
    else:
        call = _unpack(call_factory(module_of(files.origin), files.origin, files.factory), files)
    if files.inputs:
        call |= _arranged(_doubles_as_arrays(read_inputs(files.inputs), call), call)
    for kind, paths in (("calibration", files.calibration), ("validation", files.validation)):
        if paths and isinstance(call["model"], Mapping):
            call[kind] = _samples_by_method(paths, list(call["model"]))
        elif paths:
            # The library decodes a checkpoint's texts, images and sounds.
            parts = (read_items(path) if holds_tensors(path) else [path] for path in paths)
            call[kind] = [item for part in parts for item in part]
    if files.metric:
        origin, name, floor = files.metric
        call["metric"] = function_of(module_of(origin), origin, name, "scores two outputs"), floor
    return call


def _unpack(made: object, files: ModelFiles) -> dict[str, Any]:
    name = f"{files.origin}:{files.factory}()"
    match made:
        case ExportedProgram() | LanguageModel():
            return {"model": made, "inputs": None}
        case nn.Module() if files.inputs:
            return {"model": made, "inputs": None}
        case nn.Module():
            raise InputError(f"{name} returns no inputs. Return (module, inputs), or add --inputs.")
        case (model, inputs):
            return {"model": model, "inputs": inputs}
        case (model, inputs, dict(options)) if options.keys() <= _EXPORT_OPTIONS:
            return {"model": model, "inputs": inputs, **options}
    raise InputError(
        f"{name} returns a {type(made).__name__} that fxmend cannot use. Return (module, inputs), "
        'or (module, inputs, {"kwargs": ..., "dynamic_shapes": ...}).'
    )


def _arranged(given: Inputs, call: Mapping[str, Any]) -> dict[str, Any]:
    """`inputs` and `kwargs` for the model. Named tensors take the places its own inputs have."""
    if not isinstance(given, dict) or isinstance(call["model"], Mapping):
        return {"inputs": given}
    parameters, keywords = _parameters(call), call.get("kwargs") or {}
    places = [name for name in parameters.positional if name] if parameters else []
    if parameters and (missing := [name for name in places if name not in given]):
        # The names may be those of the values inside a parameter, such as a dictionary's keys.
        with contextlib.suppress(InputError):
            inputs, keywords = parameters.arranged((), {**keywords, **given})
            return {"inputs": inputs, "kwargs": keywords}
        raise InputError(
            f"The tensors are named {', '.join(map(str, given))}, and the model needs "
            f"{', '.join(missing)}. Use the names in forward(), or save a tuple."
        )
    by_name = {name: value for name, value in given.items() if name not in places}
    return {"inputs": tuple(given[name] for name in places), "kwargs": {**keywords, **by_name}}


def _doubles_as_arrays(given: Inputs, call: Mapping[str, Any]) -> Inputs:
    """Files hold float64 by accident. The library gives arrays of it the model's own type."""
    example = tree_leaves(_example(call)) if not isinstance(call["model"], Mapping) else ()
    if any(is_tensor(value) and value.dtype is float64 for value in example):
        return given
    return tree_map_only(Tensor, lambda t: t.numpy() if t.dtype is float64 else t, given)


def _example(call: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if call["inputs"] is None and not call.get("kwargs"):
        return getattr(call["model"], "example_inputs", None)
    return as_call(call["inputs"], call.get("kwargs"))


def _parameters(call: Mapping[str, Any]) -> Parameters | None:
    model, example = call["model"], _example(call)
    if isinstance(model, ExportedProgram):
        return Parameters.of_program(model)
    if isinstance(model, nn.Module) and not isinstance(model, ScriptModule) and example:
        return Parameters.of_module(model, *example)
    return None


def _samples_by_method(paths: list[Path], methods: list[str]) -> dict[str, list[Any]]:
    """Each file holds lists of samples by method, and those of one method add up."""
    found: dict[str, list[Any]] = {}
    for path in paths:
        content = read_tensors(path)
        if not isinstance(content, dict) or not set(content) <= set(methods):
            raise InputError(
                f"With several methods, {path} must hold their samples by name: "
                f"{', '.join(map(str, methods))}."
            )
        for method, samples in content.items():
            several = samples if isinstance(samples, list | tuple) else [samples]
            found.setdefault(method, []).extend(several)
    return found
