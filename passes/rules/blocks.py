"""Weights that are quantized in blocks, as torchao's `quantize_` leaves them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import Pass
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.ops import Ops, ops

_XNNPACK = Scope(backend="xnnpack")
_GROUP, _FIRST_HTP = 32, 69


def _block_of(call: Call) -> tuple[int, int] | None:
    """The rows and columns that share a scale, in the weight of a linear layer."""
    weight = call.producer("weight")
    if weight.name != "dequantize_affine" or weight.result.dim() != 2:
        return None
    return tuple(weight.block_size)


def _witness(block: tuple[int, int], dynamic: bool = True, target: str | None = None) -> Witness:
    shape = 64 // block[0], 64 // block[1]

    def linear(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        ao: Any = torch.ops.torchao
        if dynamic:
            limits = torch.int8, -128, 127
            chosen = ao.choose_qparams_affine(
                x, "ASYMMETRIC", [1, 64], *limits, None, None, torch.int8
            )
            x = ao.dequantize_affine(
                ao.quantize_affine(x, [1, 64], *chosen, *limits), [1, 64], *chosen, *limits
            )
        return F.linear(
            x, ao.dequantize_affine(codes, list(block), scales, zeros, torch.int8, -8, 7)
        )

    def codes() -> Tensor:
        import torchao.quantization  # noqa: F401  (registers the operators)

        return torch.randint(-8, 8, (64, 64), dtype=torch.int8)

    return Witness(
        linear,
        (2, 64),
        target=target,
        codes=codes,
        scales=lambda: torch.rand(shape) + 0.5,
        zeros=lambda: torch.zeros(shape, dtype=torch.int8),
    )


class GroupSize(Rule):
    """XNNPACK's kernels take groups of a multiple of 32 weights, and its partitioner does not ask.

    Lowering ends in "Delegation to XNNPACK requires group_size to be a multiple of 32".
    """

    code: str = "BLK001"
    ops: Ops = ops("linear")
    effect: Effect = Effect.CRASH
    scope: Scope = _XNNPACK
    help: str = "Quantize in groups of 32, 64 or 128, or give `fxmend lower` the float model."
    witness = _witness((1, 16))

    def check(self, call: Call) -> Violation | None:
        block = _block_of(call)
        if block and block[0] == 1 and block[1] % _GROUP and block[1] < call.weight.shape[1]:
            return Violation(f"the weight is quantized in groups of {block[1]}")
        return None


class GroupsAcrossRows(Rule):
    """XNNPACK takes a scale only for weights of one row, which lie along the input's features."""

    code: str = "BLK002"
    ops: Ops = ops("linear")
    effect: Effect = Effect.CRASH
    scope: Scope = _XNNPACK
    help: str = "Quantize along the last axis, or give `fxmend lower` the float model."
    witness = _witness((32, 1))

    def check(self, call: Call) -> Violation | None:
        if (block := _block_of(call)) and block[0] > 1:
            return Violation(f"the weight is quantized in blocks of {block[0]} by {block[1]}")
        return None


class BlocksOnOldChip(Rule):
    """QNN has weights in blocks from HTP v69 on. On an older chip, lowering ends at the first."""

    code: str = "BLK003"
    ops: Ops = ops("linear")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    help: str = "Quantize by channel, as `fxmend lower` does with the float model for this chip."
    witness = _witness((1, 32), dynamic=False, target="qnn:QCM6490:16a4w")

    def check(self, call: Call) -> Violation | None:
        block, chip = _block_of(call), call.target.chip
        if block and chip and chip.htp < _FIRST_HTP and block[1] < call.weight.shape[1]:
            return Violation(f"the weight is in blocks, and {call.target.soc} is HTP v{chip.htp}")
        return None


class Blocks(Pass):
    preconditions: tuple[Rule, ...] = (GroupSize(), GroupsAcrossRows(), BlocksOnOldChip())
