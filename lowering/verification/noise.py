"""A model's results under errors of the size that a backend's number formats make."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.lowering.scenarios.samples import Answers, GraphSession, Samples, simulated
from fxmend.lowering.verification import policy
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import MOVES, family_of, op_name, ops
from fxmend.passes.graph.qdq import Encoding, behind_qdq, is_dq, is_q
from fxmend.runtime.compare import distance, is_discrete

# Fused into a product, these are so coarse that a small result is off by as much as one near 1.
_APPROXIMATED = ops("sigmoid tanh gelu silu gru gru_cell lstm lstm_cell rnn_tanh rnn_tanh_cell")


def noisy_run(draft: Draft, samples: Samples, half: bool, number: int) -> Answers | None:
    """Simulate the draft with rounding noise at each node. The run with number 0 only rounds."""
    noise = _Noise(draft, half, torch.Generator().manual_seed(number), is_random=number > 0)
    with contextlib.suppress(IndexError, RuntimeError):  # the noise moved an index out of range
        return list(simulated(GraphSession(draft, noise), samples))
    return None


def within_reach(want: Tensor, got: Tensor, others: list[Tensor], tail: bool = False) -> Tensor:
    """Which elements are off by no more than some other run moves them.

    With `tail`, a few may lie further out.
    """
    reach = torch.zeros(want.shape, dtype=torch.float64)
    for other in others:
        reach = reach.maximum(distance(want, other)) if other.shape == want.shape else reach
    if is_discrete(want):
        return reach > 0  # between two indices there is no near and far
    off = distance(want, got)
    near, far = off <= policy.REACH * reach, off <= policy.TAIL_REACH * reach
    return far if tail and (far & ~near).sum() <= policy.TAIL_SHARE * near.sum() else near


def rounding_to_fp16(draft: Draft) -> Callable[[Node, Any], Any]:
    return _Noise(draft, True, torch.Generator(), is_random=False)


def rounding_of_weights(weights: Collection[Node], bits: int) -> Callable[[Node, Any], Any]:
    """Round these weights to the nearest of their codes, with one scale for each row."""

    def rounded(node: Node, value: Any) -> Any:
        if node not in weights or value.dim() < 2 or not value.is_floating_point():
            return value
        scale = value.abs().amax(tuple(range(1, value.dim())), True) / (2 ** (bits - 1) - 1)
        return (value / scale).round().nan_to_num() * scale

    return rounded


@dataclass(frozen=True)
class _Noise:
    draft: Draft
    half: bool
    generator: torch.Generator
    is_random: bool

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
            return value * (1 + self._like(value) * policy.FP32_ERROR)
        if any(map(is_dq, node.users)):
            return value  # the scales of a weight
        rounded = value.half().to(value.dtype)
        if node.op == "placeholder":
            return rounded
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        size = rounded.abs().clamp_min(float(family_of(maker.target) in _APPROXIMATED))
        error = size.nan_to_num(0, 0) * self._like(value) * policy.FP16_ERROR
        noisy = (rounded + error).to(value.dtype)
        # Counts and masks are exact in any format.
        return torch.where((rounded == value) & (value == value.round()), rounded, noisy)

    def _codes(self, codes: Tensor, encoding: Encoding) -> Tensor:
        steps = policy.CODES_IN_16_BITS if encoding.is_wide else 1
        moved = codes.float() + (self._like(codes) * steps).round()
        return moved.clamp(encoding.quant_min, encoding.quant_max).to(codes.dtype)

    def _like(self, value: Tensor) -> Tensor:
        shape, generator = value.shape, self.generator
        return torch.rand(shape, generator=generator) * 2 - 1 if self.is_random else torch.zeros(())
