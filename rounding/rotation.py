"""Hold a residual stream in a rotated basis, which spreads its outlying channels over all others.

Sums, norms and linear layers are all that read such a stream. A norm without its gain commutes with
the rotation, and the layers take it into their weights, as in QuaRot. So it runs on any backend.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics.capabilities import Precision
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import Runner, constants
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import arguments_of, aten, family_of, ops
from fxmend.passes.graph.qdq import operand_of
from fxmend.passes.graph.tensors import example_shape, is_float, rank_of
from fxmend.passes.graph.work import multiply_adds
from fxmend.rounding.channels import axis_after, channel_gain, readers
from fxmend.rounding.editing import Editor
from fxmend.rounding.products import Product, float_products, tied_weights
from fxmend.rounding.samples import RoundingSamples

ROTATION = "rotation"
# Where no layer can take the rotation, a layer of its own does. Those may add this share of work.
_MOST_ADDED_WORK = 0.1
# The stream's own rounding must be above this share of its power, and fall to the second.
_NOTABLE_NOISE, _WORTHWHILE = 1e-4, 0.25
_NORMS = ops("layer_norm rms_norm")


@dataclass
class _Stream:
    """The tensors that are held rotated, and the nodes at their border."""

    width: int
    writers: list[Node] = field(default_factory=list)
    """Linear layers, tables and constants, whose values are rotated ahead of time."""
    entries: list[Node] = field(default_factory=list)
    """The other tensors that flow in."""
    inner: set[Node] = field(default_factory=set)
    gains: list[Node] = field(default_factory=list)
    """The norms and multiplications whose gain moves on into their readers."""
    layers: list[tuple[Product, Node | None]] = field(default_factory=list)
    exits: list[tuple[Node, Node, Node | None]] = field(default_factory=list)
    """The other readers, with what they read. Both lists name the node whose gain is still due."""
    normalized: list[Node] = field(default_factory=list)


def rotate(editor: Editor, samples: RoundingSamples, numbers: Precision) -> int:
    """Rotate each stream whose range that narrows, and count them."""
    streams = list(filter(_is_cheap, _streams(editor.draft)))
    chosen = _narrowed(editor.draft, streams, samples, numbers) if streams else []
    taken: set[Node] = set()
    count = 0
    for stream in chosen:
        # A layer between two streams could take both rotations, but not a tensor between them.
        tensors = {*stream.inner, *stream.entries, *stream.gains, *(e[0] for e in stream.exits)}
        if taken.isdisjoint(tensors):
            _apply(editor, stream, numbers)
            taken |= tensors
            count += 1
    editor.finish()
    return count


@functools.lru_cache(2)
def rotation_matrix(width: int) -> Tensor:
    """Give a Hartley transform with random signs, reflected so that it keeps a vector's mean.

    Like a Hadamard matrix it spreads each channel evenly, and it exists for every width.
    """
    places = torch.arange(width)
    angles = (places[:, None] * places % width).double() * (2 * math.pi / width)
    signs = torch.randint(2, (width, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    matrix = signs * (angles.cos() + angles.sin()) / math.sqrt(width)
    normal = torch.nn.functional.normalize(matrix.sum(0) - 1, dim=0)
    return (matrix - 2 * torch.outer(matrix @ normal, normal)).float()


def _streams(draft: Draft) -> Iterator[_Stream]:
    seen: set[Node] = set()
    for node in draft.operations:
        x = operand_of(node) if _is_norm(node) or _is_length(node) else None
        width = x.meta["val"].shape[-1] if x and x not in seen and _carried(x) else None
        if x and isinstance(width, int) and width > 1:
            stream = _grown(draft, x, width)
            seen |= stream.inner
            yield stream


def _is_norm(node: Node) -> bool:
    return family_of(node.target) in _NORMS and len(arguments_of(node)["normalized_shape"]) == 1


def _is_length(node: Node) -> bool:
    """Whether the node squares a tensor only for sums over its last axis."""
    is_square = node.target is aten.pow.Tensor_Scalar and node.args[1:] == (2,)
    return is_square and all(
        family_of(user.target) in ops("mean sum")
        and arguments_of(user).get("dim") in ([-1], [rank_of(node) - 1])
        for user in readers(node)
    )


def _carried(node: Node) -> list[Any]:
    """List the operands with whose rotation the node's result is rotated too."""
    if node.op != "call_function" or not is_float(node) or not rank_of(node):
        return []
    if node.meta["val"].dtype is not torch.float32:
        return []
    op, width = family_of(node.target), node.meta["val"].shape[-1:]
    if op in ops("add sub mul div"):
        wide = [
            a
            for a in node.args
            if isinstance(a, Node) and is_float(a) and a.meta["val"].shape[-1:] == width
        ]
        if op in ops("add sub"):
            return wide if len(wide) == 2 else []
        rest = [a for a in node.all_input_nodes if a not in wide]
        is_by_row = all(getattr(a.meta["val"], "shape", ())[-1:] in ((), (1,)) for a in rest)
        is_linear = op is aten.mul or (wide == [node.args[0]] and not node.kwargs)
        return wide if len(wide) == 1 and is_by_row and is_linear else []
    return [node.args[0]] if axis_after(node, -1) == -1 else []


def _grown(draft: Draft, start: Node, width: int) -> _Stream:
    stream, members, fixed = _Stream(width), [start], draft.analysis(constants)
    tied, seen = draft.analysis(tied_weights), {start}

    def join(nodes: list[Node]) -> None:
        members.extend(node for node in dict.fromkeys(nodes) if node not in seen)
        seen.update(nodes)

    for node in members:
        is_table = node.target is aten.embedding.default and operand_of(node) in draft.stored
        if node in fixed:
            stream.writers.append(node)
            continue
        if operands := _carried(node):
            stream.inner.add(node)
            join(operands)
        elif _own_layer(draft, node) or (is_table and operand_of(node) not in tied):
            stream.writers.append(node)
        else:
            stream.entries.append(node)
            continue
        join([reader for reader in readers(node) if node in _carried(reader)])
    for node in members:
        if node not in fixed and node not in stream.entries:
            _add_readers(draft, stream, node)
    return stream


def _own_layer(draft: Draft, node: Node) -> Product | None:
    """Give the linear layer at this node, if nothing else reads its constants."""
    layer, tied = draft.analysis(float_products).get(node), draft.analysis(tied_weights)
    own = [layer.weight, *filter(None, [layer.bias])] if layer and layer.axis == -1 else []
    return layer if own and all(c in draft.stored and c not in tied for c in own) else None


def _add_readers(draft: Draft, stream: _Stream, tensor: Node) -> None:
    for reader in readers(tensor):
        if reader in stream.inner and tensor in _carried(reader):
            continue
        is_norm = _is_norm(reader) and reader.all_input_nodes[:1] == [tensor]
        is_norm = is_norm and draft.analysis(constants).issuperset(reader.all_input_nodes[1:])
        if is_norm or _is_length(reader):
            stream.normalized.append(tensor)
        if is_norm or channel_gain(draft, reader):
            stream.gains.append(reader)
            for user in readers(reader):
                _add_reader(draft, stream, user, reader, reader)
        elif not _is_length(reader):
            _add_reader(draft, stream, reader, tensor, None)


def _add_reader(
    draft: Draft, stream: _Stream, reader: Node, tensor: Node, gain: Node | None
) -> None:
    layer, has_shift = _own_layer(draft, reader), gain and arguments_of(gain).get("bias")
    if layer and (layer.bias or not has_shift):
        stream.layers.append((layer, gain))
    else:
        stream.exits.append((reader, tensor, gain))


def _is_cheap(stream: _Stream) -> bool:
    borders = {*stream.entries, *(tensor for _, tensor, _ in stream.exits)}
    added = sum(math.prod(example_shape(node.meta["val"])) * stream.width for node in borders)
    layers = (*stream.writers, *(layer.node for layer, _ in stream.layers))
    return added <= _MOST_ADDED_WORK * sum(map(multiply_adds, layers))


def _narrowed(
    draft: Draft, streams: list[_Stream], samples: RoundingSamples, numbers: Precision
) -> list[_Stream]:
    """Choose by the range of each tensor that a norm reads, against its usual row."""
    seen: dict[Node, list[Tensor]] = {x: [] for stream in streams for x in stream.normalized}

    def record(node: Node, x: Any) -> Any:
        if node in seen and x.numel():
            rotated = x @ rotation_matrix(x.shape[-1])
            peaks = x.abs().max(), rotated.abs().max()
            seen[node].append(torch.stack([*peaks, x.square().mean(-1).median()]))
        return x

    runner = Runner(draft, record)
    for inputs in samples.calls:
        runner(inputs)

    def is_narrowed(stream: _Stream) -> bool:
        calls = (torch.stack(seen[x]) for x in stream.normalized if seen[x])
        crests = sum((c[:, :2].amax(0).square() / c[:, 2].median() for c in calls), torch.zeros(2))
        plain, rotated = crests / 3 / 4 ** (numbers.activation_bits or 8)
        return bool(plain > _NOTABLE_NOISE and rotated < _WORTHWHILE * plain)

    return list(filter(is_narrowed, streams))


def _apply(editor: Editor, stream: _Stream, numbers: Precision) -> None:
    draft, rotation = editor.draft, rotation_matrix(stream.width)

    def add_layer(reader: Node, x: Node, weight: Tensor, bias: Tensor | None) -> Node:
        operands = [draft.store(each) for each in (weight, bias) if each is not None]
        with draft.graph.inserting_before(reader):
            layer = draft.add(x if Mark.ORIGIN.of(x) else reader, aten.linear.default, x, *operands)
        if numbers.weight_bits == 4:
            Mark.WIDE.set(layer, "the whole residual stream passes through it")
        return layer

    affine = {node: _take_affine(editor, node, stream.width) for node in stream.gains}
    for layer, due in stream.layers:
        gain, shift = affine[due] if due else (1.0, None)
        weight = layer.matrix(editor.value(layer.weight))
        if shift is not None and layer.bias:
            editor.replace(layer.node, layer.bias, editor.value(layer.bias) + weight @ shift)
        editor.replace(layer.node, layer.weight, layer.shaped(weight * gain @ rotation))
    for node in stream.writers:
        _rotate_writer(editor, node, _carriers(stream, node), rotation)
    # After a post-norm, a tensor leaves the stream only to enter it again.
    entering: dict[tuple[Node, Node], Node] = {}
    for node in stream.entries:
        carriers = _carriers(stream, node)
        rotated = add_layer(min(carriers), node, rotation.T, None)
        for reader in carriers:
            reader.replace_input_with(node, rotated)
            entering[reader, node] = rotated
    restored: dict[Node, Node] = {}
    exits = [(entering.get((reader, x), reader), x, due) for reader, x, due in stream.exits]
    for reader, tensor, due in sorted(exits, key=lambda each: each[0]):
        gain, shift = affine[due] if due else (1.0, None)
        if tensor not in restored:
            restored[tensor] = add_layer(reader, tensor, (rotation.T * gain).T, shift)
        reader.replace_input_with(tensor, restored[tensor])


def _carriers(stream: _Stream, node: Node) -> list[Node]:
    return [user for user in node.users if user in stream.inner and node in _carried(user)]


def _rotate_writer(editor: Editor, node: Node, carriers: list[Node], rotation: Tensor) -> None:
    if node in editor.draft.analysis(constants):
        value = editor.value(node) @ rotation
        for reader in carriers:
            editor.replace(reader, node, value)
    elif layer := editor.draft.analysis(float_products).get(node):
        weight = rotation.T @ layer.matrix(editor.value(layer.weight))
        editor.replace(node, layer.weight, layer.shaped(weight))
        if layer.bias:
            editor.replace(node, layer.bias, editor.value(layer.bias) @ rotation)
    else:
        editor.replace(node, operand_of(node), editor.value(operand_of(node)) @ rotation)


def _take_affine(editor: Editor, node: Node, width: int) -> tuple[Any, Tensor | None]:
    """Give a node's gain and shift, and leave ones and zeros in their place."""
    given, multiplied = arguments_of(node), channel_gain(editor.draft, node)
    operands = (multiplied[1], None) if multiplied else (given["weight"], given.get("bias"))
    gain, shift = (editor.value(operand) if operand else None for operand in operands)
    for operand, neutral in zip(operands, (torch.ones(width), torch.zeros(width)), strict=True):
        if operand:
            editor.replace(node, operand, neutral)
    return 1.0 if gain is None else gain, shift
