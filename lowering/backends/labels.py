"""Write the names of a program's inputs and outputs, and a bucket's padding, into its file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from fxmend.diagnostics.names import Names
from fxmend.lowering.toolchain.compat.edge import add_named_data
from fxmend.runtime.pte.labels import KEY, Label, Labels, encoded


@dataclass(frozen=True)
class BucketPadding:
    """How an app fits a call to one bucket. Values go by their flat places, as in a draft."""

    fills: Mapping[int, float] = field(default_factory=dict)
    """What fills each input up to the bucket's size."""
    input_axes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """The axes of each input that have the bucket's size."""
    output_axes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """Likewise for the model's outputs, which the app cuts back."""

    @classmethod
    def of(
        cls, inputs: Sequence[Any], outputs: Sequence[Any], fills: Mapping[int, Any]
    ) -> BucketPadding:
        """From the fake inputs and outputs of the method while its dimension is still dynamic."""
        numbers = {place: float(fill) for place, fill in fills.items()}
        return cls(numbers, _dynamic_axes(inputs), _dynamic_axes(outputs))


def _dynamic_axes(values: Sequence[Any]) -> dict[int, tuple[int, ...]]:
    shapes = (getattr(value, "shape", ()) for value in values)
    axes = (tuple(a for a, n in enumerate(shape) if not isinstance(n, int)) for shape in shapes)
    return {place: each for place, each in enumerate(axes) if each}


def add_labels(edge: Any, names: Mapping[str, Names], padding: Mapping[str, BucketPadding]) -> None:
    """Have the `EdgeProgramManager` write them with its named data."""
    labels = {
        method: _labels(edge.exported_program(method), each, padding.get(method, BucketPadding()))
        for method, each in names.items()
    }
    add_named_data(edge, KEY, encoded(labels))


def _labels(program: ExportedProgram, names: Names, padding: BucketPadding) -> Labels:
    signature = program.graph_signature
    if len(names.inputs) != len(signature.user_inputs):
        return Labels()
    inputs = [
        Label(name=name, padding=padding.fills.get(at), padded_axes=padding.input_axes.get(at, ()))
        for at, name in enumerate(names.inputs)
    ]
    written = [
        inputs[signature.user_inputs.index(str(spec.target))].model_copy(update={"padding": None})
        for spec in signature.output_specs
        if spec.kind is OutputKind.USER_INPUT_MUTATION
    ]
    outputs = [
        Label(name=name, padded_axes=padding.output_axes.get(at, ()))
        for at, name in enumerate(names.outputs)
    ]
    return Labels(inputs=tuple(inputs), outputs=(*written, *outputs))
