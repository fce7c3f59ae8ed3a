"""A model's results under errors of the size that a backend's number formats make."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.lowering.verification.samples import Answers, GraphSession, Samples, answers
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import MOVES, family_of, op_name, ops
from fxmend.passes.graph.qdq import Encoding, behind_qdq, is_dq, is_q

_RUNS = 6
# The NPU's softmax, norms and activations lose about two bits more than a rounded exact result.
_FP16_ERROR = 4 * torch.finfo(torch.float16).eps
_FP32_ERROR = 1e-6
# Fused into a product, these are so coarse that a small result is off by as much as one near 1.
_APPROXIMATED = ops("sigmoid tanh gelu silu gru gru_cell lstm lstm_cell rnn_tanh rnn_tanh_cell")


def noisy_runs(draft: Draft, samples: Samples, half: bool) -> list[Answers]:
    """The first run only rounds."""
    generator, runs = torch.Generator().manual_seed(0), []
    for number in range(_RUNS):
        noise = _Noise(draft, half, generator, strength=min(number, 1))
        with contextlib.suppress(IndexError, RuntimeError):  # the noise moved an index out of range
            runs.append(answers(GraphSession(draft, noise), samples))
    return runs


def rounding_to_fp16(draft: Draft) -> Callable[[Node, Any], Any]:
    return _Noise(draft, True, torch.Generator(), strength=0)


@dataclass(frozen=True)
class _Noise:
    draft: Draft
    half: bool
    generator: torch.Generator
    strength: float

    def __call__(self, node: Node, value: Any) -> Any:
        if not isinstance(value, Tensor) or Mark.CPU.of(node) or is_dq(node):
            return value
        if family_of(behind_qdq(node).target) in MOVES:
            return value
        if is_q(node):
            return self._codes(value, Encoding.of(node))
        if op_name(node) == "quantize_affine":
            return (
                self._codes(value, Encoding(1.0, 0, -128, 127, value.dtype))
                if value.dtype is torch.int8
                else value
            )
        if not value.is_floating_point():
            return value
        if not self.half and value.element_size() > 2:
            return value * (1 + self._like(value) * _FP32_ERROR)
        if any(map(is_dq, node.users)):
            return value  # the scales of a weight
        rounded = value.half().to(value.dtype)
        if node.op == "placeholder":
            return rounded
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        size = rounded.abs().clamp_min(float(family_of(maker.target) in _APPROXIMATED))
        noisy = (rounded + size.nan_to_num(0, 0) * self._like(value) * _FP16_ERROR).to(value.dtype)
        # Counts and masks are exact in any format.
        return torch.where((rounded == value) & (value == value.round()), rounded, noisy)

    def _codes(self, codes: Tensor, encoding: Encoding) -> Tensor:
        steps = 1 if encoding.quant_max - encoding.quant_min < 256 else 16
        moved = codes.float() + (self._like(codes) * steps).round()
        return moved.clamp(encoding.quant_min, encoding.quant_max).to(codes.dtype)

    def _like(self, value: Tensor) -> Tensor:
        return (torch.rand(value.shape, generator=self.generator) * 2 - 1) * self.strength
