"""A pretrained model, with what its library knows of its inputs and its task."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fxmend.hub.media import Medium

Shape = Sequence[int]


@dataclass(frozen=True)
class Measure:
    """How much of the model's answer to its task the program keeps, from 0 to 1."""

    name: str
    score: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, want: Any, got: Any) -> float:
        return float(self.score(tree_leaves(want)[0], tree_leaves(got)[0]).float().mean())


def _same_class(want: Tensor, got: Tensor) -> Tensor:
    axis = 1 if want.dim() == 4 else -1  # a segmentation has its classes in the channels
    return want.argmax(axis) == got.argmax(axis)


SAME_CLASS = Measure("top-1 agreement", _same_class)
COSINE = Measure("cosine similarity", lambda a, b: F.cosine_similarity(a.flatten(), b.flatten(), 0))


@dataclass(frozen=True)
class Checkpoint:
    module: nn.Module
    medium: Medium
    prepare: Callable[[Sequence[Any], Shape | None], list[tuple[Tensor, ...]]]
    """Turns texts, images or sounds into calls of one size: the given shape's, or its own."""
    measure: Measure
    companions: Mapping[str, str] = field(default_factory=dict)
    """The files that tell an app how to prepare an input, by name."""
    generate_with: Any = None
    """The tokenizer of a model that generates text."""


def images_at(tensors: Sequence[Tensor], shape: Shape | None) -> list[tuple[Tensor, ...]]:
    """Give processed images one size, since a processor may keep the proportions of each."""
    size = tuple((shape or tensors[0].shape)[-2:])
    return [
        (x if x.shape[-2:] == size else F.interpolate(x, size, mode="bilinear", antialias=True),)
        for x in map(torch.Tensor.contiguous, tensors)
    ]
