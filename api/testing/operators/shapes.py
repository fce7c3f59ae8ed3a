"""Operators that move, join, split and repeat elements."""

from __future__ import annotations

import math

from fxmend.testing.builder import Builder
from fxmend.testing.operators.table import operator, ranks
from fxmend.testing.script import Variable, call


def _factors(g: Builder, size: int) -> tuple[int, int]:
    first = g.pick(*(d for d in (2, 3, 4, 5) if size % d == 0), 1)
    return first, size // first


@operator(weight=8)
def reshape(g: Builder, x: Variable) -> str:
    shape = list(x.shape) or [1]
    form, axis = g.pick("merge", "merge", "split", "split", "anew"), g.below(len(shape))
    if form == "anew":
        first, rest = _factors(g, math.prod(shape))
        shape = [1] * g.below(2) + [first, *_factors(g, rest)]
    elif (form == "merge" and len(shape) > 1) or len(shape) == 6:
        axis = min(axis, len(shape) - 2)
        shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    else:
        shape[axis : axis + 1] = _factors(g, shape[axis])
    if g.chance(0.4):
        shape[g.below(len(shape))] = -1
    view = "view" if x.tensor.is_contiguous() else "contiguous().view"
    return call(f"{x}.{g.pick('reshape', view)}", *shape)


@operator(weight=5)
def flatten(g: Builder, x: Variable) -> str:
    start = g.pick(*range(1, x.rank - 1), 0)
    end = g.either_end(x, g.integer(start, max(0, x.rank - 1)))
    return g.method("flatten", x, start_dim=start or g.maybe(0), end_dim=g.maybe(end, 0.3))


@operator(weight=1, ranks=ranks(1, 5))
def unflatten(g: Builder, x: Variable) -> str:
    axis = g.axis(x)
    return g.method("unflatten", x, axis, _factors(g, x.shape[axis]))


@operator(weight=4, ranks=ranks(0, 5))
def unsqueeze(g: Builder, x: Variable) -> str:
    axis = g.integer(0, x.rank)
    indexed = f"{x}[{':, ' * axis}None]"
    return g.pick(g.method("unsqueeze", x, dim=g.pick(axis, axis - x.rank - 1)), indexed)


@operator(weight=3)
def squeeze(g: Builder, x: Variable) -> str:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    axis = g.axis(x, ones)
    return g.method("squeeze", x, dim=g.maybe(g.pick(axis, axis, tuple(ones) or axis), 0.8))


@operator(weight=7, ranks=ranks(2))
def permute(g: Builder, x: Variable) -> str:
    last, first = [0, *range(2, x.rank), 1], [0, x.rank - 1, *range(1, x.rank - 1)]
    order = g.pick(last, first, g.shuffled(x.rank), g.shuffled(x.rank))
    negative = g.chance(0.15)
    return call(f"{x}.permute", *(axis - x.rank * negative for axis in order))


@operator(weight=6, ranks=ranks(2))
def transpose(g: Builder, x: Variable) -> str:
    first, second = (g.either_end(x, axis) for axis in g.shuffled(x.rank)[:2])
    swapped = g.method("transpose", x, first, second)
    return g.pick(swapped, swapped, f"{swapped}.contiguous()", f"{x}.mT")


@operator(weight=1, ranks=[2])
def t(g: Builder, x: Variable) -> str:
    return g.pick(g.method("t", x), f"{x}.T")


@operator(weight=1)
def clone(g: Builder, x: Variable) -> str:
    return g.pick(g.method("clone", x), f"{x}.clone().detach()")


@operator(weight=1, ranks=ranks(2))
def movedim(g: Builder, x: Variable) -> str:
    return g.method("movedim", x, g.axis(x), g.axis(x))


@operator(weight=8, ranks=ranks(1))
def cat(g: Builder, x: Variable) -> str:
    axis, parts = g.axis(x), [x]
    for _ in range(g.pick(1, 1, 1, 2)):
        shape = list(x.shape)
        shape[axis] = g.pick(shape[axis], shape[axis], 1, 3)
        parts.insert(g.integer(0, len(parts)), g.operand(tuple(shape)))
    return g.call("torch.cat", parts, dim=axis or g.maybe(0))


@operator(weight=3, ranks=ranks(0, 5))
def stack(g: Builder, x: Variable) -> str:
    parts = [x, *(g.operand(x.shape) for _ in range(g.pick(1, 1, 1, 2, 0)))]
    axis = g.integer(0, x.rank)
    return g.call("torch.stack", parts, dim=g.pick(axis, axis - x.rank - 1) or g.maybe(0))


@operator(weight=3, ranks=ranks(1))
def split(g: Builder, x: Variable) -> str:
    axis = g.axis(x)
    size = x.shape[axis]
    cut = g.integer(1, max(1, size - 1))
    sections = g.pick([cut, size - cut] if size > 1 else [1], math.ceil(size / g.pick(2, 3)))
    return g.method("split", x, sections, dim=axis or g.maybe(0)) + g.pick("", "", "[0]", "[-1]")


@operator(ranks=ranks(1))
def chunk(g: Builder, x: Variable) -> str:
    return g.method("chunk", x, g.pick(2, 2, 3), dim=g.axis(x)) + g.pick("", "", "[-1]")


@operator(ranks=ranks(1))
def unbind(g: Builder, x: Variable) -> str:
    axis = g.axis(x)
    part = f"[{g.below(x.shape[axis])}]" if x.shape[axis] > 4 else ""
    return g.method("unbind", x, dim=axis or g.maybe(0)) + part


@operator(ranks=ranks(0, 5))
def repeat(g: Builder, x: Variable) -> str:
    counts = [1] * max(1, x.rank + g.chance(0.25))
    for _ in range(g.pick(1, 2)):
        counts[g.below(len(counts))] = g.pick(2, 3)
    return f"{x}.{g.pick('repeat', 'repeat', 'tile')}({tuple(counts)})"


@operator(weight=1, ranks=ranks(1))
def repeat_interleave(g: Builder, x: Variable) -> str:
    return g.method("repeat_interleave", x, g.pick(2, 3), dim=g.maybe(g.axis(x), 0.9))


@operator(ranks=ranks(0, 5))
def expand(g: Builder, x: Variable) -> str:
    if 1 not in x.shape or g.chance(0.3):
        x = g.let(f"{x}.unsqueeze({g.integer(0, x.rank)})")
    grown = g.pick(*(axis for axis, size in enumerate(x.shape) if size == 1))
    sizes = [g.pick(2, 3) if axis == grown else g.pick(s, -1) for axis, s in enumerate(x.shape)]
    return call(f"{x}.expand", *[2] * (g.chance(0.15) and x.rank < 6), *sizes)


@operator(ranks=ranks(1))
def roll(g: Builder, x: Variable) -> str:
    axes = g.axes(x)
    shifts = tuple(g.pick(1, -1, 2, -3, 0, 9) for _ in axes)
    if g.chance(0.5):
        return g.method("roll", x, shifts[0], dims=g.maybe(axes[0], 0.8))
    return g.method("roll", x, shifts, dims=axes)


@operator(ranks=ranks(1))
def flip(g: Builder, x: Variable) -> str:
    return g.method("flip", x, dims=g.axes(x))


@operator(weight=1, ranks=ranks(2))
def diagonal(g: Builder, x: Variable) -> str:
    first, second = g.shuffled(x.rank)[:2]
    return g.method(
        "diagonal", x, offset=min(x.shape[second] - 1, g.below(2)), dim1=first, dim2=second
    )
