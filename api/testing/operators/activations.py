"""Activations and other functions of one tensor's elements."""

from __future__ import annotations

from functools import partial

from fxmend.testing.builder import Builder
from fxmend.testing.operators.table import add, operator, ranks
from fxmend.testing.script import OMIT, Variable, call


def _activation(
    layer: str, function: str, options: dict[str, tuple[object, ...]], g: Builder, x: Variable
) -> str:
    chosen = {name: g.pick(OMIT, *values) for name, values in options.items()}
    return g.layer_or_function(layer, function, x, **chosen)


def _elementwise(name: str, peak: float, g: Builder, x: Variable) -> str:
    return g.method(name, g.bounded(x, peak))


_ACTIVATIONS: list[tuple[str, str, int, dict[str, tuple[object, ...]]]] = [
    ("ReLU", "relu", 12, {}),
    ("ReLU6", "relu6", 2, {}),
    ("GELU", "gelu", 5, {"approximate": ("'tanh'",)}),
    ("SiLU", "silu", 4, {}),
    ("Mish", "mish", 1, {}),
    ("Hardswish", "hardswish", 2, {}),
    ("Hardsigmoid", "hardsigmoid", 2, {}),
    ("Hardtanh", "hardtanh", 2, {"min_val": (0.0, -2.0), "max_val": (0.5, 6.0)}),
    ("LeakyReLU", "leaky_relu", 3, {"negative_slope": (0.2, 0.1, 1.5)}),
    ("ELU", "elu", 2, {"alpha": (0.5, 2.0)}),
    ("CELU", "celu", 1, {"alpha": (0.5, 2.0)}),
    ("SELU", "selu", 1, {}),
    ("Softplus", "softplus", 2, {"beta": (2.0, 0.5), "threshold": (10.0,)}),
    ("Softsign", "softsign", 1, {}),
    ("LogSigmoid", "logsigmoid", 1, {}),
    ("Hardshrink", "hardshrink", 1, {"lambd": (0.1,)}),
    ("Tanhshrink", "tanhshrink", 1, {}),
    ("Softshrink", "softshrink", 1, {"lambd": (0.1,)}),
]
for _layer, _name, _weight, _options in _ACTIVATIONS:
    add(_name, partial(_activation, _layer, _name, _options), weight=_weight)
for _name, _weight in {"sigmoid": 5, "tanh": 3, "abs": 2, "neg": 1, "erf": 1, "atan": 1}.items():
    add(_name, partial(_elementwise, _name, 64), weight=_weight)
for _name in ("exp", "exp2", "expm1", "square", "sin", "cos", "sinh", "cosh", "asinh"):
    add(_name, partial(_elementwise, _name, 4), weight=1)
for _name in ("tan", "asin", "acos", "atanh"):
    add(_name, partial(_elementwise, _name, 0.9), weight=1)
for _name in ("log", "log1p", "log2", "log10", "sqrt", "rsqrt", "reciprocal"):
    add(_name, partial(_elementwise, _name, 64), weight=1, positive=True)
for _name in ("floor", "ceil", "round", "trunc", "sign"):
    add(_name, partial(_elementwise, _name, 64), weight=1)


@operator(ranks=ranks(2))
def prelu(g: Builder, x: Variable) -> str:
    layer = g.layer("prelu", f"nn.PReLU({g.pick(1, x.shape[1], x.shape[1])})")
    g.initialize(f"nn.init.uniform_({layer}.weight, 0.05, 0.6)")
    return f"{layer}({x})"


@operator(weight=1, ranks=ranks(1), multiple={-1: 2})
def glu(g: Builder, x: Variable) -> str:
    even = [axis for axis, size in enumerate(x.shape) if size % 2 == 0]
    return g.layer_or_function("GLU", "glu", x, dim=g.maybe(g.axis(x, even), 0.7))


@operator(weight=3)
def clamp(g: Builder, x: Variable) -> str:
    low, high = g.pick(-0.5, 0, -1, 0.1), g.pick(0.5, 1, 6.0)
    return g.pick(
        g.method("clamp", x, min=low, max=high),
        g.method("clamp", x, min=low),
        g.method("clamp", x, min=OMIT, max=high),
        f"{x}.clamp_min({low})",
        f"{x}.clamp_max({high})",
    )


@operator(weight=1)
def threshold(g: Builder, x: Variable) -> str:
    return g.layer_or_function("Threshold", "threshold", x, g.threshold(x), g.pick(0.0, -1.0))


@operator(weight=1)
def dropout(g: Builder, x: Variable) -> str:
    return f"{g.layer('dropout', 'nn.Dropout(0.1)')}({x} + 1)"


def _softmax(name: str, g: Builder, x: Variable) -> str:
    x = g.bounded(x, 8)
    axis = g.pick(-1, g.axis(x), g.axis(x))
    return g.pick(g.method(name, x, dim=axis), call(f"F.{name}", x, dim=axis))


add("softmax", partial(_softmax, "softmax"), weight=6, longest=64)
add("log_softmax", partial(_softmax, "log_softmax"))
