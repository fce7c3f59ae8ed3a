"""Operators that change an image's size: interpolation, pads and pixel shuffles."""

from __future__ import annotations

from functools import partial

from fxmend.testing.builder import Builder
from fxmend.testing.operators.table import add, operator, ranks
from fxmend.testing.script import OMIT, Variable, call


def _interpolate(mode: str, g: Builder, x: Variable) -> str:
    sizes = x.shape[2:]
    options: dict[str, object] = {}
    if g.chance(0.45):
        options["size"] = tuple(g.pick(2 * s, s + 3, s, max(1, s // 2), 5, 1) for s in sizes)
    else:
        shrunk = 0.5 if min(sizes) > 1 else 2.0
        uneven = (1.0,) * (len(sizes) - 1) + (2.0,)
        options["scale_factor"] = g.pick(2, 2, 2.0, 3, 1.5, shrunk, uneven)
        options["recompute_scale_factor"] = g.maybe(True, 0.1)
    options["mode"] = g.maybe(repr(mode)) if mode == "nearest" else repr(mode)
    if mode.endswith(("linear", "cubic")):
        options["align_corners"] = g.pick(OMIT, False, True)
    if mode in ("bilinear", "bicubic") and g.chance(0.08):
        return call("F.interpolate", x, **options, antialias=True)
    return g.layer_or_function("Upsample", "interpolate", x, **options)


for _mode, _ranks, _weight in (
    ("nearest", ranks(3, 5), 4),
    ("nearest-exact", ranks(3, 5), 1),
    ("area", ranks(3, 5), 1),
    ("linear", ranks(3, 3), 1),
    ("bilinear", ranks(4, 4), 4),
    ("bicubic", ranks(4, 4), 1),
    ("trilinear", ranks(5, 5), 1),
):
    _name = f"interpolate_{_mode.replace('-', '_')}"
    add(_name, partial(_interpolate, _mode), ranks=_ranks, weight=_weight, longest=32)


@operator(weight=1, ranks=[4])
def grid_sample(g: Builder, x: Variable) -> str:
    shape = (x.shape[0], g.pick(3, 4, 1), g.pick(5, 2), 2)
    return call(
        "F.grid_sample",
        x,
        g.given(f"torch.rand({shape}) * 2.2 - 1.1", "grid"),
        padding_mode=g.pick(OMIT, "'border'", "'reflection'"),
        align_corners=g.pick(False, True),
    )


@operator(weight=4, ranks=ranks(1))
def pad_constant(g: Builder, x: Variable) -> str:
    amounts = [g.pick(1, 0, 2) for _ in range(2 * min(x.rank, g.pick(1, 2, 2, 3, 4)))]
    return call("F.pad", x, tuple(amounts), value=g.pick(OMIT, OMIT, 0.0, 1.5, -1))


@operator(weight=1, ranks=ranks(1), least={-1: 3})
def pad_negative(g: Builder, x: Variable) -> str:
    amounts = g.pick((-1, 0), (0, -1), (-1, -1), (-1, 2), (1, -2))
    return call("F.pad", x, amounts + ((1, 0) if g.chance(0.4) and x.rank > 1 else ()))


def _pad(mode: str, layer: str, g: Builder, x: Variable) -> str:
    axes = min(3, max(1, x.rank - g.pick(2, 2, 2, 1)))
    sizes = x.shape[::-1][:axes]
    amounts = tuple(min(size - 1, g.pick(1, 2, 0, 3)) for size in sizes for _ in range(2))
    if g.chance(0.4):
        evenly = min(amounts[0], min(sizes) - 1)
        return f"{g.layer('pad', f'nn.{layer}Pad{axes}d({g.pick(amounts, evenly)})')}({x})"
    return g.call("F.pad", x, amounts, mode=repr(mode))


for _mode, _layer, _weight in (
    ("reflect", "Reflection", 2),
    ("replicate", "Replication", 2),
    ("circular", "Circular", 1),
):
    add(f"pad_{_mode}", partial(_pad, _mode, _layer), ranks=ranks(2, 5), weight=_weight)


@operator(ranks=ranks(4, 5), unbatched=True, multiple={-3: 4})
def pixel_shuffle(g: Builder, x: Variable) -> str:
    factor = g.pick(*(f for f in (2, 2, 2, 3, 4, 1) if x.shape[-3] % f**2 == 0))
    return g.layer_or_function("PixelShuffle", "pixel_shuffle", x, factor)


@operator(ranks=ranks(4, 5), unbatched=True, multiple={-2: 2, -1: 2})
def pixel_unshuffle(g: Builder, x: Variable) -> str:
    factor = g.pick(*(f for f in (2, 2, 2, 3, 4, 1) if x.shape[-1] % f == x.shape[-2] % f == 0))
    return g.layer_or_function("PixelUnshuffle", "pixel_unshuffle", x, factor)


@operator(weight=1, multiple={-3: 2}, ranks=[4])
def channel_shuffle(g: Builder, x: Variable) -> str:
    batch, channels, height, width = x.shape
    by_views = f"{x}.reshape({batch}, 2, {channels // 2}, {height}, {width}).transpose(1, 2)"
    return g.pick(f"{by_views}.reshape({x.shape})", f"F.channel_shuffle({x}, 2)")
