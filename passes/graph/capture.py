"""Turn what the user gave into an `ExportedProgram` and flat inputs, or say why not."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import io
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import MappingKey, SequenceKey, tree_leaves, tree_map_only

from fxmend.diagnostics.errors import InputError, summarize
from fxmend.diagnostics.names import Name, Names, order_by_name
from fxmend.passes.graph import selection
from fxmend.passes.graph.compat import check_input_constraints, with_stack_filter
from fxmend.passes.graph.containers import register_output_dataclasses
from fxmend.passes.graph.datasets import CallReader, Slot, items_of, with_tensors
from fxmend.passes.graph.domain import Domain, Run
from fxmend.passes.graph.frozen import Frozen
from fxmend.passes.graph.guards import guards_of
from fxmend.passes.graph.parameters import Parameters, names_of
from fxmend.passes.graph.source import TORCH_FOLDER
from fxmend.passes.graph.suppression import batched_nms_as_operator
from fxmend.passes.graph.symbols import restore_symbols
from fxmend.passes.graph.tensors import dense_like

MAX_NODES = 200_000
log = logging.getLogger("fxmend")


@dataclass(frozen=True)
class Model:
    """What the user gave, exported and with flat inputs."""

    program: ExportedProgram
    inputs: tuple[Any, ...] | None = None
    """The example inputs, flat."""
    calibration: tuple[tuple[Any, ...], ...] = ()
    from_module: bool = False
    """Whether ExecuTorch would get the user's own module, and export it strictly itself."""
    module: nn.Module | None = None
    """What was exported, unless the user did that."""
    validation: tuple[tuple[Any, ...], ...] = ()
    domain: Domain = dataclasses.field(default_factory=Domain)
    ranges: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    """Those of the activations, where fxmend did the quantizing."""
    shared: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    """The buffers that other methods hold too, by name, as those methods' samples leave them."""
    names: Names = dataclasses.field(default_factory=Names)
    """Those of the flat inputs and outputs. They last when `program` is replaced by a flat one."""
    frozen: Frozen | None = None
    """What export froze of `module`."""
    other_methods: Mapping[str, ExportedProgram] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """What the report is to say of the samples."""

    @property
    def runs(self) -> tuple[Run, ...]:
        """The calls that value ranges are taken from. The first run is the user's own."""
        own = self.calibration or (() if self.inputs is None else (self.inputs,))
        return Run(own), *self.domain.runs

    @property
    def samples(self) -> tuple[tuple[Any, ...], ...]:
        """The inputs of all those calls."""
        return tuple(inputs for run in self.runs for inputs in run.calls)

    @property
    def given(self) -> tuple[tuple[Any, ...], ...]:
        """All the user's inputs, the example first."""
        return (
            *(() if self.inputs is None else (self.inputs,)),
            *self.calibration,
            *self.validation,
        )


def capture(
    model: object,
    inputs: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    calibration: Iterable[Any] | None = None,
    validation: Iterable[Any] | None = None,
) -> Model:
    given = None if inputs is None and kwargs is None else _example_for(model, inputs, kwargs)
    frozen = None
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError(
                "An ExportedProgram's shapes are fixed. Give dynamic_shapes to export."
            )
        program, given = model, given or model.example_inputs
        restore_symbols(program)
        if given and (again := selection.to_export_again(program)):
            program = _export(again, given[0], given[1], None)
    elif not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(_not_a_model(model))
    elif given is None:
        raise InputError("A module needs example inputs: pass a tuple of tensors after the model.")
    else:
        frozen = Frozen(model, given, functools.partial(_export, model, *given, dynamic_shapes))
        program = frozen.program
    if len(program.graph.nodes) > MAX_NODES:
        raise InputError(f"The graph has over {MAX_NODES:,} nodes. Export the model in parts.")
    module = model if isinstance(model, nn.Module) else None
    slots = [Slot.of(node.meta.get("val")) for node in _user_inputs(program)]
    reader = _reader(Parameters.of_program(program), slots, given, module)
    samples = _flat_samples(program, reader, calibration, "calibration")
    checks = _flat_samples(program, reader, validation, "validation")
    from_module = module is not None and not isinstance(model, torch.fx.GraphModule)
    example = flat_inputs(program, *given) if given else next(iter((*samples, *checks)), None)
    captured = Model(program, example, samples, from_module, module=module, validation=checks)
    names, notes = names_of(program), tuple(reader.notes)
    return dataclasses.replace(captured, names=names, frozen=frozen, notes=notes)


def capture_on_samples(
    model: object,
    inputs: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    samples: Any,
    takes: Sequence[tuple[Name, Slot | None]] | None = None,
) -> Model:
    """For checking alone. The first sample is the example, and sizes that differ are dynamic.

    `takes` are the inputs of the program that is to be checked, which batches are cut to.
    """
    samples = None if samples is None else list(items_of(samples, "validation data"))
    notes: list[str] = []
    if samples and isinstance(model, nn.Module):
        example = _example_for(model, inputs, kwargs)
        if inputs is None:
            example = _call_like(model, samples[0], example[1], takes or ())
        parameters = Parameters.of_module(model, *example)
        slots = _slots_for(parameters, example, takes or (), has_types=inputs is not None)
        defaults = example if inputs is not None else ((), kwargs or {})
        reader = _reader(parameters, slots, defaults, model)
        read = reader.calls(samples, "Validation sample")
        samples, notes = [parameters.unflatten(values) for _, values in read], reader.notes
        calls = [example, *samples] if inputs is not None else samples
        inputs, kwargs = next(iter(calls), example)
        sizes = {tuple(getattr(v, "shape", None) for v in tree_leaves(call)) for call in calls}
        if dynamic_shapes is None and len(sizes) > 1:
            dynamic_shapes = torch.export.AdditionalInputs()
            for call in calls:
                dynamic_shapes.add(*call)
    captured = capture(model, inputs, kwargs, dynamic_shapes, None, samples)
    if captured.inputs is None:
        raise InputError("There is nothing to check on. Give samples: a list of tuples of inputs.")
    checks = captured.validation or (captured.inputs,)
    return dataclasses.replace(captured, validation=checks, notes=(*captured.notes, *notes))


def _call_like(
    model: nn.Module, sample: Any, kwargs: Any, takes: Sequence[tuple[Name, Slot | None]]
) -> tuple[tuple[Any, ...], Any]:
    """A call with the structure of the model's: the sample, or else one of the program's inputs."""
    call = with_tensors(_sample_call(sample, ((), kwargs)))
    own = list(inspect.signature(model.forward).parameters)
    is_plain = len(tree_leaves(call)) <= len(takes) and (len(takes) > 1 or set(call[1]) <= set(own))
    if is_plain or not takes or not all(slot for _, slot in takes):
        return call
    names, blanks = [name for name, _ in takes], [torch.empty(0) for _ in takes]
    if set(names) <= set(own) and names != own[: len(names)]:
        return (), {**kwargs, **dict(zip(names, blanks, strict=True))}
    is_nested = any("." in (name or "") for name in names)
    return call if is_nested or kwargs else (tuple(blanks), {})


def _slots_for(
    parameters: Parameters, example: Any, takes: Sequence[tuple[Name, Slot | None]], has_types: bool
) -> list[Slot | None]:
    """The program's inputs in the model's order, or else tensors like the example's of any size."""
    values = parameters.flatten(*example)
    if len(takes) != len(values):
        return [Slot(v.dtype, (None,) * v.dim()) if torch.is_tensor(v) else None for v in values]
    slots = [takes[at][1] for at in order_by_name([name for name, _ in takes], parameters.names)]
    return [
        dataclasses.replace(slot, dtype=value.dtype)
        if slot and has_types and torch.is_tensor(value)
        else slot
        for slot, value in zip(slots, values, strict=True)
    ]


def capture_methods(
    model: Any, *given: Any, each: Callable[..., Model] = capture
) -> dict[str, Model]:
    """`capture` of one model, or of a dictionary of them with dictionaries of its arguments."""
    if not isinstance(model, Mapping) or _is_state_dict(model):
        return {"forward": each(model, *given)}
    if not all(isinstance(name, str) and name for name in model):
        raise InputError(f"The names of methods must be strings, not {list(model)}.")
    for argument in given:
        is_by_name = isinstance(argument, Mapping) and set(argument) <= set(model)
        if argument is not None and not is_by_name:
            raise InputError(
                f"With several methods, give each argument by name: {', '.join(model)}."
            )
    models = {}
    for name, method in model.items():
        try:
            models[name] = each(method, *((argument or {}).get(name) for argument in given))
        except InputError as error:
            raise InputError(f"In the method {name!r}: {error}") from error.__cause__
    return {
        name: dataclasses.replace(
            each, other_methods={n: other.program for n, other in models.items() if n != name}
        )
        for name, each in models.items()
    }


def flat_inputs(
    program: ExportedProgram, args: Any, kwargs: Mapping[str, Any], what: str = "The input"
) -> tuple[Any, ...]:
    """The arguments of a call in the order of the graph's placeholders, checked against them."""
    expected, parameters = _user_inputs(program), Parameters.of_program(program)
    with _fitting(what):
        values = [
            slot.converted(value)
            if isinstance(value, np.ndarray) and (slot := Slot.of(node.meta.get("val")))
            else value
            for node, value in zip(expected, parameters.flatten(args, kwargs), strict=True)
        ]
        # The check's messages spell a path as an argument's place, and then its name.
        paths: list[Any] = [(SequenceKey(1), MappingKey(name)) for name in parameters.names]
        named = list(zip(paths, values, strict=True))
        check_input_constraints(expected, named, program.range_constraints)
        for node, value in zip(expected, values, strict=True):
            if isinstance(value, Tensor) and value.dtype != node.meta["val"].dtype:
                raise ValueError(f"{node.name} is {value.dtype}, not {node.meta['val'].dtype}")
        for guard in guards_of(program):
            if not guard.holds([value for value in values if not isinstance(value, str)]):
                raise ValueError(f"export kept only the side of a branch on which {guard}")
    return tuple(
        dense_like(value, node.meta["val"]) if isinstance(value, Tensor) else value
        for node, value in zip(expected, values, strict=True)
    )


def _user_inputs(program: ExportedProgram) -> list[torch.fx.Node]:
    specs = program.graph_signature.input_specs
    placeholders = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    return [node for node, spec in placeholders if spec.kind is InputKind.USER_INPUT]


@contextlib.contextmanager
def _fitting(what: str) -> Iterator[None]:
    try:
        yield
    except (InputError, RuntimeError, ValueError, AssertionError) as error:
        raise InputError(f"{what} does not fit the model: {error}") from None


def as_call(inputs: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], Any]:
    """The user's inputs as `(args, kwargs)`."""
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs is a {type(kwargs).__name__}. Give a dictionary.")
    if isinstance(inputs, Mapping):
        return (), {**inputs, **(kwargs or {})}
    if inputs is None or isinstance(inputs, tuple | list):
        return tuple(inputs or ()), dict(kwargs or {})
    if isinstance(inputs, Tensor | np.ndarray):
        return (inputs,), dict(kwargs or {})
    raise InputError(f"The inputs are a {type(inputs).__name__}. Give a tuple of tensors.")


def _example_for(model: object, inputs: Any, kwargs: Any) -> tuple[tuple[Any, ...], Any]:
    """The example as a call. NumPy's floats, which are float64 by default, get the model's type."""
    call = as_call(inputs, kwargs)
    if not isinstance(model, nn.Module):
        return call
    weights = (weight for weight in model.parameters() if weight.is_floating_point())
    return with_tensors(call, next((weight.dtype for weight in weights), torch.float32))


def _reader(
    parameters: Parameters, slots: Sequence[Slot | None], example: Any, module: nn.Module | None
) -> CallReader:
    return CallReader(
        slots,
        lambda item: parameters.flatten(*_sample_call(item, example)),
        list(filter(None, parameters.names)),
        tree_leaves(example[1]) if example else (),
        inspect.signature(module.forward).parameters if module else (),
    )


def _flat_samples(
    program: ExportedProgram, reader: CallReader, data: Any, kind: str
) -> tuple[tuple[Any, ...], ...]:
    if data is None:
        return ()
    parameters = Parameters.of_program(program)
    calls = reader.calls(items_of(data, f"{kind} data"), f"{kind.title()} sample")
    samples = tuple(
        flat_inputs(program, *parameters.unflatten(values), what=name) for name, values in calls
    )
    if not samples:
        raise InputError(f"The {kind} data is empty. Give at least one tuple of inputs.")
    return samples


def _sample_call(batch: Any, example: Any) -> tuple[tuple[Any, ...], Any]:
    """A sample is given as the inputs are, or as `(args, kwargs)`. Keywords default as given."""
    positional, keywords = example or ((), {})
    match batch:
        # Unless the model's own two arguments are a sequence and a dictionary.
        case [[*args], {**kwargs}] if _is_pair(args) or not _is_pair(positional):
            return tuple(args), {**keywords, **kwargs}
    values, named = as_call(batch, None)
    return values, {**keywords, **named}


def _is_pair(values: Any) -> bool:
    """Whether they look like `(args, kwargs)`."""
    is_two = len(values) == 2
    return is_two and isinstance(values[0], tuple | list) and isinstance(values[1], Mapping)


def _is_state_dict(model: Mapping[Any, Any]) -> bool:
    return not model or any(isinstance(leaf, Tensor) for leaf in tree_leaves(dict(model)))


def _not_a_model(model: object) -> str:
    if isinstance(model, torch.jit.ScriptModule):
        return "The model is TorchScript, which torch.export cannot read. Give the nn.Module."
    if isinstance(model, Mapping) and _is_state_dict(model):
        return "The model is a state dict, which holds no code. Load it into its nn.Module."
    if isinstance(model, Mapping):
        return "Only `diagnose` and `lower` take several methods. Give one at a time."
    return f"The model is a {type(model).__name__}. Give an nn.Module or an ExportedProgram."


def _export(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)  # by these tensors
    # One tensor given twice would be traced as one input.
    args, kwargs = tree_map_only(Tensor, dense_like, (args, kwargs))
    try:
        with (
            with_stack_filter(_model_frames),
            batched_nms_as_operator(),
            selection.BroadcastFirst(),
            register_output_dataclasses(model),
            _graph_dumps_logged(),
        ):
            return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        frames = _model_frames(None, traceback.extract_tb(error.__traceback__))
        own = [frame for frame in frames if not frame.filename.startswith(TORCH_FOLDER)]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise InputError(
            f"torch.export refuses the model{place}: {summarize(error)}\n"
            "Check that the model runs on these inputs, and that no Python branch or loop depends"
            " on a tensor's values (use torch.cond)."
        ) from error


def _model_frames(_tracer: object, stack: traceback.StackSummary) -> traceback.StackSummary:
    """The frames inside the model. torch keeps only those named `forward`, and loses helpers."""
    inside: list[traceback.FrameSummary] = []
    for frame in reversed(stack):
        if frame.filename == __file__:
            break
        if frame.filename == selection.__file__:
            continue
        if frame.name == "forward" or not frame.filename.startswith(TORCH_FOLDER):
            inside.append(frame)
    return traceback.StackSummary.from_list(inside[::-1])


@contextlib.contextmanager
def _graph_dumps_logged() -> Iterator[None]:
    """torch prints the partial graph when it refuses a model."""
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        try:
            yield
        finally:
            if printed.getvalue():
                log.debug(printed.getvalue())
