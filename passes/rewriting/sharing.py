"""Store equal constants once: twelve layers that make the same mask need one copy of it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import CONVOLUTIONS, family_of, op_name
from fxmend.passes.graph.qdq import is_qdq

# Below this many bytes a copy costs no more than its name.
_WORTH_SHARING = 1024


def share(draft: Draft, nodes: Iterable[Node]) -> None:
    """Give the readers of each of these constants an earlier one that has the same bits.

    A backend prepares a constant for its first reader, so the two must be read in the same ways.
    """
    for node in nodes:
        value = draft.stored.get(node)
        if value is None or node in draft.private or value.is_meta:
            continue
        if value.nbytes < _WORTH_SHARING or not (uses := _uses(node)):
            continue
        bits = bits_of(value).reshape(-1)
        glimpse = value.dtype, value.shape, *bits[:: len(bits) // 64 | 1].tolist()
        alike = draft.alike.setdefault(glimpse, [])
        alike[:] = [other for other in alike if other is not node and not other._erased]
        for other in alike:
            if _uses(other) == uses and torch.equal(bits_of(draft.stored[other]).reshape(-1), bits):
                node.replace_all_uses_with(other)
                draft.sweep([node])
                break
        else:
            alike.append(node)


def bits_of(value: Tensor) -> Tensor:
    """The tensor as integers, among which a NaN equals itself and the two zeros differ."""
    if value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return value.view(kinds[value.element_size()])


def _uses(constant: Node) -> set[Any] | None:
    """The ways in which a constant is read; None where a reader must have it to itself."""
    uses: set[Any] = set()
    paths: list[tuple[Node, str]] = [(constant, "")]
    for node, encoding in paths:
        for user in node.users:
            if is_qdq(user):
                paths.append((user, encoding + repr(user.args[1:])))
            elif _may_change_it(user):
                return None
            else:
                operands: list[Node] = []
                map_arg((user.args, user.kwargs), operands.append)
                marks = bool(Mark.CPU.of(user)), bool(Mark.FLOAT.of(user))
                uses.add((encoding, family_of(user.target), operands.index(node), marks))
    return uses


def _may_change_it(reader: Node) -> bool:
    """Passes fuse norms into filters in place, and the caller may write to an output."""
    is_weighted = family_of(reader.target) in CONVOLUTIONS or "norm" in op_name(reader)
    return is_weighted or reader.op == "output"
