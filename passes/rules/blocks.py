"""Weights that are quantized in blocks, as torchao's `quantize_` leaves them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.ops import Ops, ops
from fxmend.passes.rewriting.rewrite import Rewrite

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
        weight = ao.dequantize_affine(codes, list(block), scales, zeros, torch.int8, -8, 7)
        return _with_input_in_8_bits(x, weight, None) if dynamic else F.linear(x, weight)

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


class WeightsOnly(Rule):
    """XNNPACK takes torchao's quantized weights only beside dynamically quantized activations.

    Lowering ends in "Missing out variants". The fix keeps the weight's codes, and costs what 8-bit
    activations cost: about 40 dB for a layer.
    """

    code: str = "BLK004"
    ops: Ops = ops("linear")
    effect: Effect = Effect.CRASH
    scope: Scope = _XNNPACK
    remedy: str = "gives each row of its input 8 bits as the program runs"
    exact: bool = False
    witness = _witness((1, 32), dynamic=False)

    def check(self, call: Call) -> Violation | None:
        if _block_of(call) and call.producer().name != "dequantize_affine":
            return Violation("the weight is quantized in blocks, and the input is float")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return call.rewritten(_with_input_in_8_bits)


def _with_input_in_8_bits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    ao: Any = torch.ops.torchao
    rows, limits = [*[1] * (x.dim() - 1), x.shape[-1]], (torch.int8, -128, 127)
    chosen = ao.choose_qparams_affine(x, "ASYMMETRIC", rows, *limits, None, None, torch.int8)
    codes = ao.quantize_affine(x, rows, *chosen, *limits)
    return F.linear(ao.dequantize_affine(codes, rows, *chosen, *limits), weight, bias)


class BlocksWithoutDelegate(Rule):
    """torchao's quantized weights have no kernel on the CPU."""

    code: str = "BLK005"
    ops: Ops = ops("linear")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend="portable")
    help: str = "Lower for xnnpack. For this target, `fxmend lower` spells the quantization out."
    witness = _witness((1, 32))

    def check(self, call: Call) -> Violation | None:
        return Violation("the weight is quantized in blocks") if _block_of(call) else None


class Blocks(RuleSet):
    preconditions: tuple[Rule, ...] = (
        GroupSize(),
        GroupsAcrossRows(),
        BlocksOnOldChip(),
        WeightsOnly(),
        BlocksWithoutDelegate(),
    )
