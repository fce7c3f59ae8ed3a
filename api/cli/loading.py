"""Fit a model and the tensors from files together, as the library's functions take them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

from fxmend._language import LanguageModel
from fxmend.cli.factory import call_factory, function_of, imported
from fxmend.cli.model_files import ModelFiles
from fxmend.cli.pt2 import load_pt2
from fxmend.cli.tensor_files import Inputs, as_inputs, read_inputs, read_tensors
from fxmend.diagnostics import InputError

_EXPORT_OPTIONS = {"kwargs", "dynamic_shapes"}


def load_arguments(files: ModelFiles) -> dict[str, Any]:
    module_of = functools.cache(imported)  # the model and the metric may come from one file
    if files.factory is None:
        call: dict[str, Any] = {"model": load_pt2(Path(files.origin)), "inputs": None}
    else:
        call = _unpack(call_factory(module_of(files.origin), files.origin, files.factory), files)
    if files.inputs:
        call |= _arranged(read_inputs(files.inputs), call)
    for kind, paths in (("calibration", files.calibration), ("validation", files.validation)):
        if paths and isinstance(call["model"], Mapping):
            call[kind] = read_inputs(paths)  # lists of samples, by method
        elif paths:
            samples = (sample for path in paths for sample in _samples(path, call))
            call[kind] = [_as_sample(sample, call) for sample in samples]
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
    places = _positional_names(call["model"], call["inputs"])
    if missing := [name for name in places if name not in given]:
        raise InputError(
            f"The tensors are named {', '.join(map(str, given))}, and the model needs "
            f"{', '.join(missing)}. Use the names in forward(), or save a tuple."
        )
    by_name = {name: value for name, value in given.items() if name not in places}
    return {
        "inputs": tuple(given[name] for name in places),
        "kwargs": {**(call.get("kwargs") or {}), **by_name},
    }


def _positional_names(model: object, inputs: object) -> list[str]:
    if isinstance(model, ExportedProgram) and (signature := model.module_call_graph[0].signature):
        return (signature.forward_arg_names or [])[: signature.in_spec.child(0).num_children]
    if isinstance(model, nn.Module) and isinstance(inputs, Tensor | tuple | list):
        count = 1 if isinstance(inputs, Tensor) else len(inputs)
        return list(inspect.signature(model.forward).parameters)[:count]
    return []


def _as_sample(sample: Inputs, call: Mapping[str, Any]) -> Inputs:
    arranged = _arranged(sample, call)
    return sample if arranged.get("kwargs") else arranged["inputs"]


def _samples(path: Path, call: Mapping[str, Any]) -> Iterator[Inputs]:
    """A list holds samples. Anything else is one sample, or many along the first axis."""
    content = read_tensors(path)
    if isinstance(content, list):
        yield from (as_inputs(sample, path) for sample in content)
        return
    stacked = as_inputs(content, path)
    example = call["inputs"], call.get("kwargs")
    if call["inputs"] is None:
        example = getattr(call["model"], "example_inputs", None) or example
    ours, theirs = _tensors(_as_sample(stacked, call)), _tensors(example)
    if not (ours and theirs and all(tensor.ndim for tensor in ours)):
        yield stacked
        return
    has_own_axis = ours[0].ndim > theirs[0].ndim
    step = 1 if has_own_axis else max(1, len(theirs[0]))
    if len({len(tensor) for tensor in ours}) > 1:
        if has_own_axis:
            raise InputError(f"The tensors in {path} hold different numbers of samples.")
        yield stacked
        return
    # A last batch that is not full would not fit the model.
    for start in range(0, max(1, len(ours[0]) - step + 1), step):
        rows = start if has_own_axis else slice(start, start + step)
        yield tree_map_only(Tensor, lambda tensor, rows=rows: tensor[rows], stacked)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
