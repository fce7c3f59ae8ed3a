"""All the methods in their order, for one float graph and each quantized graph made of it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics.capabilities import Precision
from fxmend.diagnostics.recipe import RecipeRounding
from fxmend.passes.graph.draft import Draft
from fxmend.rounding.editing import Editor
from fxmend.rounding.equalization import EQUALIZATION, equalize, fold_gains
from fxmend.rounding.rotation import ROTATION, rotate
from fxmend.rounding.samples import RoundingSamples
from fxmend.rounding.statistics import InputStatistics, input_statistics
from fxmend.rounding.weights import Remembered, WeightStorage, improve_weights


@dataclass
class Rounder:
    """Rounds the weights of each graph that is quantized from `floats`."""

    floats: Draft
    samples: RoundingSamples
    numbers: Precision
    storage: WeightStorage = field(default_factory=WeightStorage)
    remembered: Remembered = field(default_factory=dict)
    transforms: Counter[str] = field(default_factory=Counter)
    """In how many places each method changed the model's graph to give `floats`."""

    @functools.cached_property
    def statistics(self) -> dict[Node, InputStatistics]:
        # Beside activations of as few bits, more text would gain the weights nothing.
        is_brief = self.numbers.weight_bits == self.numbers.activation_bits
        return input_statistics(self.floats, self.samples, is_brief)

    @property
    def recipe(self) -> RecipeRounding:
        return RecipeRounding(transforms=bool(self.transforms), samples=self.samples.digests)

    def transformed(self, keep: Callable[[Tensor], Tensor] = lambda value: value) -> Rounder:
        """Give the rounder of an equivalent float graph that is rotated and equalized."""
        if not self.samples.calls:
            return self
        numbers = self.numbers
        other = Rounder(self.floats.fork(), self.samples, numbers, self.storage)
        editor = Editor(other.floats, keep)
        # With dynamic activations, only the inputs of layers are quantized.
        if not numbers.dynamic:
            other.transforms[EQUALIZATION] = fold_gains(editor)
            other.transforms[ROTATION] = rotate(editor, self.samples, numbers)
        other.transforms[EQUALIZATION] += equalize(editor, other.statistics, numbers)
        other.transforms = +other.transforms
        return other

    def improve(self, quantized: Draft) -> Counter[str]:
        """Round the weights of `quantized` anew, and count the places that each method improved."""
        return self.transforms + improve_weights(
            quantized, self.floats, lambda: self.statistics, self.storage, self.remembered
        )
