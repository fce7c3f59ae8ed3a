"""Further inputs of a drawn model: some to give fxmend, and some to keep back from it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxmend.passes.graph.tensors import tensors_in
from fxmend.testing.agreement import run

GIVEN_SCALES = (0.3, 3.0, 0.5, 2.0, 1.0, 3.0, 2.0)
KEPT_BACK_SCALES = (0.5, 1.0, 1.5)


def scaled_samples(
    module: nn.Module, example: Sequence[Any], scales: Sequence[float], generator: torch.Generator
) -> list[tuple[Any, ...]]:
    """A sample like the example for each scale, unless the model has no finite answer to it."""

    def drawn(value: Any, scale: float) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point():
            return (torch.randn(value.shape, generator=generator) * scale).to(value)
        return value.flatten()[torch.randperm(value.numel(), generator=generator)].view(value.shape)

    samples = (tuple(drawn(value, scale) for value in example) for scale in scales)
    return [sample for sample in samples if has_answer(module, sample)]


def has_answer(module: nn.Module, inputs: Sequence[Any]) -> bool:
    try:
        return all(t.isfinite().all() for t in tensors_in(run(copy.deepcopy(module), inputs)[0]))
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return False
