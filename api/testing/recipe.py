"""A drawn model as plain data, and the source and the module that are made of it."""

from __future__ import annotations

import hashlib
import linecache
import sys
import textwrap
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor, nn

Call = tuple[Tensor, ...]
Case = tuple[nn.Module, Call]
Kind = Literal["static", "dynamic", "state", "stream"]

_IMPORTS = """\
import torch
import torch.nn.functional as F
from torch import nn
"""
_QDQ = """\
from torch.ao.quantization.fx import _decomposed  # registers the q/dq operators


def qdq(x, scale, zero_point, read_scale=None):
    codes = zero_point, 0, 255, torch.uint8
    ops = torch.ops.quantized_decomposed
    x = ops.quantize_per_tensor(x, scale, *codes)
    return ops.dequantize_per_tensor(x, read_scale or scale, *codes)
"""
_PROGRAM = """\
{preamble}

class Model(nn.Module):
{constructor}{forward}

def build():
    torch.manual_seed({seed})
    model = Model().eval()
    torch.manual_seed({input_seed})
{inputs}
    return model, ({names}){options}
"""


def preamble(quantized: bool) -> str:
    """What the lines of a recipe may use."""
    return _IMPORTS + (_QDQ if quantized else "")


@dataclass(frozen=True)
class Dimension:
    """A size that varies from call to call."""

    axes: tuple[tuple[str, int], ...]
    """The inputs that have it, each with its axis."""
    least: int
    greatest: int


@dataclass(frozen=True)
class DrawnModel:
    """Lines of PyTorch. Weights are drawn from `seed`, and inputs from the seed after it."""

    seed: int
    inputs: tuple[tuple[str, str], ...]
    """Each input's name, and the expression that makes it."""
    weights: tuple[str, ...]
    steps: tuple[str, ...]
    outputs: tuple[str, ...]
    operators: tuple[str, ...]
    """The entries of the operator table that the steps come from."""
    quantized: bool = False
    kind: Kind = "static"
    calls: int = 0
    """How many calls in order a model with state is to answer."""
    dimension: Dimension | None = None
    lines: tuple[str, ...] = ()
    """For each of `operators`, the step that holds its call."""

    @property
    def forward(self) -> str:
        names = ", ".join(name for name, _ in self.inputs)
        body = [*self.steps, f"return {', '.join(self.outputs)}"]
        return _block(f"def forward(self, {names}):", body)

    @property
    def source(self) -> str:
        """A Python file whose `build()` returns `(module, inputs)`, and then any `options`."""
        constructor = _block("def __init__(self):", ["super().__init__()", *self.weights]) + "\n"
        names = [name for name, _ in self.inputs]
        assignments, options = list(self.inputs), ""
        if dimension := self.dimension:
            bounds = f"min={dimension.least}, max={dimension.greatest}"
            assignments.append(("size", f'torch.export.Dim("size", {bounds})'))
            axes = dict(dimension.axes)
            shapes = ", ".join(f"{{{axes[n]}: size}}" if n in axes else "None" for n in names)
            options = f', {{"dynamic_shapes": [{shapes}]}}'
        return _PROGRAM.format(
            preamble=preamble(self.quantized),
            constructor=textwrap.indent(constructor, "    ") if self.weights else "",
            forward=textwrap.indent(self.forward, "    "),
            seed=self.seed,
            input_seed=self.seed + 1,
            inputs="\n".join(f"    {name} = {making}" for name, making in assignments),
            names=", ".join(names) + "," * (len(names) == 1),
            options=options,
        )

    @property
    def options(self) -> dict[str, Any]:
        """The further arguments for `fxmend.lower`."""
        return dict(*self._built()[2:])

    def call(self, number: int = 0, size: int | None = None, seed: int = 0) -> Call:
        """Inputs that are drawn as the example's were, for the call of this number and size."""
        axes = dict(self.dimension.axes) if self.dimension and size else {}
        inputs = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((self.seed, seed, number)))
            for name, making in self.inputs:
                pieces = [eval(making) for _ in range(size if size and name in axes else 1)]
                if name in axes:
                    pieces = [torch.stack([p.select(axes[name], 0) for p in pieces], axes[name])]
                inputs.append(pieces[0] + number if name.startswith("position") else pieces[0])
        return tuple(inputs)

    def build(self) -> Case:
        """Run the source. The module prints as that source."""
        module, inputs, *_ = self._built()
        return module, inputs

    def _built(self) -> tuple[Any, ...]:
        source = self.source
        name = f"drawn_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
        file = f"{name}.py"
        # Findings and tracebacks read lines from the cache, and a strict export imports by name.
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        if name not in sys.modules:
            sys.modules[name] = made = ModuleType(name)
            exec(compile(source, file, "exec", dont_inherit=True), vars(made))
            made.Model.recipe = self
            made.Model.__repr__ = lambda _: source
            # Hypothesis would run the first and last line into the tuple around the module.
            made.Model._repr_pretty_ = lambda _, printer, cycle: printer.text(f"\n{source}\n")
        with torch.random.fork_rng(devices=[]):
            return tuple(sys.modules[name].build())


def failure_on(module: nn.Module, message: str) -> AssertionError:
    """A failed check, with the runnable source if the model was drawn."""
    recipe = getattr(type(module), "recipe", None)
    return AssertionError(
        f"{message}\n\n{recipe.source}" if isinstance(recipe, DrawnModel) else message
    )


def _block(heading: str, lines: list[str]) -> str:
    return heading + "\n" + "".join(f"    {line}\n" for line in lines)
