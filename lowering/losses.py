"""Where along the graph a mended and quantized model moves away from the user's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxmend.passes.draft import Draft
from fxmend.passes.evaluate import Runner
from fxmend.passes.marks import origin_of
from fxmend.passes.qdq import behind_qdq
from fxmend.passes.tensors import is_float_tensor
from fxmend.runtime.compare import sqnr

_SAMPLE = 1024


@dataclass(frozen=True)
class Run:
    """An eager run's outputs, and a sample of each float tensor by its origin and shape."""

    outputs: list[Any]
    samples: dict[tuple[str, tuple[int, ...]], Tensor]

    @classmethod
    def of(cls, draft: Draft, inputs: Sequence[Any]) -> Run:
        samples = {}

        def record(node: Node, value: Any) -> Any:
            # Of the nodes that stand for one of the user's, the last gives its result.
            if node.op == "call_function" and is_float_tensor(value):
                step = value.numel() // _SAMPLE | 1
                key = origin_of(behind_qdq(node)), tuple(value.shape)
                samples[key] = value.flatten()[::step].clone()
            return value

        return cls(Runner(draft, record)(inputs), samples)

    def ratios_to(self, model: Run) -> dict[str, float]:
        """The ratio in dB at each of the model's nodes that this run still has."""
        return {
            key[0]: sqnr(want, self.samples[key])
            for key, want in model.samples.items()
            if key in self.samples
        }
