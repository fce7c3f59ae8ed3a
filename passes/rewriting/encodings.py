"""Give the tensors that rewrites added to a quantized graph their quantization parameters."""

from __future__ import annotations

import dataclasses
import operator
from collections import Counter

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.evaluate import finite_range, sample_values
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import CONVOLUTIONS, MOVES, PERMUTES, RESHAPES, aten, family_of, ops
from fxmend.passes.graph.qdq import Encoding, is_dq, is_q, is_qdq, operand_of
from fxmend.passes.graph.tensors import is_float

_KEEP_ENCODING = MOVES | ops("constant_pad_nd pad max_pool2d") | {operator.getitem}
_TAKE_NUMBERS = ops("add sub rsub mul div eq ne lt le gt ge where masked_fill")
_PATCHES = ops("index_put index_copy slice_scatter select_scatter")
_WEIGHTED = CONVOLUTIONS | {aten.linear}
_INT32 = torch.iinfo(torch.int32)
# Stands for minus or plus infinity in a constant, as in the backend's own quantizer.
_HUGE = 255.0


def encode_new_tensors(draft: Draft) -> None:
    """Put a q/dq pair after each of `draft.unencoded`, calibrating only where none is implied."""
    for node in [node for node in draft.unencoded if not node._erased]:
        _store_numbers(draft, node)
    pending = {n for n in draft.unencoded if not n._erased and is_float(n) and _is_read_as_float(n)}
    draft.unencoded.clear()
    if not pending:
        return
    order = [node for node in draft.graph.nodes if node in pending]
    fixed = draft.stored.keys() - written_placeholders(draft)
    activations = [node for node in order if node not in fixed]
    codes = _usual_codes(draft)
    chosen: dict[Node, Encoding] = {}

    def inherit() -> None:
        for node in activations:
            if node not in chosen and (encoding := _of_operand(node, chosen)):
                chosen[node] = encoding

    inherit()
    for node in reversed(activations):
        if node not in chosen and (encoding := _of_reader(node, chosen)):
            chosen[node] = encoding
    if unknown := [node for node in activations if node not in chosen]:
        values = sample_values(draft, unknown)
        for node in unknown:
            chosen[node] = _of_operand(node, chosen) or codes.fitted(*finite_range(values[node]))
    for node in activations:
        _insert_pair(draft, node, chosen[node])
    # A bias takes its scale from the input and the weight, so it comes last.
    uses = [(user, node) for node in order if node in fixed for user in node.users]
    for user, node in sorted(uses, key=lambda use: _role(*use) == "bias"):
        _store_as_codes(draft, user, node, codes)


def numbers_among_operands(node: Node) -> list[int]:
    """Where a float operator takes a number that the backend will make a tensor of."""
    if family_of(node.target) not in _TAKE_NUMBERS or "rounding_mode" in node.kwargs:
        return []
    if not any(map(is_float, (node, *node.all_input_nodes))):
        return []
    last = 3 if family_of(node.target) in (aten.where, aten.masked_fill) else 2
    return [place for place, a in enumerate(node.args[:last]) if isinstance(a, int | float)]


def _store_numbers(draft: Draft, node: Node) -> None:
    for place in numbers_among_operands(node):
        constant = draft.store(torch.tensor(node.args[place], dtype=torch.float32))
        node.update_arg(place, constant)
        family = family_of(node.target)
        node.target = aten.where.self if family is aten.where else family.Tensor
        draft.unencoded.append(constant)


def _float_readers(node: Node) -> list[Node]:
    """Those that need the tensor quantized. A buffer that is written back to must stay itself."""
    readers = (user for user in node.users if not is_q(user) and not Mark.FLOAT.of(user))
    return [r for r in readers if r.target is not aten.copy_.default or r.args[0] is not node]


def _is_read_as_float(node: Node) -> bool:
    return not is_qdq(node) and bool(_float_readers(node))


def _usual_codes(draft: Draft) -> Encoding:
    encodings = [Encoding.of(node) for node in draft.operations if is_q(node) or is_dq(node)]
    of_activations = [Encoding.of(node) for node in draft.operations if is_q(node)]
    kinds = Counter((e.quant_min, e.quant_max, e.dtype) for e in of_activations or encodings)
    return Encoding(1.0, 0, *max(kinds, key=kinds.__getitem__, default=(0, 255, torch.uint8)))


def _of_operand(node: Node, chosen: dict[Node, Encoding]) -> Encoding | None:
    while node.op == "call_function" and family_of(node.target) in _KEEP_ENCODING:
        if family_of(node.target) in ops("pad constant_pad_nd") and _pad_value(node):
            return None
        node = operand_of(node)
        if node in chosen:
            return chosen[node]
        if is_dq(node):
            return Encoding.of(node) if Encoding.of(node).is_plain else None
    return None


def _pad_value(node: Node) -> float:
    return next((a for a in node.args[2:] if isinstance(a, int | float)), 0)


def _of_reader(node: Node, chosen: dict[Node, Encoding]) -> Encoding | None:
    """A tensor that is only reshaped, permuted or patched into another one has the same values."""
    for user in node.users:
        if is_q(user) and Encoding.of(user).is_plain:
            return Encoding.of(user)
        is_patched = family_of(user.target) in _PATCHES and user.args[0] is node
        if is_patched or family_of(user.target) in RESHAPES | PERMUTES:
            quantizers = [Encoding.of(q) for q in user.users if is_q(q)]
            if encoding := chosen.get(user) or next((e for e in quantizers if e.is_plain), None):
                return encoding
    return None


def _insert_pair(draft: Draft, node: Node, encoding: Encoding) -> None:
    readers = _float_readers(node)
    quantize, dequantize = encoding.operators
    position = node.next
    while position.op == "placeholder":
        position = position.next
    like = readers[0] if node.op == "placeholder" else node
    with draft.graph.inserting_before(position):
        codes = draft.add(like, quantize, node, *encoding.arguments)
        restored = draft.add(like, dequantize, codes, *encoding.arguments)
    for reader in readers:
        reader.replace_input_with(node, restored)


def _role(user: Node, constant: Node) -> str:
    if user.op == "call_function" and family_of(user.target) in _WEIGHTED:
        return ("input", "weight", "bias")[user.args.index(constant)]
    if family_of(user.target) in ops("layer_norm group_norm") and constant in user.args[3:4]:
        return "offset"
    return "input"


def _store_as_codes(draft: Draft, user: Node, constant: Node, codes: Encoding) -> None:
    if is_q(user) or user.op == "output" or Mark.FLOAT.of(user):
        return
    value = draft.stored[constant].detach().float()
    limit = torch.finfo(torch.float16).max
    value = torch.where(value.abs() >= limit, value.sign() * _HUGE, value)
    encoding = _constant_encoding(draft, user, _role(user, constant), value, codes)
    quantize, dequantize = encoding.operators
    stored = [draft.store(a) if isinstance(a, Tensor) else a for a in encoding.arguments]
    with draft.graph.inserting_before(user):
        restored = draft.add(
            user, dequantize, draft.store(quantize(value, *encoding.arguments)), *stored
        )
    user.replace_input_with(constant, restored)
    draft.sweep([constant])


def _constant_encoding(
    draft: Draft, user: Node, role: str, value: Tensor, codes: Encoding
) -> Encoding:
    if role == "weight":
        weight = Encoding(value.abs().max().item() / 127 or 1.0, 0, -127, 127, torch.int8)
        if family_of(user.target) in ops("conv1d conv2d conv3d"):
            return _per_channel(weight, value.flatten(1).abs().amax(1).clamp_min(1e-8) / 127)
        return weight
    if role in ("bias", "offset"):
        wide = Encoding(
            value.abs().max().item() / 2**24 or 1.0, 0, _INT32.min, _INT32.max, torch.int32
        )
        operands = user.all_input_nodes[:2]
        if role == "offset" or not all(map(is_dq, operands)):
            return wide
        activation, weight = map(Encoding.of, operands)
        if weight.is_plain:
            return dataclasses.replace(wide, scale=activation.scale * weight.scale)
        scales = activation.scale * draft.stored[weight.scale]
        return _per_channel(wide, scales.repeat(len(value) // len(scales)))
    results = (Encoding.of(q) for q in user.users if is_q(q) and Encoding.of(q).is_plain)
    # Zeros fit any scale, and HTP's rescaling overflows from one far coarser than the result's.
    return (not value.any() and next(results, None)) or codes.fitted(*finite_range(value))


def _per_channel(encoding: Encoding, scales: Tensor) -> Encoding:
    zeros = torch.zeros(len(scales), dtype=torch.int64)
    return dataclasses.replace(encoding, scale=scales, zero_point=zeros, axis=0)
