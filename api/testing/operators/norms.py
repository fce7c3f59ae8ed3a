"""Norms, with statistics, weights and an eps that all show in the result."""

from __future__ import annotations

import math

from torch import Tensor

from fxmend.testing.builder import Builder
from fxmend.testing.operators.table import operator, ranks
from fxmend.testing.script import OMIT, Variable, call

_RANGES = {
    "weight": (0.5, 1.5),
    "bias": (-0.5, 0.5),
    "running_mean": (-0.5, 0.5),
    "running_var": (0.3, 2.0),
}


def _eps(g: Builder) -> object:
    return g.pick(OMIT, OMIT, 1e-6, 1e-3, 0.1, 0.5)


def _trained(g: Builder, x: Variable, layer: str, *args: object, **options: object) -> str:
    """A fresh norm is nearly the identity, which hides a dropped weight or statistic."""
    name = g.layer("norm", call(f"nn.{layer}", *args, eps=_eps(g), **options))
    for part, (low, high) in _RANGES.items():
        if getattr(g.evaluate(name), part, None) is not None:
            g.initialize(f"nn.init.uniform_({name}.{part}, {low}, {high})")
    return f"{name}({x})"


def _deviation(x: Variable, count: int) -> Tensor:
    """The standard deviation of each run of `count` elements."""
    return x.tensor.reshape(-1, count).std(-1, correction=0)


@operator(weight=8, ranks=ranks(2, 5))
def batch_norm(g: Builder, x: Variable) -> str:
    return _trained(
        g, x, f"BatchNorm{max(1, x.rank - 2)}d", x.shape[1], affine=g.maybe(False, 0.15)
    )


@operator(weight=6, ranks=ranks(1), least={-1: 4})
def layer_norm(g: Builder, x: Variable) -> str:
    shape = x.shape[-g.pick(1, 1, 1, 1, 2, 3) :]
    x = g.varied(x, _deviation(x, math.prod(shape)))
    if g.chance(0.25):
        weight, bias = (g.weight(*shape) if g.chance(0.5) else OMIT for _ in range(2))
        return g.call("F.layer_norm", x, shape, weight=weight, bias=bias, eps=_eps(g))
    options = {"elementwise_affine": g.maybe(False, 0.15), "bias": g.maybe(False, 0.15)}
    return _trained(g, x, "LayerNorm", shape, **options)


@operator(weight=3, ranks=ranks(3, 5), least={-1: 4})
def group_norm(g: Builder, x: Variable) -> str:
    channels = x.shape[1]
    groups = g.pick(*(count for count in (1, 2, 2, 3, 4, channels) if channels % count == 0))
    x = g.varied(x, _deviation(x, math.prod(x.shape[1:]) // groups))
    return _trained(g, x, "GroupNorm", groups, channels, affine=g.maybe(False, 0.2))


@operator(weight=3, ranks=ranks(3, 5), least={-1: 4})
def instance_norm(g: Builder, x: Variable) -> str:
    axes = min(3, x.rank - g.pick(2, 2, 2, 2, 2, 1))
    x = g.varied(x, _deviation(x, math.prod(x.shape[-axes:])))
    options = {"affine": g.maybe(True), "track_running_stats": g.maybe(True, 0.2)}
    return _trained(g, x, f"InstanceNorm{axes}d", x.shape[-axes - 1], **options)


@operator(ranks=ranks(1), least={-1: 4})
def rms_norm(g: Builder, x: Variable) -> str:
    shape = x.shape[-g.pick(1, 1, 1, 2) :]
    x = g.varied(x, x.tensor.square().mean(-1).sqrt())
    if g.chance(0.3):
        return f"{x} * torch.rsqrt({x}.pow(2).mean(-1, keepdim=True) + 1e-6)"
    return _trained(g, x, "RMSNorm", shape, elementwise_affine=g.maybe(False, 0.2))


@operator(ranks=ranks(2), least={-1: 3})
def normalize(g: Builder, x: Variable) -> str:
    axis = g.axis(x, [axis for axis, size in enumerate(x.shape) if size > 2])
    x = g.varied(x, x.tensor.square().mean(axis).sqrt())
    return g.call("F.normalize", x, p=g.pick(OMIT, 2, 1), dim=axis, eps=g.maybe(1e-6, 0.2))


@operator(weight=1, ranks=ranks(3, 5))
def local_response_norm(g: Builder, x: Variable) -> str:
    options = {"alpha": g.maybe(0.5, 0.7), "k": g.maybe(2.0)}
    return g.layer_or_function(
        "LocalResponseNorm", "local_response_norm", x, g.pick(3, 2), **options
    )


@operator(weight=1, ranks=ranks(2), least={-1: 4})
def cosine_similarity(g: Builder, x: Variable) -> str:
    x = g.varied(x, x.tensor.square().mean(-1).sqrt())
    return call("F.cosine_similarity", x, g.weight(*x.shape[-g.pick(1, 2) :]), dim=-1)
