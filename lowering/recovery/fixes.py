"""What can be done about a node that is at fault, least loss first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import Rule
from fxmend.passes.forms.decompose import decomposition
from fxmend.passes.forms.folding import fold, with_own_constants
from fxmend.passes.forms.low_rank import lowered_rank
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten, family_of
from fxmend.passes.graph.tensors import per_axis, rank_of
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rewriting.splice import apply


@dataclass(frozen=True)
class Fix:
    """A rewrite, a mark, or a rewrite whose nodes all get the mark."""

    description: str
    rewrite: Callable[[Call], Rewrite] | None = None
    mark: Mark | None = None

    def apply(self, call: Call, reason: str) -> None:
        nodes = [call.node]
        if self.mark:
            self.mark.set(call.node, reason)
        if self.rewrite:
            rewrite = self.rewrite(call)
            before = call.node.target, len(call.node.all_input_nodes)
            nodes = apply(call.draft, call.node, rewrite)
            if [(n.target, len(n.all_input_nodes)) for n in nodes] == [before]:
                raise Declined("it changes nothing")
            if any(getattr(node.target, "namespace", "") == "prims" for node in nodes):
                raise Declined("its decomposition is not in ATen")


def forms(call: Call, rules: Sequence[Rule]) -> Iterator[Fix]:
    """Other ways to say the same, which may stay on the accelerator."""
    if call.is_constant:
        yield Fix("computes it ahead of time", fold)
        return
    shared = any(p.is_constant and (not p.is_stored or len(p.users) > 1) for p in call.producers)
    if shared:
        yield Fix("gives it stored constants of its own", with_own_constants)
    if is_coarse(call):
        yield FINER
    # A rule's fix is right for its operator, whether or not its check saw this fault.
    for rule in rules:
        if rule.exact and rule.has_fix and call.op in rule.ops:
            yield Fix(rule.remedy, rule.rewrite)
    if rank_of(call.node) > 4:
        yield Fix("merges its axes", lowered_rank)
    if call.op is aten.conv2d:
        yield Fix("computes the patch convolution by a reshape and a matmul", patches_by_matmul)
    yield Fix("decomposes it", _deep)


def is_coarse(call: Call) -> bool:
    """HTP's fp16 sigmoid moves in steps of 1/2048, and is zero below -9. Its exp is precise."""
    is_half = call.target.backend == "qnn" and not call.target.quantized and not call.is_quantized
    return is_half and call.op in (aten.sigmoid, aten.silu) and not Mark.CPU.of(call.node)


def _by_exponentials(is_gate: bool, x: Tensor) -> Tensor:
    sigmoid = x.clamp(max=0).exp() / ((x.abs() * -1).exp() + 1)
    return x * sigmoid if is_gate else sigmoid


FINER = Fix(
    "computes it from exponentials",
    lambda call: Rewrite(_by_exponentials, call.op is aten.silu, call["input"]),
)


def last_resorts(mark: Mark) -> list[Fix]:
    if mark is Mark.FLOAT:
        return [Fix("keeps it in float", mark=mark)]
    return [
        Fix("runs it on the CPU", mark=mark),
        Fix("runs it on the CPU, decomposed", _deep, mark),
    ]


def _deep(call: Call) -> Rewrite:
    return decomposition(call, deep=True)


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
