"""Slices, and operators that take indices."""

from __future__ import annotations

from fxmend.testing.builder import Builder
from fxmend.testing.operators.table import operator, ranks
from fxmend.testing.script import Variable, call


def span(g: Builder, size: int) -> str:
    """A slice that is not empty."""
    start = g.below(size) if g.chance(0.6) else 0
    stop = size - g.below(size - start)
    first = g.pick(start or "", start or "", start - size)
    last = g.pick("", size, size + 5) if stop == size else g.pick(stop, stop - size)
    return f"{first}:{last}{g.pick('', '', '', ':2', ':3')}"


def at_axis(x: Variable, axis: int, index: object) -> str:
    if axis < 0:
        return f"{x}[..., {index}{', :' * (-axis - 1)}]"
    return f"{x}[{':, ' * axis}{index}]"


@operator("slice", weight=7, ranks=ranks(1))
def sliced(g: Builder, x: Variable) -> str:
    if g.chance(0.25) and x.rank > 1:
        return f"{x}[..., {span(g, x.shape[-2])}, {span(g, x.shape[-1])}]"
    axis = g.axis(x)
    return at_axis(x, axis, span(g, x.shape[axis]))


@operator(weight=3, ranks=ranks(1))
def select(g: Builder, x: Variable) -> str:
    axis = g.axis(x)
    place = g.pick(0, -1, g.integer(-x.shape[axis], x.shape[axis] - 1))
    return g.pick(at_axis(x, axis, place), g.method("select", x, axis, place))


@operator(weight=1, ranks=ranks(1))
def narrow(g: Builder, x: Variable) -> str:
    axis = g.axis(x)
    start = g.below(x.shape[axis])
    return g.method("narrow", x, axis, start, g.integer(1, x.shape[axis] - start))


@operator(ranks=ranks(1, 5))
def index(g: Builder, x: Variable) -> str:
    axis = g.axis(x)
    size = x.shape[axis]
    if g.chance(0.3):
        return at_axis(x, axis, [g.integer(-size, size - 1) for _ in range(g.pick(2, 3, 1))])
    return at_axis(x, axis, g.indices(g.pick((3,), (1,), (2, 2)), size, narrow=True))


@operator(weight=1, ranks=ranks(2))
def index_two_axes(g: Builder, x: Variable) -> str:
    places = [":"] * x.rank
    for axis in g.shuffled(x.rank)[:2]:
        places[axis] = str(g.indices((3,), x.shape[axis]))
    return f"{x}[{', '.join(places)}]"


@operator(ranks=ranks(1))
def index_select(g: Builder, x: Variable) -> str:
    axis = g.axis(x)
    indices = g.indices((g.pick(2, 1, 5),), x.shape[axis], narrow=True)
    return g.method("index_select", x, axis, indices)


@operator(ranks=ranks(1))
def gather(g: Builder, x: Variable) -> str:
    axis, smaller = g.axis(x), g.chance(0.2)
    shape = [max(1, size - smaller) for size in x.shape]
    shape[axis] = g.pick(2, 1, 3, shape[axis])
    return g.method("gather", x, axis, g.indices(tuple(shape), x.shape[axis]))


@operator(ranks=ranks(1))
def scatter(g: Builder, x: Variable) -> str:
    axis, shape = g.axis(x), list(x.shape)
    shape[axis] = min(shape[axis], g.pick(1, 2))
    # Distinct places, since the winner among writes to one place is not defined.
    distinct = (
        f"torch.rand({x.shape}).argsort({axis}).narrow({axis}, 0, {shape[axis]}).contiguous()"
    )
    places = g.given(distinct, "index")
    return g.method("scatter", x, axis, places, 0.5 if g.chance(0.3) else g.operand(tuple(shape)))


@operator(weight=1, ranks=ranks(1))
def scatter_add(g: Builder, x: Variable) -> str:
    axis = g.axis(x)
    places = g.indices(x.shape, x.shape[axis])
    return g.method("scatter_add", x, axis, places, g.operand(x.shape, unlike=x))


@operator(weight=1, ranks=ranks(1))
def index_add(g: Builder, x: Variable) -> str:
    axis, shape = g.axis(x), list(x.shape)
    shape[axis] = 2
    places, added = g.indices((2,), x.shape[axis]), g.operand(tuple(shape))
    return call(f"{x}.index_add", axis, places, added, alpha=g.maybe(0.5, 0.3))


@operator(weight=3, ranks=ranks(1, 5))
def embedding(g: Builder, x: Variable) -> str:
    rows = g.pick(10, 2, 50)
    tokens = g.input(f"torch.randint({rows}, {x.shape[:-1]}){g.pick('', '', '.int()')}", "tokens")
    table = g.layer(
        "embedding", call("nn.Embedding", rows, x.shape[-1], padding_idx=g.maybe(0, 0.2))
    )
    return f"{x} + {table}({tokens})"


@operator(weight=1, ranks=ranks(1, 5), least={-1: 2})
def one_hot(g: Builder, x: Variable) -> str:
    labels = g.input(f"torch.randint({x.shape[-1]}, {x.shape[:-1]})", "labels")
    return f"{x} + F.one_hot({labels}, {x.shape[-1]})"
