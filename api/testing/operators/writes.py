"""In-place operators and assignments. They never write to an input or a weight."""

from __future__ import annotations

from fxmend.testing.builder import Builder
from fxmend.testing.operators.indexing import at_axis, span
from fxmend.testing.operators.table import operator, ranks
from fxmend.testing.script import Variable


@operator(weight=4)
def activation_in_place(g: Builder, x: Variable) -> Variable:
    x = g.writable(x)
    methods = ("relu_()", "sigmoid_()", "tanh_()", "clamp_(-0.5, 1)")
    functions = ("relu", "relu6", "silu", "hardswish", "leaky_relu", "elu")
    forms = [f"{x}.{method}" for method in methods] + [
        f"F.{f}({x}, inplace=True)" for f in functions
    ]
    return g.write(x, g.pick(*forms))


@operator(weight=4)
def arithmetic_in_place(g: Builder, x: Variable) -> Variable:
    x = g.writable(x)
    other = g.pick(2, 0.5) if g.chance(0.3) else g.operand(g.broadcastable(x), unlike=x)
    forms = ("{} += {}", "{} *= {}", "{} -= {}", "{}.add_({}, alpha=0.5)", "{}.mul_({})")
    return g.write(x, g.pick(*forms).format(x, _apart(other, x)))


@operator(weight=1)
def masked_fill_in_place(g: Builder, x: Variable) -> Variable:
    x = g.writable(x)
    return g.write(x, f"{x}.masked_fill_({g.mask(g.broadcastable(x))}, {g.pick(0.0, -1)})")


@operator(weight=3, ranks=ranks(1))
def slice_assignment(g: Builder, x: Variable) -> Variable:
    x = g.writable(x)
    axis = g.axis(x)
    part = at_axis(x, axis, g.pick(span(g, x.shape[axis]), span(g, x.shape[axis]), 0, -1))
    form = g.pick("tensor", "tensor", "= 0", "= 1.5", "*= 2", "+= 1", f"= {part}.sigmoid()")
    if form == "tensor":
        form = f"= {_apart(g.operand(tuple(g.evaluate(part).shape)), x)}"
    return g.write(x, f"{part} {form}")


@operator(weight=1, ranks=ranks(1))
def index_assignment(g: Builder, x: Variable) -> Variable:
    x = g.writable(x)
    axis = g.axis(x)
    part = at_axis(x, axis, g.given(f"torch.randperm({x.shape[axis]})[:2].clone()", "index"))
    new = 0.5 if g.chance(0.3) else _apart(g.operand(tuple(g.evaluate(part).shape)), x)
    return g.write(x, f"{part} = {new}")


def _apart(source: object, written: Variable) -> str:
    """PyTorch refuses to read a tensor's memory while it writes there."""
    memory = written.tensor.untyped_storage().data_ptr()
    shared = isinstance(source, Variable) and source.tensor.untyped_storage().data_ptr() == memory
    return f"{source}.clone()" if shared else str(source)
