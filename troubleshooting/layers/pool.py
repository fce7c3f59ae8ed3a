"""A program's tensors, looked up by their values. They carry no names that the model knows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_SAMPLE, _FEWEST, _FP16_MAX = 512, 4, 65504.0


@dataclass(frozen=True)
class DumpedTensor:
    """A tensor of the program in one layout, and how near it is to a value of the model."""

    place: int
    tensor: Tensor
    db: float

    def like(self, value: Tensor) -> Tensor:
        """In the shape and type of `value`. Codes get its mean and its spread."""
        tensor = self.tensor.reshape(value.shape)
        if not tensor.is_floating_point():
            codes, wanted = tensor.double(), _finite(value)
            tensor = (codes - codes.mean()) * wanted.std() / codes.std().clamp(1e-6) + wanted.mean()
        return tensor.to(value.dtype)


class Pool:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.views: dict[int, list[tuple[int, Tensor]]] = defaultdict(list)
        for place, tensor in enumerate(tensors):
            self.views[tensor.numel()] += [(place, view) for view in _layouts(tensor)]
        self.samples = {
            count: torch.stack([_sampled(view) for _, view in views])
            for count, views in self.views.items()
        }
        self.are_codes = {
            count: torch.tensor([not view.is_floating_point() for _, view in views])
            for count, views in self.views.items()
        }

    def candidates(self, value: Tensor) -> list[DumpedTensor]:
        """Those of the value's size, in the program's order. Only what varies counts as signal."""
        if (count := value.numel()) < _FEWEST or count not in self.samples:
            return []
        want, rows = _sampled(value), self.samples[count]
        centred = want - want.mean()
        if not (signal := centred.square().sum()):
            return []
        shapes = rows - rows.mean(1, keepdim=True)
        fitted = (shapes @ centred).clamp(0).square() / shapes.square().sum(1).clamp(1e-30)
        noise = torch.where(self.are_codes[count], signal - fitted, (rows - want).square().sum(1))
        ratios = (10 * (signal / noise.clamp(1e-20 * signal)).log10()).tolist()
        return [DumpedTensor(*view, db) for view, db in zip(self.views[count], ratios, strict=True)]


def _layouts(tensor: Tensor) -> Iterator[Tensor]:
    """As it lies, and as the model would have it if that is channels-last."""
    yield tensor
    if tensor.dim() > 2 and 1 < tensor.shape[-1] < tensor[0].numel():
        yield tensor.movedim(-1, 1)


def _sampled(tensor: Tensor) -> Tensor:
    return _finite(tensor.reshape(-1)[:: tensor.numel() // _SAMPLE | 1])


def _finite(tensor: Tensor) -> Tensor:
    return tensor.double().nan_to_num(0).clamp(-_FP16_MAX, _FP16_MAX)
