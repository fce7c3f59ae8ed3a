"""Fit a model and the tensors from files together, as the library's functions take them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, is_tensor, nn
from torch.export import ExportedProgram
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves, tree_map_only

from fxmend.cli.factory import call_factory, function_of, imported
from fxmend.cli.model_files import ModelFiles
from fxmend.cli.pt2 import load_pt2
from fxmend.cli.tensor_files import Inputs, as_inputs, read_inputs, read_tensors
from fxmend.diagnostics import InputError
from fxmend.language import LanguageModel
from fxmend.passes.graph.capture import as_call
from fxmend.passes.graph.parameters import Parameters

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
            call[kind] = _samples_by_method(paths, list(call["model"]))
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


def _as_sample(sample: Inputs, call: Mapping[str, Any]) -> Inputs:
    arranged = _arranged(sample, call)
    return sample if arranged.get("kwargs") else arranged["inputs"]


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


def _samples(path: Path, call: Mapping[str, Any]) -> Iterator[Inputs]:
    """A list holds samples. Anything else is one sample, or many along the first axis."""
    content = read_tensors(path)
    if isinstance(content, list):
        yield from (as_inputs(sample, path) for sample in content)
        return
    stacked = as_inputs(content, path)
    ours, theirs = _beside_example(stacked, call)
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


def _beside_example(given: Inputs, call: Mapping[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The file's tensors, and those of the example that they stand for."""
    parameters, example = _parameters(call), _example(call)
    if not (parameters and example):
        return [], []
    args, kwargs = as_call(given, None)
    try:
        ours = parameters.flatten(args, {**example[1], **kwargs})
    except InputError:
        return [], []  # the library says what does not fit
    own = set(map(id, tree_leaves(given)))
    pairs = zip(ours, parameters.flatten(*example), strict=True)
    tensors = [(a, b) for a, b in pairs if id(a) in own and all(map(is_tensor, (a, b)))]
    return [a for a, _ in tensors], [b for _, b in tensors]
