"""Caches that the delegate keeps. They start as any memory, so a flag masks the first call."""

from __future__ import annotations

import dataclasses

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node

from fxmend.passes.graph.draft import Draft, state_of
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten, family_of, ops
from fxmend.passes.graph.qdq import behind_qdq, is_quantized, readers_of
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rewriting.splice import editing


def with_caches_inside(draft: Draft) -> tuple[Draft, tuple[str, ...]]:
    names = tuple(name for name, node in state_of(draft).items() if _update_of(node))
    if not names:
        return draft, ()
    draft, flags = draft.fork(), dict[int, Node]()
    with editing(draft):
        for name, cache in state_of(draft).items():
            if name not in names or not (update := _update_of(cache)):
                continue
            first = draft.stored[cache]
            if first.dim() not in flags:
                flags[first.dim()] = _flag(draft, update, first.dim())
            start = draft.store(first if first.any() else first.new_zeros([1] * first.dim()))
            with draft.graph.inserting_before(update):
                known = draft.add(
                    update, aten.where.self, flags[first.dim()], start, update.args[0]
                )
            update.update_arg(0, known)
            draft.unencoded += [start, known] if draft.analysis(is_quantized) else []
            draft.edits += 1
    return draft, names


def _update_of(buffer: Node) -> Node | None:
    """The one node that reads the buffer, if it only replaces rows and is what is written back.

    The delegate's input and output are one memory, which is safe only where no value moves.
    """
    writes = [user for user in buffer.users if user.target is aten.copy_.default]
    readers = [reader for reader in readers_of(buffer) if reader not in writes]
    if len(writes) != 1 or readers != [behind_qdq(writes[0].all_input_nodes[-1])]:
        return None
    update = readers[0]
    is_rows = family_of(update.target) in ops("index_put index_copy") and is_float(update)
    is_own = is_rows and behind_qdq(update.all_input_nodes[0]) is buffer
    return update if is_own and not Mark.CPU.of(update) else None


def _flag(draft: Draft, like: Node, rank: int) -> Node:
    """A buffer on the CPU that is true in the first call alone."""
    flag = draft.store(torch.ones([1] * rank, dtype=torch.bool))
    draft.specs[flag] = dataclasses.replace(
        draft.specs[flag], kind=InputKind.BUFFER, persistent=False
    )
    later = draft.store(torch.zeros([1] * rank, dtype=torch.bool))
    with draft.graph.inserting_before(draft.output):
        Mark.CPU.set(draft.add(like, aten.copy_.default, flag, later), "it marks the first call")
    draft.private.add(flag)
    draft.forget()
    return flag
