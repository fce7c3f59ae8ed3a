"""Lines of PyTorch that run as they are written, so the next line can depend on real values."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxmend.testing.recipe import preamble

OMIT: Any = object()
"""An argument that the call leaves out."""


@dataclass(frozen=True, eq=False)
class Variable:
    """A tensor, and the code that names it. It prints as that code."""

    code: str
    tensor: Tensor

    def __repr__(self) -> str:
        return self.code

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def rank(self) -> int:
        return self.tensor.dim()

    @property
    def peak(self) -> float:
        return self.tensor.abs().max().item()

    @property
    def rms(self) -> float:
        return self.tensor.square().mean().sqrt().item()


def call(function: str, *args: object, **options: object) -> str:
    """The code of a call. A string is code, so a string argument is given as its `repr`."""
    keywords = (f"{name}={value}" for name, value in options.items() if value is not OMIT)
    return f"{function}({', '.join([*map(str, args), *keywords])})"


class Script:
    """A model's inputs, weights and steps so far. It uses torch's global generator."""

    def __init__(self, seed: int, quantized: bool) -> None:
        self.inputs: list[tuple[str, str]] = []
        self.weights: list[str] = []
        self.steps: list[str] = []
        self.values: list[Variable] = []
        """The tensors that depend on an input, latest last."""
        self.unread: dict[str, Variable] = {}
        self._owner = nn.Module()
        self._scope: dict[str, Any] = {"self": self._owner}
        self._counts: Counter[str] = Counter()
        exec(preamble(quantized), self._scope)
        # Two streams, as in the recipe's source, which makes all the weights before any input.
        self._input_state = torch.default_generator.manual_seed(seed + 1).get_state()
        torch.default_generator.manual_seed(seed)

    def evaluate(self, code: str) -> Any:
        return eval(code, self._scope)

    def input(self, making: str, stem: str = "x") -> Variable:
        name = self._name(stem)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._input_state)
            self._scope[name] = self.evaluate(making)
            self._input_state = torch.get_rng_state()
        self.inputs.append((name, making))
        self.values.append(Variable(name, self._scope[name]))
        return self.values[-1]

    def layer(self, stem: str, making: str) -> str:
        """A submodule, in eval mode."""
        name = f"self.{self._name(stem)}"
        self.initialize(f"{name} = {making}")
        self._owner.eval()
        return name

    def parameter(self, making: str, stem: str = "weight") -> Variable:
        name = self.layer(stem, f"nn.Parameter({making})")
        return Variable(name, self.evaluate(name))

    def buffer(self, making: str, stem: str = "buffer") -> Variable:
        name = self._name(stem)
        self.initialize(f"self.register_buffer({name!r}, {making})")
        return Variable(f"self.{name}", getattr(self._owner, name))

    def initialize(self, line: str) -> None:
        self.weights.append(line)
        exec(line, self._scope)

    def let(self, code: str) -> Variable:
        (value,) = self.let_all(code)
        return value

    def let_all(self, code: str) -> list[Variable]:
        """A step that names each tensor which `code` gives."""
        result = self.evaluate(code)
        tensors = [result] if isinstance(result, Tensor) else list(result)
        values = [Variable(self._name("t"), tensor) for tensor in tensors]
        names = ", ".join(map(str, values))
        lone = len(values) == 1 and not isinstance(result, Tensor)
        self._record(f"({names},) = {code}" if lone else f"{names} = {code}")
        for value in values:
            self._scope[value.code] = value.tensor
            self._publish(value)
        return values

    def write(self, written: Variable, statement: str) -> Variable:
        """A step that changes `written` in place."""
        self.do(statement)
        self.values.remove(written)
        self._publish(written)
        return written

    def do(self, statement: str) -> None:
        exec(statement, self._scope)
        self._record(statement)

    def is_writable(self, value: Variable) -> bool:
        """Whether a write to the value leaves the inputs and weights alone, and autograd quiet."""
        given = [self._scope[name] for name, _ in self.inputs]
        kept = {
            t.untyped_storage().data_ptr() for t in (*given, *self._owner.state_dict().values())
        }
        tensor = value.tensor
        owns_memory = tensor._base is None and tensor.is_contiguous()
        return owns_memory and tensor.untyped_storage().data_ptr() not in kept

    def _publish(self, value: Variable) -> None:
        self.values.append(value)
        self.unread[value.code] = value

    def _record(self, line: str) -> None:
        self.steps.append(line)
        for name in re.findall(r"\bt\d+\b", line):
            self.unread.pop(name, None)

    def _name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem]}"
