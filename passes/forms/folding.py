"""Rewrites that compute constants ahead of time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from fxmend.passes.checking.call import Call
from fxmend.passes.graph.ops import BROADCASTS, FILLS, FILLS_LIKE
from fxmend.passes.graph.qdq import is_dq, is_q, operand_of
from fxmend.passes.graph.tensors import tensors_of
from fxmend.passes.rewriting.rewrite import SMALL_CONSTANT, Declined, Rewrite
from fxmend.passes.rewriting.sharing import bits_of

# Folding may not add more elements than this to the program, unless their sources have as many.
LARGEST_CONSTANT = 2**22


def is_compact(call: Call) -> bool:
    """Whether a constant is already in its smallest form: stored, or a broadcast of what is."""
    if call.is_stored or (is_dq(call.node) and call.at(operand_of(call.node)).is_stored):
        return True
    if is_dq(call.node) or is_q(call.node):
        return not call.producer().is_stored and is_compact(call.producer())
    is_large = isinstance(call.result, Tensor) and call.result.numel() > SMALL_CONSTANT
    spreads = call.op in FILLS | FILLS_LIKE or (call.op in BROADCASTS and call.producer().is_stored)
    return is_large and spreads


def fold(call: Call) -> Rewrite:
    """Store a constant node's value, and a large one without its repeats."""
    node = call.node
    if not isinstance(call.result, Tensor):
        return call.again()
    if is_compact(call):
        raise Declined("the constant is as small as it can be")
    if is_dq(node):
        node = operand_of(node)
    value = call.at(node).constant()
    compact = value if is_q(node) or value.numel() <= SMALL_CONSTANT else _without_repeats(value)
    if compact.numel() > max(LARGEST_CONSTANT, _elements_read(call, node)):
        raise Declined(f"the constant would have {compact.numel():,} elements")
    if compact is value:
        return Rewrite(torch.clone, node).at(node)
    return Rewrite(Tensor.expand, compact, list(value.shape)).at(node)


def _without_repeats(value: Tensor) -> Tensor:
    for dim, size in enumerate(value.shape):
        bits = bits_of(value)
        if size > 1 and torch.equal(bits, bits.narrow(dim, 0, 1).expand_as(bits)):
            value = value.narrow(dim, 0, 1)
    return value


def _elements_read(call: Call, node: Node) -> int:
    seen, pending = {node}, [node]
    for current in pending:
        pending += [a for a in current.all_input_nodes if a not in seen]
        seen.update(current.all_input_nodes)
    return sum(t.numel() for n in seen if n in call.draft.stored for t in tensors_of(n))


def with_stored_constants(call: Call) -> Rewrite:
    """The same call, with each constant operand stored."""
    constant = [call.at(operand).is_constant for operand in call.node.all_input_nodes]
    if not any(constant):
        raise Declined("it has no constant operand")
    return with_operands(call, torch.clone, constant)


def with_own_constants(call: Call) -> Rewrite:
    """The same call, with a stored copy of each constant operand that nothing else reads."""
    return with_stored_constants(call).unshared()


def with_operands(call: Call, change: Callable[[Tensor], Tensor], chosen: list[bool]) -> Rewrite:
    """The same call, with `change` applied to the chosen ones of its operands, at each use."""
    operands = call.node.all_input_nodes
    slots = map_arg((call.node.args, call.node.kwargs), lambda a: _Slot(operands.index(a)))
    return Rewrite(_call_changed, call.node.target, slots, change, chosen, operands)


class _Slot(int):
    """The place of an operand among a node's operands."""

    def __repr__(self) -> str:
        return f"slot{int(self)}"


def _call_changed(
    target: Any, slots: Any, change: Any, chosen: list[bool], operands: list[Any]
) -> Any:
    def fill(argument: Any) -> Any:
        if not isinstance(argument, _Slot):
            return argument
        return change(operands[argument]) if chosen[argument] else operands[argument]

    args, kwargs = map_aggregate(slots, fill)
    return target(*args, **kwargs)
