"""Operators that slide a window: convolutions, pools, unfold and fold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from fxmend.testing.builder import Builder
from fxmend.testing.operators.table import add, operator, ranks, spatial
from fxmend.testing.script import OMIT, Variable, call


class _Window(NamedTuple):
    """Each field is one number for all axes, or a tuple."""

    kernel: Any
    stride: Any
    padding: Any
    dilation: Any


def _along(g: Builder, size: int, pooling: bool, dilated: bool) -> _Window:
    kernel = g.pick(2, 2, 3, 3, 1, 4) if pooling else g.pick(1, 3, 3, 3, 2, 5, 4)
    stride = g.pick(1, 2, 2, kernel, 3) if pooling else g.pick(1, 1, 1, 1, 2, 2, kernel, 3)
    dilation = g.pick(1, 1, 1, 1, 1, 2) if dilated else 1
    same = dilation * (kernel - 1) // 2
    padding = min(size - 1, g.pick(0, 0, 1) if pooling else g.pick(0, 0, same, same, same, 1, 2))
    room = size if pooling else size + 2 * padding
    if dilation * (kernel - 1) >= room:
        kernel, dilation = min(kernel, room), 1
    return _Window(kernel, stride, min(padding, kernel // 2) if pooling else padding, dilation)


def _window(g: Builder, sizes: Sequence[int], pooling: bool, dilated: bool = True) -> _Window:
    if g.chance(0.25):
        return _Window(*zip(*(_along(g, size, pooling, dilated) for size in sizes), strict=True))
    return _along(g, min(sizes), pooling, dilated)


def _each(value: Any, axes: int) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (value,) * axes


def _unless(default: object, value: object) -> object:
    return OMIT if value == default else value


def _channels(g: Builder, channels: int) -> tuple[int, int]:
    """The output channels and the groups."""
    divisor = next((d for d in (2, 3) if channels % d == 0), 1)
    groups = g.pick(1, 1, 1, 1, channels, divisor)
    each = g.pick(4, 8, 3, 6, 2, 1) if groups == 1 else g.pick(1, 1, 2)
    keeps_width = g.chance(0.25) and channels <= 16
    return channels if keeps_width else groups * each, groups


def _bias(g: Builder, channels: int) -> object:
    return g.weight(channels, fan_in=4, stem="bias") if g.chance(0.6) else OMIT


def _conv(axes: int, g: Builder, x: Variable) -> str:
    channels = x.shape[-axes - 1]
    outputs, groups = _channels(g, channels)
    kernel, stride, padding, dilation = _window(g, x.shape[-axes:], pooling=False)
    mode = g.pick(*[OMIT] * 9, "'reflect'", "'replicate'", "'circular'")
    if g.chance(0.1) and stride == 1:
        padding, mode = "'valid'" if padding == 0 and g.chance(0.3) else "'same'", OMIT
    options = {
        "stride": _unless(1, stride),
        "padding": _unless(0, padding),
        "dilation": _unless(1, dilation),
        "groups": _unless(1, groups),
    }
    if g.chance(0.2):
        shape = (channels // groups, *_each(kernel, axes))
        weight = g.weight(outputs, *shape, fan_in=math.prod(shape))
        return g.call(f"F.conv{axes}d", x, weight, bias=_bias(g, outputs), **options)
    options |= {"bias": g.maybe(False, 0.3), "padding_mode": mode}
    layer = g.layer("conv", call(f"nn.Conv{axes}d", channels, outputs, kernel, **options))
    return f"{layer}({x})"


def _conv_transpose(axes: int, g: Builder, x: Variable) -> str:
    channels = x.shape[-axes - 1]
    outputs, groups = _channels(g, channels)
    kernel, stride, dilation = g.pick(2, 3, 4, 1), g.pick(2, 2, 1, 3), g.pick(1, 1, 1, 1, 2)
    kernels = (kernel,) * (axes - 1) + (kernel + g.chance(0.15),)
    options = {
        "stride": _unless(1, g.pick(stride, stride, (1,) * (axes - 1) + (stride,))),
        "padding": _unless(0, g.integer(0, (kernel - 1) // 2)),
        "output_padding": g.maybe((0,) * (axes - 1) + (g.below(stride),), 0.3),
        "groups": _unless(1, groups),
        "dilation": _unless(1, dilation),
    }
    if options["stride"] == stride and g.chance(0.25):
        options["output_padding"] = stride - 1
    if g.chance(0.2):
        weight = g.weight(channels, outputs // groups, *kernels, fan_in=kernel * channels // groups)
        return g.call(f"F.conv_transpose{axes}d", x, weight, bias=_bias(g, outputs), **options)
    options["bias"] = g.maybe(False, 0.3)
    making = call(f"nn.ConvTranspose{axes}d", channels, outputs, kernels, **options)
    return f"{g.layer('deconv', making)}({x})"


def _pool(kind: str, axes: int, g: Builder, x: Variable) -> str:
    window = _window(g, x.shape[-axes:], pooling=True, dilated=kind == "max")
    options = {
        "stride": g.maybe(window.stride, 0.7),
        "padding": _unless(0, window.padding),
        "dilation": _unless(1, window.dilation) if kind == "max" else OMIT,
        "ceil_mode": g.maybe(True, 0.2),
    }
    if kind == "avg":
        options["count_include_pad"] = g.maybe(False, 0.25)
        options["divisor_override"] = g.maybe(3, 0.07 if axes > 1 else 0)
    layer = f"{kind.title()}Pool{axes}d"
    return g.layer_or_function(layer, f"{kind}_pool{axes}d", x, window.kernel, **options)


def _adaptive_pool(kind: str, axes: int, g: Builder, x: Variable) -> str:
    sizes = tuple(g.pick(1, 2, max(1, size // 2), 3, size, size + 1) for size in x.shape[-axes:])
    kept = (None, *sizes[1:]) if axes > 1 else sizes
    layer, function = f"Adaptive{kind.title()}Pool{axes}d", f"adaptive_{kind}_pool{axes}d"
    return g.layer_or_function(layer, function, x, g.pick(1, 1, 2, sizes, sizes, kept))


for _axes, _conv_weight, _weight in ((2, 20, 4), (1, 6, 2), (3, 2, 1)):
    _needs = {**spatial(_axes), "longest": 64}
    add(f"conv{_axes}d", partial(_conv, _axes), weight=_conv_weight, **_needs)
    add(f"conv_transpose{_axes}d", partial(_conv_transpose, _axes), weight=_weight, **_needs)
    for _kind in ("max", "avg"):
        _name = f"{_kind}_pool{_axes}d"
        add(_name, partial(_pool, _kind, _axes), weight=_weight + (_axes == 2), **_needs)
        _adaptive = partial(_adaptive_pool, _kind, _axes)
        add(f"adaptive_{_name}", _adaptive, weight=_weight if _kind == "avg" else 1, **_needs)


@operator(weight=1, **spatial(2))
def max_pool2d_with_indices(g: Builder, x: Variable) -> str:
    window = _window(g, x.shape[-2:], pooling=True)
    return call("F.max_pool2d", g.untied(x, None), *window, return_indices=True)


@operator(weight=1, positive=True, **spatial(2))
def lp_pool2d(g: Builder, x: Variable) -> str:
    kernel, stride, _, _ = _window(g, x.shape[-2:], pooling=True)
    return g.layer_or_function("LPPool2d", "lp_pool2d", x, 2, kernel, stride=g.maybe(stride))


def _patch_options(window: _Window) -> dict[str, object]:
    return {
        "dilation": _unless(1, window.dilation),
        "padding": _unless(0, window.padding),
        "stride": _unless(1, window.stride),
    }


@operator(weight=3, longest=16, **spatial(2))
def unfold(g: Builder, x: Variable) -> str:
    window = _window(g, x.shape[-2:], pooling=g.chance(0.5))
    return g.layer_or_function("Unfold", "unfold", x, window.kernel, **_patch_options(window))


@operator(longest=16, multiple={-3: 4}, **spatial(2))
def fold(g: Builder, x: Variable) -> str:
    """The operand's last two axes count the windows, and the image's size follows from them."""
    kernel = g.pick((2, 2), (2, 2), (1, 2), (4, 1), (1, 1), (3, 3))
    if kernel == (3, 3):
        x = g.let(f"{x}[..., :1, :, :] * {g.weight(9, 1, 1)}")
    stride, dilation = g.pick(kernel, kernel, (1, 1), (2, 2), (3, 2)), g.pick(1, 1, 1, 2)
    spans = [
        (count - 1) * step + dilation * (size - 1) + 1 + g.chance(0.1) * (step > 1)
        for count, step, size in zip(x.shape[-2:], stride, kernel, strict=True)
    ]
    padding = int(g.chance(0.3) and min(spans) > 2)
    image = tuple(span - 2 * padding for span in spans)
    options = _patch_options(_Window(kernel, stride, padding, dilation))
    return g.layer_or_function("Fold", "fold", g.let(f"{x}.flatten(-2)"), image, kernel, **options)


@operator(weight=1, ranks=ranks(1, 5))
def tensor_unfold(g: Builder, x: Variable) -> str:
    axis = g.axis(x)
    return f"{x}.unfold({axis}, {min(x.shape[axis], g.pick(2, 3, 1))}, {g.pick(1, 2, 3)})"
