"""The smallest model that breaks a rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Witness:
    """A function of tensors, and how to make them.

    Each input is a shape, for normal random values, or a function that returns a tensor. Keywords
    become the model's weights, made the same way or as modules, and reach the function by name.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *inputs: Any,
        target: str | None = None,
        dynamic_shapes: Any = None,
        **parts: Any,
    ) -> None:
        self.function, self.inputs, self.parts = function, inputs, parts
        self.target, self.dynamic_shapes = target, dynamic_shapes

    def build(self) -> tuple[nn.Module, tuple[Tensor, ...]]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            parts = {name: _make(part) for name, part in self.parts.items()}
            return _Model(self.function, parts).eval(), tuple(map(_make, self.inputs))


def _make(recipe: Any) -> Any:
    return recipe() if callable(recipe) else torch.randn(recipe)


class _Model(nn.Module):
    def __init__(self, function: Callable[..., Any], parts: dict[str, Any]) -> None:
        super().__init__()
        self.function, self.names = function, tuple(parts)
        for name, part in parts.items():
            if isinstance(part, Tensor):
                self.register_buffer(name, part)
            else:
                self.add_module(name, part)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs, **{name: getattr(self, name) for name in self.names})


def conv() -> nn.Module:
    """A convolution to put in front of an operator, which makes its operand channels-last."""
    return nn.Conv2d(3, 4, 3)


IMAGE = (1, 3, 7, 9)
"""An input for `conv`, which turns it into (1, 4, 5, 7)."""
