"""Spellings that no rule asks for, and that the recovery loop tries on a node at fault."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.passes.checking.call import Call
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten, family_of
from fxmend.passes.graph.tensors import per_axis
from fxmend.passes.rewriting.rewrite import Declined, Rewrite


def is_coarse(call: Call) -> bool:
    """HTP's fp16 sigmoid is coarse: its output moves in steps of 1/2048, and is zero below -9."""
    is_half = call.target.backend == "qnn" and not call.target.quantized and not call.is_quantized
    return is_half and call.op in (aten.sigmoid, aten.silu) and not Mark.CPU.of(call.node)


def by_exponentials(call: Call) -> Rewrite:
    """Compute a sigmoid or SiLU from `exp`, which HTP computes precisely."""
    return Rewrite(_by_exponentials, call.op is aten.silu, call["input"])


def _by_exponentials(is_gate: bool, x: Tensor) -> Tensor:
    sigmoid = x.clamp(max=0).exp() / ((x.abs() * -1).exp() + 1)
    return x * sigmoid if is_gate else sigmoid


def patches_by_matmul(call: Call) -> Rewrite:
    kernel = tuple(call.weight.shape[2:])
    tiles = per_axis(call.stride, 2) == kernel and kernel != (1, 1) and call.input.dim() == 4
    plain = not any(call.padding) and set(call.dilation) == {1} and call.groups == 1
    if family_of(call.node.target) is not aten.conv2d or not (tiles and plain):
        raise Declined("its windows do not tile the image")
    return Rewrite(_patches_by_matmul, call["input"], call["weight"], call["bias"])


def _patches_by_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    batch, channels, height, width = x.shape
    kh, kw = weight.shape[2:]
    rows, columns = height // kh, width // kw
    if (height % kh, width % kw) != (0, 0):
        x = x[:, :, : rows * kh, : columns * kw]
    strips = x.permute(0, 2, 3, 1).reshape(batch * rows, kh, columns, kw * channels)
    patches = strips.transpose(1, 2).reshape(batch * rows * columns, -1)
    own_bias = None if bias is None else torch.clone(bias)
    embedded = F.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), own_bias)
    return embedded.reshape(batch, rows, columns, -1).permute(0, 3, 1, 2)
