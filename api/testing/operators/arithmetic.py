"""Arithmetic, comparisons, masks and casts."""

from __future__ import annotations

from functools import partial

from fxmend.testing.builder import Builder
from fxmend.testing.operators.table import add, operator, ranks
from fxmend.testing.script import Variable, call

_SCALARS = (2, 0.5, 1.5, -1.25, 3, 1)


def _sum(name: str, sign: str, g: Builder, x: Variable) -> str:
    other = g.pick(*_SCALARS) if g.chance(0.2) else g.operand(g.broadcastable(x), unlike=x)
    if g.chance(0.25):
        return call(f"torch.{name}", x, other, alpha=g.pick(2, 0.5, -1.5))
    return g.pick(f"{x} {sign} {other}", f"{other} {sign} {x}")


add("add", partial(_sum, "add", "+"), weight=14)
add("sub", partial(_sum, "sub", "-"), weight=5)


@operator(weight=10)
def mul(g: Builder, x: Variable) -> str:
    other = g.pick(*_SCALARS) if g.chance(0.25) else g.operand(g.broadcastable(x))
    return g.pick(f"{x} * {other}", f"{other} * {x}")


@operator(weight=4)
def div(g: Builder, x: Variable) -> str:
    form = g.pick("by scalar", "by tensor", "by tensor", "of scalar")
    if form == "by tensor":
        return f"{x} / {g.positive(g.operand(g.broadcastable(x)))}"
    scalar = g.pick(*_SCALARS)
    return f"{x} / {scalar}" if form == "by scalar" else f"{scalar} / {g.positive(x)}"


@operator(weight=1)
def div_rounded(g: Builder, x: Variable) -> str:
    by = g.pick(0.7, 0.3, -0.7)
    return g.pick(f"{x} // {by}", *(f"{x}.div({by}, rounding_mode={m!r})" for m in _ROUNDINGS))


_ROUNDINGS = ("floor", "trunc")


@operator(weight=1)
def remainder(g: Builder, x: Variable) -> str:
    return g.method(g.pick("remainder", "fmod"), x, g.pick(1.7, 2, -1.7))


@operator("pow")
def power(g: Builder, x: Variable) -> str:
    x, exponent = g.bounded(x, 4), g.pick(2, 2.0, 3, 0.5, -1, 1.5, -0.5, 1, None)
    if exponent is None:
        return f"2 ** {x}"
    return f"{x if exponent in (1, 2, 3) else g.positive(x)} ** {exponent}"


def _extreme(name: str, g: Builder, x: Variable) -> str:
    return call(f"torch.{g.pick(name, name[:3])}", x, g.operand(g.broadcastable(x)))


for _name in ("maximum", "minimum"):
    add(_name, partial(_extreme, _name), weight=1)


@operator(weight=1)
def atan2(g: Builder, x: Variable) -> str:
    return call("torch.atan2", x, g.positive(g.operand(g.broadcastable(x))))


@operator(weight=1)
def logaddexp(g: Builder, x: Variable) -> str:
    return call("torch.logaddexp", x, g.operand(g.broadcastable(x)))


@operator(weight=1)
def addcdiv(g: Builder, x: Variable) -> str:
    parts = g.operand(x.shape), g.positive(g.operand(g.broadcastable(x)))
    return call("torch.addcdiv", x, *parts, value=g.maybe(0.5))


@operator(weight=1)
def lerp(g: Builder, x: Variable) -> str:
    return call("torch.lerp", x, g.operand(g.broadcastable(x), unlike=x), g.pick(0.25, 0.75))


@operator(weight=1)
def addcmul(g: Builder, x: Variable) -> str:
    factors = g.operand(x.shape), g.operand(g.broadcastable(x))
    return call("torch.addcmul", x, *factors, value=g.maybe(0.5))


@operator(weight=3)
def residual(g: Builder, x: Variable) -> str:
    return g.pick(f"{x} * {x}.sigmoid()", f"{x} + {x}.relu()", f"{x} + {x}", f"{x} * {x}")


@operator(weight=3, ranks=ranks(3, 5))
def gate(g: Builder, x: Variable) -> str:
    """The broadcast of a squeeze-and-excite block."""
    axes = g.pick(tuple(range(2, x.rank)), 1, -1)
    return f"{x} * {x}.mean({axes}, keepdim=True).sigmoid()"


def _condition(g: Builder, x: Variable) -> str:
    return f"{x} {g.pick('>', '<', '>=', '<=')} {g.threshold(x)}"


@operator()
def compare(g: Builder, x: Variable) -> str:
    against_tensor = g.chance(0.4)
    other = g.operand(g.broadcastable(x), unlike=x) if against_tensor else g.threshold(x)
    test = f"{x} {g.pick('>', '<', '>=', '<=')} {other}"
    return g.pick(test, f"({test}).float()", f"{x} * ({test})")


@operator(weight=1)
def equal(g: Builder, x: Variable) -> str:
    labels = g.indices(g.broadcastable(x), 3, narrow=True)
    return f"{x} * ({labels} {g.pick('==', '!=')} {g.below(3)}).float()"


@operator(weight=1)
def logical(g: Builder, x: Variable) -> str:
    form = g.pick(
        "({}) & {}",
        "({}) | {}",
        "({}) ^ {}",
        "torch.logical_and({}, ~{})",
        "torch.logical_or({}, {}.logical_not())",
    )
    test = form.format(_condition(g, x), g.mask(g.broadcastable(x)))
    return g.pick(test, f"({test}).float()")


@operator(weight=3)
def where(g: Builder, x: Variable) -> str:
    condition = _condition(g, x) if g.chance(0.5) else g.mask(g.broadcastable(x))
    other = g.operand(g.broadcastable(x)) if g.chance(0.5) else g.pick(0.0, f"{x} * 0.1", -1.0)
    return call("torch.where", condition, *g.pick((x, other), (other, x)))


@operator()
def masked_fill(g: Builder, x: Variable) -> str:
    condition = _condition(g, x) if g.chance(0.3) else g.mask(g.broadcastable(x))
    return f"{x}.masked_fill({condition}, {g.pick(0.0, 0, -1.5, 2)})"


@operator(weight=1, ranks=ranks(2), least={-1: 2}, longest=32)
def masked_softmax(g: Builder, x: Variable) -> str:
    future = g.given(f"torch.ones({x.shape[-2:]}, dtype=torch.bool).triu(1)", "mask")
    fill = g.pick("float('-inf')", -1e9, -1e4, "torch.finfo(torch.float32).min")
    return f"{g.bounded(x, 8)}.masked_fill({future}, {fill}).softmax(-1)"


@operator(weight=1, ranks=ranks(2))
def triangle(g: Builder, x: Variable) -> str:
    return g.method(g.pick("tril", "triu"), x, diagonal=g.maybe(g.pick(1, -1)))


@operator(weight=1)
def cast_to_integer(g: Builder, x: Variable) -> str:
    cast = f"({x} * 3).{g.pick('int()', 'long()', 'to(torch.int32)')}"
    return g.pick(cast, f"{cast}.float()", f"{cast} + 1", f"{cast} * 0.5")


@operator(weight=1)
def cast_from_integer(g: Builder, x: Variable) -> str:
    dtype = g.pick("int64", "int32", "uint8", "bool")
    counts = g.input(f"torch.randint(4, {g.broadcastable(x)}).to(torch.{dtype})", "count")
    return f"{x} + {counts}{g.pick('.float()', '', f'.type_as({x})')}"


@operator(weight=1)
def cast_between_floats(g: Builder, x: Variable) -> str:
    return f"{x}.{g.pick('float()', 'half().float()', 'to(torch.float32, copy=True)')} * 2"


@operator(weight=1)
def filled_like(g: Builder, x: Variable) -> str:
    like = g.pick(f"torch.ones_like({x})", f"torch.full_like({x}, 0.5)", f"{x}.new_ones({x.shape})")
    return f"{like} - {x}"
