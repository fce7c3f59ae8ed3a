"""The calls that an app makes of a drawn model, and whether a program answers them as it does."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fxmend.passes.graph.isolation import on_threads
from fxmend.testing.agreement import Leeway, disagreement, run
from fxmend.testing.recipe import Call, DrawnModel
from fxmend.testing.sampling import GIVEN_SCALES, KEPT_BACK_SCALES, has_answer, scaled_samples

_GIVEN = 8
_STRETCH = 8
"""So many calls are compared as one, for one small output alone says little."""


class Usage:
    """`given` are the samples for fxmend. `fault` makes the calls that were kept back from it."""

    def __init__(self, recipe: DrawnModel, seed: int) -> None:
        self.recipe, self.seed = recipe, seed
        self.module, example = recipe.build()
        if recipe.kind == "static":
            generator = torch.Generator().manual_seed(seed)
            self.given, self._kept_back = (
                [example, *scaled_samples(self.module, example, scales, generator)]
                for scales in (GIVEN_SCALES, KEPT_BACK_SCALES)
            )
        else:
            calls = [recipe.call(number, seed=2 * seed) for number in range(_GIVEN)]
            self.given = [call for call in calls if has_answer(self.module, call)] or calls

    @property
    def sizes(self) -> list[int]:
        """Those at which a dynamic dimension is called."""
        if not (dimension := self.recipe.dimension):
            return []
        return [dimension.least, dimension.greatest * 3 // 5 - 1, dimension.greatest]

    @on_threads(1)
    def fault(self, program: Callable[..., Any], leeway: Leeway) -> str | None:
        """The first difference from the model. `program` keeps its state from call to call."""
        if self.recipe.kind == "static":
            answers = ((call, run(program, call)[0]) for call in self._kept_back)
            faults = (disagreement(self.module, call, got, leeway) for call, got in answers)
            return next(filter(None, faults), None)
        model = copy.deepcopy(self.module)
        for place, is_compared, calls in self._stretches():
            state = [buffer.clone() for buffer in model.buffers()] if is_compared else []
            wanted, got = (_joined(each, calls) for each in (model, program))
            if is_compared and all(tensor.isfinite().all() for tensor in wanted):
                stretch = _Stretch(self.module, state)
                if fault := disagreement(stretch, (stretch.changed(model), calls), got, leeway):
                    return f"{place}, {fault}"
        return None

    def _stretches(self) -> Iterator[tuple[str, bool, list[Call]]]:
        """Of a long stream, the last is compared, and those that lie at a power of two."""
        seeds = itertools.count(2 * self.seed + 1, 2)
        for size in self.sizes:
            calls = [self.recipe.call(number, size, next(seeds)) for number in range(_STRETCH)]
            yield f"at size {size}", True, calls
        count = self.recipe.calls // _STRETCH
        for nth in range(count):
            numbers = range(nth * _STRETCH, (nth + 1) * _STRETCH)
            calls = [self.recipe.call(number, seed=2 * self.seed + 1) for number in numbers]
            is_compared = nth < _STRETCH or nth.bit_count() == 1 or nth == count - 1
            yield f"in calls {numbers[0] + 1} to {numbers[-1] + 1}", is_compared, calls


class _Stretch(nn.Module):
    """Calls in order as one call. The state is an input, so that a nudge reaches it too."""

    def __init__(self, module: nn.Module, state: Sequence[Tensor]) -> None:
        super().__init__()
        self.module, self.state = module, state

    def changed(self, later: nn.Module) -> dict[int, Tensor]:
        pairs = enumerate(zip(self.state, later.buffers(), strict=True))
        return {place: before for place, (before, after) in pairs if not before.equal(after)}

    def forward(self, changed: dict[int, Tensor], calls: Sequence[Call]) -> list[Tensor]:
        for place, buffer in enumerate(self.module.buffers()):
            buffer.copy_(changed.get(place, self.state[place]))
        return _joined(self.module, calls)


@torch.no_grad()
def _joined(function: Callable[..., Any], calls: Sequence[Call]) -> list[Tensor]:
    """Each output, stacked over the calls."""
    answers = [[output.clone() for output in tree_leaves(function(*call))] for call in calls]
    return [torch.stack(outputs) for outputs in zip(*answers, strict=True)]
