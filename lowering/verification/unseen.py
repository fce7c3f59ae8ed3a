"""What the user's samples do not show: padding, negative indices and large integers."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics.report import Assumption
from fxmend.lowering.verification.samples import Sample, has_state
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import Runner
from fxmend.passes.graph.ops import CASTS, MOVES, aten, family_of, ops
from fxmend.passes.graph.source import source_of
from fxmend.passes.graph.tensors import tensors_in

_MASKING = ops("rsub eq ne logical_not bitwise_not masked_fill where scaled_dot_product_attention")
_INDEXING = ops("index index_put index_select gather scatter index_copy index_add embedding")
_READ_NO_VALUES = ops("sym_size _assert_tensor_metadata")
# Odd, and just past the integers that fp16 and int32 hold.
_PAST_LIMITS = (2**12 + 1, 2**31 + 1)
_UNMASKED_SHARES = (1 / 2, 1 / 16, 3 / 4, 1 / 4, 1 / 8)


def padded_inputs(draft: Draft) -> tuple[tuple[Any, ...], ...]:
    """Some of the samples, with the end masked out of each mask that never masks anything."""
    samples, masks = draft.model.calibration or draft.model.given, _blank_masks(draft)
    if not masks:
        return ()

    def padded(mask: Tensor, share: float) -> Tensor:
        mask = mask.clone()
        size = mask.shape[-1]
        mask[..., max(min(2, size - 1), int(size * share)) :] = not mask.any()
        return mask

    made = tuple(
        tuple(
            padded(value, share) if node in masks else value
            for node, value in zip(draft.inputs, samples[number % len(samples)], strict=True)
        )
        for number, share in enumerate(_UNMASKED_SHARES)
    )
    before = samples if has_state(draft) else ()
    return made if _runs(draft, *before, *made) else ()


def padded_samples(draft: Draft) -> list[Sample]:
    if not draft.model.padded:
        return []
    mask = _blank_masks(draft)[0]
    assumption = assumed(mask, f"right for a `{mask.name}` that masks nothing, as in each sample")
    name = f"a sample with `{mask.name}` partly masked"
    return [Sample(inputs, name, probes=assumption) for inputs in draft.model.padded]


def integer_probes(draft: Draft, large: bool) -> Iterator[Sample]:
    """The example with negative indices and, with `large`, with large integers."""
    example = draft.model.inputs or ()
    for place, node in enumerate(draft.inputs):
        seen = [inputs[place] for inputs in draft.model.given]
        if getattr(seen[0], "dtype", None) not in (torch.int32, torch.int64):
            continue
        values = torch.cat([tensor.flatten() for tensor in seen])
        if not len(values) or values.min() < 0:
            continue
        readers, name, most = _readers(node), node.name, int(values.max())
        indexing = [reader for operand, reader in _uses(node) if _is_index(operand, reader)]
        variants = (
            [(-1 - seen[0], "negative", f"right for `{name}` >= 0", indexing)] if indexing else []
        )
        for limit in _PAST_LIMITS if large and most > 1 and len(indexing) < len(readers) else ():
            if most < limit < torch.iinfo(values.dtype).max - most:
                text = f"right for `{name}` up to {most:,}, as in the samples; not at {limit:,}"
                variants.append((seen[0] + limit, "large", text, readers))
        for value, kind, text, at in variants:
            inputs = (*example[:place], value, *example[place + 1 :])
            if _runs(draft, inputs):
                assumption = Assumption(text=text, source=source_of(at[0]), tensor=name)
                yield Sample(inputs, f"{kind} values of `{name}`", fresh=True, probes=assumption)


def assumed(node: Node, text: str) -> Assumption:
    """At the line of `node`, or of the first reader of an input."""
    shown = node if node.op == "call_function" else next(iter(_readers(node)), node)
    return Assumption(text=text, source=source_of(shown), tensor=node.name)


def _blank_masks(draft: Draft) -> list[Node]:
    """The inputs that are used as masks, and are all ones or all false in each of the samples."""
    found = []
    for place, node in enumerate(draft.inputs):
        seen = [inputs[place] for inputs in draft.model.given]
        if not seen or not all(isinstance(v, Tensor) and v.dim() and v.shape[-1] > 1 for v in seen):
            continue
        is_bool = seen[0].dtype is torch.bool
        if not (all((v == 1).all() for v in seen) or (is_bool and not any(v.any() for v in seen))):
            continue
        if is_bool or "mask" in node.name or any(map(_masks, _readers(node))):
            found.append(node)
    return found


def _masks(reader: Node) -> bool:
    is_less_one = family_of(reader.target) is aten.sub and reader.args[1] == 1
    return bool(is_less_one) or family_of(reader.target) in _MASKING


def _is_index(operand: Node, reader: Node) -> bool:
    return family_of(reader.target) in _INDEXING and operand is not reader.args[0]


def _readers(node: Node) -> list[Node]:
    return [reader for _, reader in _uses(node)]


def _uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each node that reads its values, through copies and casts, with the operand that it reads."""
    pending = [(node, user) for user in node.users]
    for operand, user in pending:
        op = family_of(user.target)
        if op in MOVES | CASTS | {operator.getitem} and user.args[0] is operand:
            pending += [(user, further) for further in user.users]
        elif user.op == "call_function" and op not in _READ_NO_VALUES:
            yield operand, user


def _runs(draft: Draft, *calls: tuple[Any, ...]) -> bool:
    """Whether the model has an answer to these inputs."""
    runner = Runner(draft)
    try:
        return not any(t.isnan().any() for inputs in calls for t in tensors_in(runner(inputs)))
    except Exception:
        return False
