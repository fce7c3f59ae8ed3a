"""Indexing, slicing and scattering."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_FLOAT, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.pieces import raised, take, with_size
from fxmend.passes.forms.scattering import scatter_reduce
from fxmend.passes.graph.bounds import is_integer, proven_bounds
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import SPLITS, Ops, aten, ops
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.quantizer import by_cat, by_loss, clipped_share

# A one-hot sum compares every index with every place.
_MOST_COMPARISONS = 2**22


class IndexTensors(Rule):
    """QNN's index builder takes one index tensor, in the last place of the list.

    With several, as in every transformers mask, the operator runs on the CPU. With None in the last
    place, the builder raises an error. An index with several axes must not lead to rank 5.
    """

    code: str = "IDX001"
    ops: Ops = ops("index _unsafe_index")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "computes one flat index for an index_select"
    help: str = "Use torch.where, which keeps the shape, in place of a boolean index."
    witness = Witness(lambda x, i, j: x[i, j], (4, 5), *[lambda: torch.randint(4, (3,))] * 2)

    def check(self, call: Call) -> Violation | None:
        given = [index for index in call.indices if index is not None]
        if any(index.dtype is torch.bool for index in given):
            return Violation("a boolean index gives a shape that depends on the data")
        if call.indices[-1] is None:
            return Violation("the last entry of an index is None", Effect.CRASH)
        if len(given) > 1 or call.input.dtype is torch.bool:
            return Violation(f"{len(given)} index tensors read a {call.input.dtype} tensor")
        if call.result.dim() == 5 > call.input.dim():
            effect = Effect.WRONG_RESULT if call.precision.quantized else Effect.CRASH
            return Violation("an index with several axes gives a tensor of rank 5", effect)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if any(index is not None and index.dtype is torch.bool for index in call.indices):
            raise Declined("its shape depends on the data")
        return call.rewritten(_flat_index)


def _flat_index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, flat = min(given), None
    if list(given) != list(range(first, first + len(given))):
        # Indexed axes that are apart come to the front.
        x, first = x.permute(*given, *(d for d in range(x.dim()) if d not in given)), 0
    sizes = x.shape[first : first + len(given)]
    shape = torch.broadcast_shapes(*(index.shape for index in given.values()))
    for index, size in zip(given.values(), sizes, strict=True):
        index = raised(index.to(torch.int32), len(shape))
        index = torch.where(index < 0, index + size, index)
        flat = index if flat is None else flat * size + index
    assert flat is not None
    before, after = x.shape[:first], x.shape[first + len(given) :]
    table = x.reshape(math.prod(before), math.prod(sizes), math.prod(after))
    return _selected(table, 1, flat.reshape(-1)).reshape([*before, *shape, *after])


def _selected(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if x.dtype is torch.bool:
        return x.to(torch.int32).index_select(dim, index) != 0
    return x.index_select(dim, index)


class GatherOfBooleans(Rule):
    """QNN's Gather refuses booleans."""

    code: str = "IDX002"
    ops: Ops = ops("index_select")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "gathers them as integers"
    witness = Witness(
        lambda x, i: (x > 0).index_select(1, i), (3, 5), lambda: torch.randint(5, (4,))
    )
    fix = staticmethod(_selected)

    def check(self, call: Call) -> Violation | None:
        return Violation("index_select reads booleans") if call.input.dtype is torch.bool else None


class ScatterWithReduction(Rule):
    """QNN refuses a scatter that adds or multiplies in fp16, yet it is kept whole.

    The quantizer gives the result the encoding of the input, which clips the sums.
    """

    code: str = "IDX003"
    ops: Ops = ops("scatter_add scatter_reduce")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend="qnn", since="1.5")
    remedy: str = "accumulates with index_put, or reduces over a comparison of places and indices"
    witness = Witness(
        lambda x, i, v: x.scatter_add(1, i, v), (3, 7), lambda: torch.randint(7, (3, 4)), (3, 4)
    )

    def check(self, call: Call) -> Violation | None:
        adds = call.get("reduce", "sum") == "sum" and call.get("include_self", True)
        if adds and call.will_be_quantized:
            clipped = clipped_share(call.values(), *call.producer().value_range())
            return by_loss(f"the sums of {call.name} get its input's range", clipped)
        quiet = adds and call.precision.quantized
        return Violation(f"{call.name} reduces with {call.get('reduce', 'sum')}", quiet=quiet)

    def rewrite(self, call: Call) -> Rewrite:
        if call.get("reduce", "sum") != "sum" or not call.get("include_self", True):
            return call.rewritten(scatter_reduce)
        arguments = call["input"], call.dim % call.input.dim(), call["index"], call["src"]
        if is_float(call.node) and not call.precision.quantized:
            return Rewrite(_accumulated, *arguments)
        if call.index.numel() * call.input.shape[call.dim] > _MOST_COMPARISONS:
            raise Declined("there are too many indices to compare one by one")
        return Rewrite(_one_hot_sum, *arguments)


def _accumulated(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    starts = torch.arange(x.numel(), dtype=torch.int32).reshape(x.shape).narrow(dim, 0, 1)
    for axis, size in enumerate(index.shape):
        source = take(source, axis, range(size))
        starts = starts if axis == dim else take(starts, axis, range(size))
    places = index.to(torch.int32) * math.prod(x.shape[dim + 1 :]) + starts
    flat = x.reshape(-1, 1).index_put((places.reshape(-1),), source.reshape(-1, 1), True)
    return flat.reshape(x.shape)


def _one_hot_sum(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    for axis, size in enumerate(index.shape):
        source = take(source, axis, range(size))
    lines = math.prod(index.shape[:dim]), 1, index.shape[dim], math.prod(index.shape[dim + 1 :])
    places = torch.arange(x.shape[dim], dtype=torch.int32).reshape(1, -1, 1, 1)
    hits = index.to(torch.int32).reshape(lines) == places
    # A product with zero would spread NaN and infinity.
    terms = torch.where(hits, source.reshape(lines), torch.zeros(1, 1, 1, 1, dtype=x.dtype))
    sums = terms.sum(2, dtype=x.dtype).reshape(with_size(index.shape, dim, x.shape[dim]))
    missing = [
        n
        for have, want in reversed(list(zip(sums.shape, x.shape, strict=True)))
        for n in (0, want - have)
    ]
    return x + (F.pad(sums, missing) if any(missing) else sums)


class MaskedAssignment(Rule):
    """`x[mask] = value` becomes an index_put with a boolean index, which QNN refuses."""

    code: str = "IDX004"
    ops: Ops = ops("index_put")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "chooses with torch.where"
    witness = Witness(lambda x: x.index_put((x > 0,), torch.tensor(1.0)), (4, 5))

    def check(self, call: Call) -> Violation | None:
        masked = any(index is not None and index.dtype is torch.bool for index in call.indices)
        return Violation("index_put has a boolean index") if masked else None

    def rewrite(self, call: Call) -> Rewrite:
        *before, mask = call["indices"]
        if any(before) or call.accumulate:
            raise Declined("it adds, or has a further index")
        after = call.input.dim() - len(before) - mask.meta["val"].dim()
        shape = call["values"].meta["val"].shape
        if math.prod(shape[: max(len(shape) - after, 0)]) != 1:
            raise Declined("each place gets a value of its own")
        return Rewrite(_put_where, call["input"], len(before), mask, call["values"])


def _put_where(x: Tensor, first: int, mask: Tensor, value: Tensor) -> Tensor:
    after = x.dim() - first - mask.dim()
    shape = [*[1] * first, *mask.shape, *[1] * after]
    row = value.shape[max(value.dim() - after, 0) :]
    return torch.where(mask.reshape(shape), raised(value.reshape(row), x.dim()), x)


class SliceBounds(Rule):
    """The slice builder wraps a start before the axis around, where PyTorch clips it.

    QNN also refuses to select one element of a vector, or to split into one piece.
    """

    code: str = "IDX005"
    ops: Ops = ops("slice select") | SPLITS
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "slices within the axis"
    witness = Witness(lambda x: x[:, -9:3] * 2, (3, 5))

    def check(self, call: Call) -> Violation | None:
        if call.op in SPLITS:
            return Violation(f"{call.name} gives one piece") if len(call.result) == 1 else None
        if call.op is aten.select:
            lone = call.input.dim() == 1 and call.input.shape[0] != 1
            return Violation("select gives a tensor of rank 0") if lone else None
        size = call.input.shape[call.dim]
        if isinstance(size, int) and isinstance(call.start, int) and call.start < -size:
            return Violation(f"a slice starts at {call.start} of an axis of {size}")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if call.op in SPLITS:
            return Rewrite(_whole, call["input"])
        if call.op is aten.select:
            return Rewrite(_element, call["input"], call.index)
        return Rewrite(aten.slice.Tensor, call["input"], call.dim, 0, call["end"], call.step)


def _whole(x: Tensor) -> list[Tensor]:
    return [x]


def _element(x: Tensor, index: int) -> Tensor:
    return take(x, 0, [index % x.shape[0]]).reshape(())


class RollOfNegativeAxis(Rule):
    """DecomposeRoll counts an axis from the front, and slices the first for a negative one."""

    code: str = "IDX006"
    ops: Ops = ops("roll")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "counts the axes from the front"
    witness = Witness(lambda x: x.roll(1, -1), (3, 5))
    fix = staticmethod(lambda x, shifts, dims: x.roll(shifts, [dim % x.dim() for dim in dims]))

    def check(self, call: Call) -> Violation | None:
        wrong = [dim for dim in call.dims if dim < 0 and dim != -call.input.dim()]
        return Violation(f"roll has the negative axis {wrong[0]}") if wrong else None


class AssignmentToOneIndex(Rule):
    """`x[..., i] = v` becomes a select_scatter only after the pass that lowers those has run.

    It then falls apart into an arange and a comparison, on the CPU.
    """

    code: str = "IDX007"
    ops: Ops = ops("select_scatter")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN_FLOAT
    remedy: str = "concatenates the new slice between the old ones"
    witness = Witness(lambda x, v: (y := x * 2, y[:, 1].copy_(v))[0], (3, 5), (3,))

    def check(self, call: Call) -> Violation | None:
        return Violation("one index of a tensor is assigned to") if call.write else None

    def rewrite(self, call: Call) -> Rewrite:
        return by_cat(call)


class NegativeIndices(Rule):
    """HTP's gather of codes or integers does not count a negative index from the end."""

    code: str = "IDX008"
    ops: Ops = ops("index _unsafe_index take")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "counts the indices from the start"
    witness = Witness(lambda x: x[:, [-1, 0]], (3, 5), target="qnn:SM8650:8a8w")

    def check(self, call: Call) -> Violation | None:
        if is_float(call.node) and not call.precision.quantized:
            return None
        return _if_negative(call) if len(_indices_of(call)) == 1 else None

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is aten.take:
            return call.rewritten(lambda x, index: _flat_index(x.reshape(-1), [index]))
        return call.rewritten(_flat_index)


def _indices_of(call: Call) -> list[Node]:
    indices = call["indices"] if "indices" in call else [call["index"]]
    return [index for index in indices if index is not None]


def _may_be_negative(call: Call, index: Node | None) -> bool:
    return index is not None and call.analysis(proven_bounds)[index].low < 0


def _if_negative(call: Call) -> Violation | None:
    indices = _indices_of(call)
    if not all(map(is_integer, indices)) or Mark.CPU.of(call.node):
        return None
    doubtful = [call.source_of(index) for index in indices if _may_be_negative(call, index)]
    if any(index.value_range()[0] < 0 for index in doubtful):
        return Violation("an index is negative")
    # Other inputs may hold negative indices.
    return Violation("an index may be negative", quiet=True) if doubtful else None


class NegativePlaces(Rule):
    """HTP's scatter does not count a negative index from the end, and writes somewhere else.

    The fix is applied wherever an index is not provably positive.
    """

    code: str = "IDX009"
    ops: Ops = ops("index_put index_fill")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "counts the indices from the start"
    witness = Witness(
        lambda x, at, rows: (x * 2).index_put((at,), rows),
        (6, 8),
        lambda: torch.tensor([-1, 2]),
        (2, 8),
    )

    def check(self, call: Call) -> Violation | None:
        return _if_negative(call)

    def rewrite(self, call: Call) -> Rewrite:
        if not all(map(is_integer, _indices_of(call))):
            raise Declined("it has a boolean index")
        if call.op is aten.index_fill:
            return call.rewritten(_filled_from_start)
        doubtful = [_may_be_negative(call, index) for index in call["indices"]]
        return call.rewritten(_put_from_start, doubtful)


def _from_start(index: Tensor, size: int) -> Tensor:
    # The clamp changes no index that PyTorch takes, and proves the result positive.
    return torch.where(index < 0, index + size, index).clamp(min=0)


def _filled_from_start(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return x.index_fill(dim, _from_start(index, x.shape[dim]), value)


def _put_from_start(doubtful: list[bool], x: Tensor, indices: list[Any], *rest: Any) -> Tensor:
    axes = zip(indices, x.shape, doubtful, strict=False)
    indices = [_from_start(index, size) if wrap else index for index, size, wrap in axes]
    return aten.index_put.default(x, indices, *rest)


class Indexing(RuleSet):
    preconditions: tuple[Rule, ...] = (
        IndexTensors(),
        GatherOfBooleans(),
        ScatterWithReduction(),
        MaskedAssignment(),
        SliceBounds(),
        RollOfNegativeAxis(),
        AssignmentToOneIndex(),
        NegativeIndices(),
        NegativePlaces(),
    )
