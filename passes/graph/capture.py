"""Turn what the user gave into an `ExportedProgram` and flat inputs, or say why not."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import MappingKey, SequenceKey, tree_leaves, tree_map_only

from fxmend.diagnostics.errors import InputError, summarize
from fxmend.diagnostics.names import Names
from fxmend.passes.graph.compat import check_input_constraints, with_stack_filter
from fxmend.passes.graph.containers import register_output_dataclasses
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
    given = None if inputs is None and kwargs is None else as_call(inputs, kwargs)
    frozen = None
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError(
                "An ExportedProgram's shapes are fixed. Give dynamic_shapes to export."
            )
        program, given = model, given or model.example_inputs
        restore_symbols(program)
    elif not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(_not_a_model(model))
    elif given is None:
        raise InputError("A module needs example inputs: pass a tuple of tensors after the model.")
    else:
        frozen = Frozen(model, given, functools.partial(_export, model, *given, dynamic_shapes))
        program = frozen.program
    if len(program.graph.nodes) > MAX_NODES:
        raise InputError(f"The graph has over {MAX_NODES:,} nodes. Export the model in parts.")
    samples = _flat_samples(program, calibration, given, "calibration")
    checks = _flat_samples(program, validation, given, "validation")
    module = model if isinstance(model, nn.Module) else None
    from_module = module is not None and not isinstance(model, torch.fx.GraphModule)
    example = flat_inputs(program, *given) if given else next(iter((*samples, *checks)), None)
    captured = Model(program, example, samples, from_module, module=module, validation=checks)
    return dataclasses.replace(captured, names=names_of(program), frozen=frozen)


def capture_on_samples(
    model: object, inputs: Any, kwargs: Any, dynamic_shapes: Any, samples: Any
) -> Model:
    """For checking alone. The first sample is the example, and sizes that differ are dynamic."""
    samples = None if samples is None else list(_batches(samples, "validation"))
    if samples and isinstance(model, nn.Module):
        if inputs is None:
            inputs, kwargs = _sample_call(samples[0], ((), dict(kwargs or {})))
        example = as_call(inputs, kwargs)
        parameters, calls = Parameters.of_module(model, *example), [example]
        for number, sample in enumerate(samples, 1):
            with _fitting(f"Validation sample {number}"):
                calls.append(parameters.arranged(*_sample_call(sample, example)))
        sizes = {tuple(getattr(v, "shape", None) for v in tree_leaves(call)) for call in calls}
        if dynamic_shapes is None and len(sizes) > 1:
            dynamic_shapes = torch.export.AdditionalInputs()
            for call in calls:
                dynamic_shapes.add(*call)
    captured = capture(model, inputs, kwargs, dynamic_shapes, None, samples)
    if captured.inputs is None:
        raise InputError("There is nothing to check on. Give samples: a list of tuples of inputs.")
    return captured if samples else dataclasses.replace(captured, validation=(captured.inputs,))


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
    return models


def flat_inputs(
    program: ExportedProgram, args: Any, kwargs: Mapping[str, Any], what: str = "The input"
) -> tuple[Any, ...]:
    """The arguments of a call in the order of the graph's placeholders, checked against them."""
    specs = program.graph_signature.input_specs
    placeholders = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    expected = [node for node, spec in placeholders if spec.kind is InputKind.USER_INPUT]
    parameters = Parameters.of_program(program)
    with _fitting(what):
        values = parameters.flatten(args, kwargs)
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
    if isinstance(inputs, Tensor):
        return (inputs,), dict(kwargs or {})
    raise InputError(f"The inputs are a {type(inputs).__name__}. Give a tuple of tensors.")


def _flat_samples(
    program: ExportedProgram, data: Any, example: Any, kind: str
) -> tuple[tuple[Any, ...], ...]:
    samples = tuple(
        flat_inputs(program, *_sample_call(batch, example), what=f"{kind.title()} sample {number}")
        for number, batch in enumerate(_batches(data, kind), 1)
    )
    if data is not None and not samples:
        raise InputError(f"The {kind} data is empty. Give at least one tuple of inputs.")
    return samples


def _batches(data: Any, kind: str) -> Iterable[Any]:
    if isinstance(data, Tensor | Mapping):
        return [data]
    if isinstance(data, str) or not isinstance(data, Iterable | None):
        what = type(data).__name__
        raise InputError(f"The {kind} data is a {what}. Give a list of tuples of inputs.")
    return () if data is None else data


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
