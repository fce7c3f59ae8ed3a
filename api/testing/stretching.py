"""Give a drawn model a dynamic dimension, where one of its axes can take other sizes."""

from __future__ import annotations

import copy
import dataclasses

from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxmend.diagnostics import InputError
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.tensors import tensors_in
from fxmend.testing.agreement import run
from fxmend.testing.chooser import Chooser
from fxmend.testing.recipe import Call, Dimension, DrawnModel
from fxmend.testing.sampling import has_answer

_GREATEST = (24, 40, 64, 100, 256)


def with_dimension(recipe: DrawnModel, chooser: Chooser) -> DrawnModel | None:
    """An axis of the first input varies, alone or with the like axes of the other inputs."""
    module, inputs = recipe.build()
    names = [name for name, _ in recipe.inputs]
    least, greatest = chooser.pick(2, 2, 1), chooser.pick(*_GREATEST)
    for axis in chooser.shuffled(inputs[0].dim()):
        size = inputs[0].shape[axis]
        alike = tuple(
            (name, axis if tensor.shape[axis:][:1] == (size,) else tensor.shape.index(size))
            for name, tensor in zip(names, inputs, strict=True)
            if size in tensor.shape
        )
        for axes in dict.fromkeys((alike, alike[:1]) if 1 < size < greatest else ()):
            trial = dataclasses.replace(recipe, dimension=Dimension(axes, least, greatest))
            calls = [trial.call(size=n) for n in (least, size + 1, greatest)]
            # The fused attention does not check that keys and values are equally long.
            with sdpa_kernel(SDPBackend.MATH):
                takes_them = all(has_answer(module, call) for call in calls)
            # A bare `squeeze` can change an output's rank, which no program can follow.
            if takes_them and len({_ranks(module, c) for c in calls}) == 1 and _exports(trial):
                return trial
    return None


def _ranks(module: nn.Module, call: Call) -> tuple[int, ...]:
    return tuple(output.dim() for output in tensors_in(run(copy.deepcopy(module), call)[0]))


def _exports(recipe: DrawnModel) -> bool:
    try:
        capture(*recipe.build(), **recipe.options)
    except InputError:
        return False
    return True
