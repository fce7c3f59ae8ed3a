"""An operator on tensors of high rank, as the same operator on merged axes.

Each rewrite reshapes down, works, and reshapes back. Where two of them meet, the reshapes fuse,
so a whole chain never holds its high-rank tensors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.passes.checking.call import Call
from fxmend.passes.forms.pieces import around_axis, joined, raised, take, with_size
from fxmend.passes.graph.functional import permutation_of
from fxmend.passes.graph.ops import (
    PERMUTES,
    RESHAPES,
    SPLITS,
    aten,
    call_by_name,
    family_of,
    is_elementwise,
    ops,
)
from fxmend.passes.graph.qdq import is_transparent, operand_of
from fxmend.passes.graph.tensors import rank_of, tensors_in
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

_ALONG_ONE_AXIS = SPLITS | ops(
    "softmax _softmax _safe_softmax log_softmax _log_softmax cumsum slice select narrow unbind"
    " index_select argmax argmin topk sort slice_scatter"
)
_OVER_AXES = ops("sum mean amax amin flip")


def lowered_rank(call: Call) -> Rewrite:
    """Raises `Declined` for an operator whose axes cannot be merged."""
    shapes = [list(tensor.shape) for tensor in tensors_in(call.result)]
    node, op = call.node, call.op
    if op in RESHAPES or is_transparent(node):
        source = call.producer()
        while rank_of(source.node) > 5 and source.op in RESHAPES:
            source = source.producer()
        return Rewrite(Tensor.reshape, _as_read(source.node, node), shapes[0])
    if op in PERMUTES:
        return Rewrite(_permute, call["input"], permutation_of(node))
    if op in ops("expand expand_as broadcast_to"):
        return Rewrite(expand, call["input"], shapes[0])
    if op in ops("repeat tile"):
        return Rewrite(repeat, call["input"], shapes[0])
    if op in ops("cat stack"):
        return Rewrite(_cat, call["tensors"], call.dim % len(shapes[0]), shapes[0])
    if op is aten.matmul:
        return Rewrite(_matmul, call["input"], call["other"], shapes[0])
    if op is aten.linear:
        return call.rewritten(_linear, shapes[0])
    if op is aten.embedding:
        return Rewrite(_embedding, call["weight"], call["indices"], shapes[0])
    if op in ops("gather scatter"):
        return Rewrite(_indexed, node.target, shapes[0], **call.arguments)
    if op in ops("index_add index_copy"):
        return Rewrite(_along_one_axis, node.target, shapes, **call.arguments)
    if op is aten.index_put:
        return call.rewritten(_index_put)
    if op in _OVER_AXES:
        dims = call.get("dims") or call.get("dim") or range(call.input.dim())
        return Rewrite(
            _over_axes,
            call.name,
            call["input"],
            sorted(d % call.input.dim() for d in dims),
            shapes[0],
        )
    if op in _ALONG_ONE_AXIS and call.dim is not None:
        return Rewrite(_along_one_axis, node.target, shapes, **call.arguments)
    if is_elementwise(node):
        return Rewrite(_elementwise, node.target, shapes[0], *node.args, **node.kwargs)
    raise Declined(f"the axes of {call.name} cannot be merged")


def _as_read(source: Node, reader: Node) -> Node:
    """The last form of `source`, after its q/dq pairs, on the way to `reader`."""
    path = [operand_of(reader)]
    while path[-1] is not source:
        path.append(operand_of(path[-1]))
    while len(path) > 1 and is_transparent(path[-2]):
        path.pop()
    return path[-1]


def _permute(x: Tensor, order: list[int]) -> Tensor:
    shape = [x.shape[dim] for dim in order]
    rank = {dim: place for place, dim in enumerate(d for d in range(x.dim()) if x.shape[d] != 1)}
    # Axes that travel together form one run.
    runs: list[list[int]] = []
    for dim in (dim for dim in order if dim in rank):
        if runs and rank[runs[-1][-1]] + 1 == rank[dim]:
            runs[-1].append(dim)
        else:
            runs.append([dim])
    if 1 < len(runs) < 5 and len(runs[-1]) > 1 and runs[-1][-1] == x.dim() - 1:
        # HTP moves a linear layer's bias past a reshape, and fails if that widened the last axis.
        runs.append([runs[-1].pop()])
    sizes = [math.prod(x.shape[dim] for dim in run) for run in runs]
    now = sorted(range(len(runs)), key=lambda run: runs[run][0])
    if len(runs) <= 5:
        x = x.reshape([sizes[run] for run in now])
        return (x.permute([now.index(run) for run in sorted(now)]) if len(runs) > 1 else x).reshape(
            shape
        )
    for run in range(len(runs)):
        if (place := now.index(run)) > run:
            blocks = now[:run], now[run:place], [run], now[place + 1 :]
            x = x.reshape([math.prod(sizes[r] for r in block) for block in blocks]).transpose(1, 2)
            now.insert(run, now.pop(place))
    return x.reshape(shape)


def _merged(shape: Sequence[int], operands: Sequence[Tensor]) -> list[list[int]]:
    """Each operand's shape, with neighbouring axes merged where all operands broadcast alike."""
    padded = [[1] * (len(shape) - operand.dim()) + list(operand.shape) for operand in operands]
    columns = [sizes for size, *sizes in zip(shape, *padded, strict=True) if size != 1]
    groups = [list(g) for _, g in itertools.groupby(columns, lambda sizes: [s == 1 for s in sizes])]
    return [
        [math.prod(sizes[i] for sizes in group) for group in groups] or [1]
        for i in range(len(operands))
    ]


def expand(x: Tensor, shape: list[int]) -> Tensor:
    sizes, wanted = _merged(shape, [x, x.new_empty(shape)])
    if len(sizes) <= 5:
        return x.reshape(sizes).expand(wanted).reshape(shape)
    for dim, size in enumerate(wanted):
        if sizes[dim] != size:
            x = x.reshape(math.prod(wanted[:dim]), 1, -1).expand(-1, size, -1)
    return x.reshape(shape)


def repeat(x: Tensor, shape: list[int]) -> Tensor:
    """`x` tiled to `shape`, by expands between reshapes."""
    sizes = raised(x, len(shape)).shape
    for dim, (size, wanted) in enumerate(zip(sizes, shape, strict=True)):
        if size != wanted:
            x = x.reshape(math.prod(shape[:dim]), 1, -1).expand(-1, wanted // size, -1)
    return x.reshape(shape)


def _elementwise(target: Any, shape: list[int], *args: Any, **kwargs: Any) -> Tensor:
    places = [i for i, a in enumerate(args) if isinstance(a, Tensor) and a.dim()]
    operands = [args[i] for i in places]
    if len(_merged(shape, operands)[0]) > 4:
        operands = [o if list(o.shape) == shape else expand(o, shape) for o in operands]
    flat = dict(zip(places, map(Tensor.reshape, operands, _merged(shape, operands)), strict=True))
    return target(*(flat.get(i, a) for i, a in enumerate(args)), **kwargs).reshape(shape)


def _cat(tensors: Sequence[Tensor], dim: int, shape: list[int]) -> Tensor:
    return joined([t.reshape(math.prod(shape[:dim]), -1) for t in tensors if t.numel()], 1).reshape(
        shape
    )


def _matmul(x: Tensor, other: Tensor, shape: list[int]) -> Tensor:
    batched = (
        t if t.shape[:-2] == tuple(shape[:-2]) else expand(t, [*shape[:-2], *t.shape[-2:]])
        for t in (x, other)
    )
    left, right = (t.reshape(-1, *t.shape[-2:]) for t in batched)
    return (left @ right).reshape(shape)


def _linear(shape: list[int], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.reshape(-1, x.shape[-1]), weight, bias).reshape(shape)


def _embedding(weight: Tensor, indices: Tensor, shape: list[int]) -> Tensor:
    return F.embedding(indices.reshape(-1), weight).reshape(shape)


def _indexed(target: Any, shape: list[int], **arguments: Any) -> Tensor:
    """A gather or scatter, whose index may be smaller than its other operands."""
    index, dim = arguments["index"], arguments["dim"] % len(shape)
    for name in arguments.keys() & {"input", "src"}:
        for axis, size in enumerate(index.shape):
            if axis != dim or name == "src":
                arguments[name] = take(arguments[name], axis, range(size))
    if family_of(target) is aten.scatter and list(arguments["input"].shape) != shape:
        raise Declined("its index does not span the other axes")
    arguments["index"] = around_axis(index, dim)
    return _along_one_axis(target, [shape], **arguments)[0]


def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Tensor:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    dim, index = given.popitem()
    if given or index.dtype is torch.bool:
        raise Declined("it has a mask or several index tensors")
    lines = around_axis(x, dim)
    written = expand(values, [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]])
    written = written.reshape(with_size(lines.shape, 1, index.numel()))
    return aten.index_put(lines, [None, index.reshape(-1)], written, accumulate).reshape(x.shape)


def _over_axes(name: str, x: Tensor, dims: list[int], shape: list[int]) -> Tensor:
    sizes = list(x.shape)
    for _, pairs in itertools.groupby(enumerate(dims), lambda pair: pair[1] - pair[0]):
        run = [dim for _, dim in pairs]
        lines = x.reshape(math.prod(sizes[: run[0]]), math.prod(sizes[dim] for dim in run), -1)
        x = getattr(lines, name)(1)
        if name != "flip":
            sizes = [1 if dim in run else size for dim, size in enumerate(sizes)]
    return x.reshape(shape)


def _along_one_axis(target: Any, shapes: list[list[int]], **arguments: Any) -> list[Tensor]:
    for name in arguments.keys() & {"input", "src", "source"}:
        arguments[name] = around_axis(arguments[name], arguments["dim"])
    results = tensors_in(call_by_name(target, {**arguments, "dim": 1}))
    return list(map(Tensor.reshape, results, shapes))
