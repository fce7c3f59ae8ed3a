"""Reductions, scans and sorting."""

from __future__ import annotations

from functools import partial

from fxmend.testing.builder import Builder
from fxmend.testing.operators.table import add, operator, ranks
from fxmend.testing.script import OMIT, Variable, call


def _keepdim(g: Builder) -> object:
    return g.pick(OMIT, True, True, False)


def _reduce(name: str, g: Builder, x: Variable) -> str:
    if g.chance(0.1) and name != "logsumexp":
        return g.method(name, x)
    return g.method(name, x, dim=g.pick(g.axis(x), g.axes(x)), keepdim=_keepdim(g))


for _name, _weight in {"mean": 7, "sum": 4, "amax": 2, "amin": 2, "logsumexp": 1}.items():
    add(_name, partial(_reduce, _name), weight=_weight)


def _spread(name: str, g: Builder, x: Variable) -> str:
    axis = g.axis(x, [axis for axis, size in enumerate(x.shape) if size > 2])
    x = g.varied(x, x.tensor.std(axis))
    options: dict[str, object] = g.pick(
        {}, {"unbiased": False}, {"correction": 0}, {"correction": 1}
    )
    return call(f"{x}.{name}", dim=axis, keepdim=_keepdim(g), **options)


for _name in ("var", "std"):
    add(_name, partial(_spread, _name), weight=1, ranks=ranks(1), least={-1: 3})


@operator(weight=1, ranks=ranks(1))
def vector_norm(g: Builder, x: Variable) -> str:
    function = g.pick("torch.linalg.vector_norm", "torch.norm")
    order = g.pick(2, 2, 1, "float('inf')", 3)
    return call(function, x, order, dim=g.axis(x), keepdim=_keepdim(g))


@operator(weight=1, ranks=ranks(1), longest=8)
def prod(g: Builder, x: Variable) -> str:
    return g.method("prod", g.let(f"{x}.sigmoid() + 0.5"), dim=g.axis(x), keepdim=_keepdim(g))


def _values_or_indices(g: Builder, x: Variable, axis: int) -> tuple[Variable, str]:
    part = g.pick(".values", "[0]", ".values", "", ".indices")
    return (x if part in (".values", "[0]") else g.untied(x, axis)), part


def _extreme(name: str, g: Builder, x: Variable) -> str:
    if g.chance(0.15):
        return g.method(name, x)
    axis = g.axis(x)
    x, part = _values_or_indices(g, x, axis)
    return g.method(name, x, dim=axis, keepdim=_keepdim(g)) + part


def _place_of_extreme(name: str, g: Builder, x: Variable) -> str:
    if g.chance(0.15):
        return g.method(name, g.untied(x, None))
    axis = g.axis(x)
    return g.method(name, g.untied(x, axis), dim=axis, keepdim=_keepdim(g))


for _name, _weight in {"max": 2, "min": 1}.items():
    add(_name, partial(_extreme, _name), weight=_weight + 1)
    add(f"arg{_name}", partial(_place_of_extreme, f"arg{_name}"), weight=_weight)


@operator(ranks=ranks(1), longest=32)
def topk(g: Builder, x: Variable) -> str:
    axis = g.pick(-1, g.axis(x))
    count = min(x.shape[axis], g.pick(1, 2, 3))
    x, part = _values_or_indices(g, x, axis)
    dim = g.maybe(axis) if axis == -1 else axis
    return g.method("topk", x, count, dim=dim, largest=g.maybe(False, 0.25)) + part


@operator(weight=1, ranks=ranks(1), longest=16)
def sort(g: Builder, x: Variable) -> str:
    axis = g.axis(x)
    x, part = _values_or_indices(g, x, axis)
    return g.method("sort", x, dim=axis, descending=g.maybe(True)) + part


@operator(longest=64)
def cumsum(g: Builder, x: Variable) -> str:
    return g.method("cumsum", x, dim=g.axis(x))


def _truth(name: str, g: Builder, x: Variable) -> str:
    test = g.call(f"({x} > {g.threshold(x)}).{name}", dim=g.axis(x), keepdim=_keepdim(g))
    return g.pick(test, f"{test}.float()")


for _name in ("any", "all"):
    add(_name, partial(_truth, _name), weight=1, ranks=ranks(1))
