"""Inputs that the user may not mean to give: negative indices and large integers."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from fxmend.diagnostics.report import Assumption
from fxmend.lowering.scenarios.samples import GraphSession, Origin, Sample, is_answered
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.ops import CASTS, MOVES, family_of, ops
from fxmend.passes.graph.source import source_of
from fxmend.passes.graph.tensors import depends_on_data, tensors_of
from fxmend.passes.rules.float32.paths import upstream

_INDEXING = ops("index index_put index_select gather scatter index_copy index_add embedding")
_READ_NO_VALUES = ops("sym_size _assert_tensor_metadata")
# Odd, and just past the integers that fp16 and int32 hold.
_PAST_FP16, _PAST_INT32 = 2**12 + 1, 2**31 + 1


def integer_probes(draft: Draft, large: bool) -> Iterator[Sample]:
    """The example with negative indices and, with `large`, with large integers.

    One past int32 is not typical: only the CPU could take it, so no search tries to mend it.
    """
    example = draft.model.inputs or ()
    for place, node in enumerate(draft.inputs):
        seen = [inputs[place] for inputs in draft.model.given]
        if getattr(seen[0], "dtype", None) not in (torch.int32, torch.int64):
            continue
        values = torch.cat([tensor.flatten() for tensor in seen])
        if not len(values) or values.min() < 0:
            continue
        readers, name, most = readers_of_values(node), node.name, int(values.max())
        indexing = [reader for operand, reader in _uses(node) if _is_index(operand, reader)]
        variants = []
        if indexing:
            variants.append((-1 - seen[0], "negative", f"right for `{name}` >= 0", indexing, True))
        may_be_large = large and most > 1 and len(indexing) < len(readers)
        may_be_large = may_be_large and node not in draft.analysis(_behind_sizes)
        for limit in (_PAST_FP16, _PAST_INT32) if may_be_large else ():
            if most < limit < torch.iinfo(values.dtype).max - most:
                text = f"right for `{name}` up to {most:,}, as in the samples; not at {limit:,}"
                variants.append((seen[0] + limit, "large", text, readers, limit < _PAST_INT32))
        for value, kind, text, at, typical in variants:
            inputs = (*example[:place], value, *example[place + 1 :])
            if is_answered(GraphSession(draft), inputs):
                yield Sample(
                    inputs,
                    f"{kind} values of `{name}`",
                    Origin.VALUES,
                    typical,
                    fresh=True,
                    assumption=Assumption(text=text, source=source_of(at[0]), tensor=name),
                )


def _behind_sizes(draft: Draft) -> set[Node]:
    """What a size is computed from. A large value there would fill the memory."""
    sized = (node for node in draft.operations if depends_on_data(node.meta.get("val")))
    numbers = (a for node in sized for a in node.all_input_nodes if not tensors_of(a))
    return upstream(numbers, lambda _: True)


def assumed(node: Node, text: str) -> Assumption:
    """An assumption at the line of `node`, or of the first reader of an input."""
    shown = node if node.op == "call_function" else next(iter(readers_of_values(node)), node)
    return Assumption(text=text, source=source_of(shown), tensor=node.name)


def readers_of_values(node: Node) -> list[Node]:
    return [reader for _, reader in _uses(node)]


def _is_index(operand: Node, reader: Node) -> bool:
    return family_of(reader.target) in _INDEXING and operand is not reader.args[0]


def _uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each node that reads its values, through copies and casts, with the operand that it reads."""
    pending = [(node, user) for user in node.users]
    for operand, user in pending:
        op = family_of(user.target)
        if op in MOVES | CASTS | {operator.getitem} and user.args[0] is operand:
            pending += [(user, further) for further in user.users]
        elif user.op == "call_function" and op not in _READ_NO_VALUES:
            yield operand, user
