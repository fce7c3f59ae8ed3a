"""Frames of bytes that are permuted, cropped or reordered before they become floats."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.evaluate import compute, constants, value_of
from fxmend.passes.graph.ops import CASTS, MOVES, PERMUTES, Ops, aten, family_of, op_name, ops
from fxmend.passes.graph.tensors import is_float, tensors_of
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

_REARRANGES = MOVES | ops("cat stack index roll rot90 pad constant_pad_nd") | {operator.getitem}
_NARROW = (torch.uint8, torch.int8, torch.int16)


class BytesMovedBeforeCast(Rule):
    """QNN has no transpose of bytes, so a frame that is permuted before its cast starts on the CPU.

    A stack of bytes ends the lowering. The fix is for all that only moves the bytes, as a crop or
    a new order of the channels does.
    """

    code: str = "CAS012"
    ops: Ops = CASTS | ops("add sub rsub mul div")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "casts the frame first"
    comes_first: bool = True
    witness = Witness(
        lambda frame: frame.permute(0, 3, 1, 2).float() / 255,
        lambda: torch.randint(256, (1, 4, 6, 3)).byte(),
        target="qnn:SM8650:8a8w",
    )

    def check(self, call: Call) -> Violation | None:
        if not (moves := moves_before(call)):
            return None
        worst = max(moves, key=lambda node: (node.target is aten.stack.default, _is_refused(node)))
        message = f"{op_name(worst)} moves bytes that become floats only later"
        if not _is_refused(worst):
            return Violation.precaution(message, Feature.TIDYING)
        return Violation(message, Effect.CRASH if worst.target is aten.stack.default else None)

    def rewrite(self, call: Call) -> Rewrite:
        if not (moves := moves_before(call)):
            raise Declined("no bytes are moved before it")
        region = [call.node, *moves]
        operands = (operand for node in region for operand in node.all_input_nodes)
        outside = list(dict.fromkeys(operand for operand in operands if operand not in region))
        return Rewrite(_CastFirst(call.node, outside), outside)


def _is_refused(node: Node) -> bool:
    return family_of(node.target) in PERMUTES | {aten.index, aten.stack}


def _is_narrow(node: Node) -> bool:
    return any(tensor.dtype in _NARROW for tensor in tensors_of(node))


def moves_before(call: Call) -> list[Node]:
    """The nodes that rearrange narrow integers on their way into this float result."""
    found = [call.node] if is_float(call.node) and not call.is_constant else []
    for node in found:
        found += [
            operand
            for operand in node.all_input_nodes
            if _is_narrow(operand) and family_of(operand.target) in _REARRANGES
            if operand not in found and operand not in call.analysis(constants)
        ]
    return found[1:]


class _CastFirst:
    def __init__(self, last: Node, outside: list[Node]) -> None:
        self.last, self.outside = last, outside

    def __call__(self, operands: list[Any]) -> Tensor:
        dtype = self.last.meta["val"].dtype
        known = {
            node: value.to(dtype) if _is_narrow(node) else value
            for node, value in zip(self.outside, operands, strict=True)
        }
        last = self.last.all_input_nodes[0] if family_of(self.last.target) in CASTS else self.last
        return value_of(last, known, compute, lambda node: node.all_input_nodes)
