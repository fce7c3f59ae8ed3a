"""Give an operator an operand that meets its needs, and keep its result well conditioned."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fxmend.testing.builder import Builder
from fxmend.testing.operators import Operator
from fxmend.testing.operators.indexing import at_axis
from fxmend.testing.script import Variable

MOST_ELEMENTS = 2048
_LEAST_RMS, _PEAK = 0.02, 32


def new_input(g: Builder, operator: Operator, rank: int, sizes: Sequence[int]) -> Variable:
    """`sizes` are a batch, channels and four more."""
    shape = list(sizes[1 : rank + 1] if rank < max(2, min(operator.ranks)) else sizes[:rank])
    if rank == 2 and not operator.unbatched:
        shape = list(sizes[1:3])
    shape = [min(size, operator.longest) for size in shape]
    while math.prod(shape) > MOST_ELEMENTS // 2:
        shape[shape.index(max(shape))] //= 2
    shape = [_needed(operator, axis - rank, size) for axis, size in enumerate(shape)]
    making = "torch.rand({}) * 2 + 0.5" if operator.positive else "torch.randn({})"
    return g.encoded(g.input(making.format(tuple(shape))))


def fitted(g: Builder, x: Variable, operator: Operator, rank: int) -> Variable:
    """`x` after the reshapes, crops and repeats that the operator needs, if it needs any."""
    if x.rank not in operator.ranks and x.rank != rank:
        x = _with_rank(g, x, min(operator.ranks, key=lambda allowed: abs(allowed - x.rank)))
    shape = [min(size, operator.longest) for size in x.shape]
    while math.prod(shape) > MOST_ELEMENTS:
        shape[shape.index(max(shape))] //= 2
    for axis in range(-x.rank, 0):
        size = _needed(operator, axis, shape[axis])
        if size > x.shape[axis]:
            copies = [f"{x} * {1 + n / 2}" if n else x for n in range(-(-size // x.shape[axis]))]
            x = g.let(f"torch.cat([{', '.join(map(str, copies))}], {axis})")
        if size < x.shape[axis]:
            x = g.let(at_axis(x, axis, f":{size}"))
    if operator.positive and (positive := g.positive(x)) is not x:
        x = g.let(positive.code[1:-1])
    return x


def conditioned(g: Builder, result: Variable) -> Variable:
    """A result that is neither huge, nor so small that it would be all rounding error."""
    if result.tensor.dtype is not torch.float32:
        return result
    if result.rms < _LEAST_RMS:
        return g.let(f"{result} + {g.parameter(f'torch.rand({result.shape[-1:]}) + 0.5', 'bias')}")
    return g.bounded(result, 4) if result.peak > _PEAK else result


def _needed(operator: Operator, axis: int, size: int) -> int:
    multiple = operator.multiple.get(axis, 1)
    return max(size - size % multiple, multiple, operator.least.get(axis, 1))


def _with_rank(g: Builder, x: Variable, rank: int) -> Variable:
    change = rank - x.rank
    if change > 0:
        axis = g.pick(0, min(1, x.rank), x.rank)
        return g.let(f"{x}{f'.unsqueeze({axis})' * change}")
    if rank == 1:
        return g.let(f"{x}.flatten()")
    return g.let(g.pick(f"{x}.flatten({rank - 1})", f"{x}.flatten(0, {-change})"))
