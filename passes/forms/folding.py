"""Rewrites that compute constants ahead of time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from fxmend.passes.checking.call import Call
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.ops import BROADCASTS, FILLS, FILLS_LIKE
from fxmend.passes.graph.qdq import is_dq, is_q, operand_of, readers_of
from fxmend.passes.graph.tensors import bytes_of, tensors_in, tensors_of
from fxmend.passes.rewriting.rewrite import SMALL_CONSTANT, Declined, Rewrite
from fxmend.passes.rewriting.sharing import bits_of

# The floats that one folded constant may have, unless its sources have as many.
LARGEST_CONSTANT = 2**22
# The bytes by which folding that merely tidies may make the whole program larger.
MOST_GROWTH = 2**25
# A constant this many times too large is not even computed to look for repeats in it.
_WORTH_A_LOOK = 16


def is_compact(call: Call) -> bool:
    """Whether a constant is already in its smallest form: stored, or a broadcast of what is."""
    if call.is_stored or (is_dq(call.node) and call.at(operand_of(call.node)).is_stored):
        return True
    if is_dq(call.node) or is_q(call.node):
        return not call.producer().is_stored and is_compact(call.producer())
    is_large = isinstance(call.result, Tensor) and call.result.numel() > SMALL_CONSTANT
    spreads = call.op in FILLS | FILLS_LIKE or (call.op in BROADCASTS and call.producer().is_stored)
    return is_large and spreads


def fold(call: Call, thrifty: bool = False) -> Rewrite:
    """Store a constant node's value, and a large one without its repeats.

    `thrifty` is for a node that could stay as it is.
    """
    if not isinstance(call.result, Tensor):
        return call.again()
    if is_compact(call):
        raise Declined("the constant is as small as it can be")
    node = operand_of(call.node) if is_dq(call.node) else _smallest_ahead(call)
    read = _elements_read(call, node)
    _check_size(node.meta["val"], read, _WORTH_A_LOOK * LARGEST_CONSTANT)
    value = call.at(node).constant()
    compact = value if is_q(node) or value.numel() <= SMALL_CONSTANT else _without_repeats(value)
    # A node that cannot stay may take as many bytes in narrower elements.
    _check_size(compact, read, LARGEST_CONSTANT * (1 if thrifty else max(1, 4 // value.itemsize)))
    if thrifty and compact.numel() > max(read, SMALL_CONSTANT):
        _check_growth(call.draft, compact)
    if compact is value:
        return Rewrite(torch.clone, node).at(node)
    return Rewrite(Tensor.expand, compact, list(value.shape)).at(node)


def _smallest_ahead(call: Call) -> Node:
    """The node, or if it is too large a constant that is made of it alone, as a mask is of ones."""
    node = call.node
    while bytes_of(node) > 4 * LARGEST_CONSTANT and len(readers := readers_of(node)) == 1:
        if not call.at(readers[0]).is_constant or not isinstance(readers[0].meta["val"], Tensor):
            break
        node = readers[0]
    return min(call.node, node, key=bytes_of)


def _check_size(value: Tensor, read: int, most: int) -> None:
    if value.numel() > max(read, most):
        raise Declined(f"the constant would have {value.numel():,} elements")


def _check_growth(draft: Draft, value: Tensor) -> None:
    stored, program = tensors_in(list(draft.stored.values())), draft.model.program
    given = tensors_in([dict(program.state_dict), dict(program.constants)])
    growth = sum(t.nbytes for t in (*stored, value)) - sum(t.nbytes for t in given)
    alike = (t for t in stored if (t.dtype, t.shape) == (value.dtype, value.shape))
    if growth > MOST_GROWTH and not any(torch.equal(bits_of(t), bits_of(value)) for t in alike):
        raise Declined(f"folded constants would add {growth / 2**20:.0f} MB to the program")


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
