"""Rewrites that compute constants ahead of time."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fxmend.passes.call import Call
from fxmend.passes.evaluate import constants
from fxmend.passes.qdq import behind_qdq, is_dq, is_q, operand_of
from fxmend.passes.rewrite import SMALL_CONSTANT, Declined, Rewrite
from fxmend.passes.tensors import tensors_of

# Folding may not add more elements than this to the program, unless their sources have as many.
LARGEST_CONSTANT = 2**22


def fold_forward(call: Call) -> Rewrite:
    """Store the last tensor that is still constant downstream of a constant node.

    Other branches are folded when the rule is checked again.
    """
    constant, last = call.analysis(constants), call.node
    while later := next((user for user in last.users if user in constant and user.users), None):
        last = later
    if is_dq(last) and is_q(operand_of(last)):
        last = operand_of(last)
    value = call.at(last).constant()
    if value.numel() <= SMALL_CONSTANT or is_q(last) or _is_read_as_weight(last):
        return Rewrite(torch.clone, last).at(last)
    compact = _without_repeats(value)
    if compact.numel() > max(LARGEST_CONSTANT, _elements_read(call, last)):
        raise Declined(f"the constant would have {compact.numel():,} elements")
    if compact.numel() == value.numel():
        return Rewrite(torch.clone, last).at(last)
    if last.target is torch.ops.aten.expand.default and call.at(last).producer().is_stored:
        raise Declined("the constant is as small as it can be")
    return Rewrite(Tensor.expand, compact, list(value.shape)).at(last)


def _is_read_as_weight(node: Node) -> bool:
    return any(node in user.args[1:2] and "conv" in str(user.target) for user in node.users)


def _without_repeats(value: Tensor) -> Tensor:
    for dim in range(value.dim()):
        first = value.narrow(dim, 0, 1)
        if bool((value == first).all()):
            value = first
    return value


def _elements_read(call: Call, node: Node) -> int:
    seen, pending = {node}, [node]
    for current in pending:
        pending += [a for a in current.all_input_nodes if a not in seen]
        seen.update(current.all_input_nodes)
    return sum(t.numel() for n in seen if n in call.draft.stored for t in tensors_of(n))


def with_own_constants(call: Call, *names: str) -> Rewrite:
    """The same call, with a stored copy of each named constant operand; of all, if none is named."""
    chosen = [call[name] for name in names] or call.node.all_input_nodes
    copied = [a for a in chosen if a is not None and call.at(a).is_constant]
    if not copied:
        raise Declined("it has no constant operand")
    if call.op is operator.getitem:
        return fold_forward(call)
    operands = call.node.all_input_nodes
    slots = map_arg((call.node.args, call.node.kwargs), lambda a: _Slot(operands.index(a)))
    return Rewrite(_call_with_copies, call.node.target, slots, [a in copied for a in operands], operands)


class _Slot(int):
    """The place of an operand among a node's operands."""

    def __repr__(self) -> str:
        return f"slot{int(self)}"


def _call_with_copies(target: Any, slots: Any, copy: list[bool], operands: list[Any]) -> Any:
    def fill(argument: Any) -> Any:
        if not isinstance(argument, _Slot):
            return argument
        return operands[argument].clone() if copy[argument] else operands[argument]

    args, kwargs = torch.fx.node.map_aggregate(slots, fill)  # type: ignore[misc]
    return target(*args, **kwargs)


def is_computed_constant(call: Call, operand: Node) -> bool:
    source = call.at(behind_qdq(operand))
    return source.is_constant and not source.is_stored
