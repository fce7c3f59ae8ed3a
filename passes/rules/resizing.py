"""Resizing by `F.interpolate`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.interpolating import Filter, interpolated, kernels_fuse
from fxmend.passes.forms.pieces import take_each, with_size
from fxmend.passes.graph.ops import Ops, aten, ops
from fxmend.passes.graph.tensors import is_static
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

NEAREST = ops(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d"
    " _upsample_nearest_exact2d _upsample_nearest_exact3d"
)
_WITHOUT_BUILDER = ops(
    "upsample_linear1d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)


def _along(call: Call, axis: int, lines: Tensor) -> Tensor:
    """What the call makes of each of `lines` along one spatial axis, the others being of size 1."""
    axes = call.input.dim() - 2
    given = dict(
        call.arguments, input=lines.reshape(1, len(lines), *with_size([1] * axes, axis, -1))
    )
    for name, value in call.arguments.items():
        if name in ("output_size", "scale_factors") and value is not None:
            given[name] = with_size([1] * axes, axis, value[axis])
    if "scale_factors" not in given:
        scales = [name for name in given if name.startswith("scales")]
        given |= {name: None for place, name in enumerate(scales) if place != axis}
    return call.node.target(*given.values()).reshape(len(lines), -1)  # type: ignore[operator]


def spatial_sizes(call: Call) -> list[tuple[int, int]]:
    return list(zip(call.input.shape[2:], call.result.shape[2:], strict=True))


def picked_places(call: Call, axis: int) -> list[int]:
    places = torch.arange(float(call.input.shape[2 + axis]))[None]
    return _along(call, axis, places)[0].long().tolist()


def _picked_in_fp16(call: Call) -> list[float]:
    ((old, new),), (factor,) = spatial_sizes(call), factors_of(call)
    step = torch.tensor(1 / factor if factor else old / new, dtype=torch.float16)
    return (torch.arange(new).half() * step).floor().tolist()


class NearestPicksOthers(Rule):
    """QNN's nearest resize always uses half-pixel centres, and PyTorch's does not.

    They agree only for whole upscaling factors. The exact and 3-D forms have no builder, and become
    index arithmetic on the CPU. The 1-D form computes its places in fp16, where they round to a
    neighbour or past the end.
    """

    code: str = "RSZ001"
    ops: Ops = NEAREST
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "picks the pixels with one index_select for each axis"
    witness = Witness(lambda x: F.interpolate(x, scale_factor=0.5), (1, 3, 8, 10))

    def check(self, call: Call) -> Violation | None:
        if call.op not in ops("upsample_nearest1d upsample_nearest2d"):
            return Violation(f"QNN has no builder for {call.name}", Effect.CPU_FALLBACK)
        flat = call.op is aten.upsample_nearest1d
        for axis, (old, new) in enumerate(spatial_sizes(call)):
            picked = picked_places(call, axis)
            message = f"QNN picks other pixels in a nearest resize from {old} to {new}"
            if flat and (rounded := _picked_in_fp16(call)) != picked:
                return Violation(message, Effect.CRASH if rounded[-1] >= old else None)
            if picked != [(2 * i + 1) * old // (2 * new) for i in range(new)]:
                return Violation(message, quiet=flat)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        picks = [(2 + axis, picked_places(call, axis)) for axis in range(call.input.dim() - 2)]
        return Rewrite(take_each, call["input"], picks)


def factors_of(call: Call) -> list[float | None]:
    """The scale factor that the call gives for each spatial axis."""
    each = [value for name, value in call.arguments.items() if name.startswith("scales")]
    return list(call.get("scale_factors") or each or [None] * (call.input.dim() - 2))


class ByTaps(Rule):
    remedy: str = "gathers and weighs the neighbours along each axis"

    def rewrite(self, call: Call) -> Rewrite:
        if not call.input.is_floating_point():
            raise Declined("it resizes integers")
        cubic, antialias = "cubic" in call.name, call.name.endswith("_aa")
        how = Filter(cubic, antialias, call.align_corners, kernels_fuse(cubic))
        sizes, coarse = call.result.shape[2:], call.precision.activation_bits == 8
        return Rewrite(interpolated, call["input"], sizes, factors_of(call), how, coarse)


class FractionalScale(ByTaps):
    """QNN and XNNPACK take the ratio of the sizes for a resize's scale, and ignore `scale_factor`.

    The two differ where the scaled size had to be rounded down.
    """

    code: str = "RSZ002"
    ops: Ops = ops("upsample_bilinear2d upsample_bicubic2d")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend=("qnn", "xnnpack"))
    witness = Witness(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), (1, 3, 5, 7))

    def check(self, call: Call) -> Violation | None:
        if call.align_corners or (
            call.op is aten.upsample_bicubic2d and call.target.backend != "qnn"
        ):
            return None
        for (old, new), factor in zip(spatial_sizes(call), factors_of(call), strict=True):
            if factor and isinstance(old, int) and old > 1 and abs(new / factor - old) > 1e-3:
                return Violation(f"scale_factor={factor:g} is not the ratio of {new} to {old}")
        return None


class ResizeWithoutBuilder(ByTaps):
    """QNN has no linear, trilinear or antialiased resize.

    The 1-D form becomes index arithmetic that HTP gets wrong, since its casts to integers round.
    """

    code: str = "RSZ003"
    ops: Ops = _WITHOUT_BUILDER
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    witness = Witness(lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"), (1, 2, 3, 4, 5))

    def check(self, call: Call) -> Violation | None:
        resizes = any(old not in (1, new) for old, new in spatial_sizes(call))
        wrong = call.op is aten.upsample_linear1d and resizes and not call.precision.quantized
        return Violation(
            f"QNN has no builder for {call.name}", Effect.WRONG_RESULT if wrong else None
        )


class DynamicAntialiasing(ByTaps):
    """The CPU's antialiased resize checks its result's shape, and never adapts it.

    So a result with a dynamic size fails at all sizes but the greatest. The fix needs a fixed
    height and width.
    """

    code: str = "RSZ004"
    ops: Ops = ops("_upsample_bilinear2d_aa")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend=("xnnpack", "portable"))
    witness = Witness(
        lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
        (2, 3, 6, 7),
        target="xnnpack",
        dynamic_shapes={"inputs": ({0: torch.export.Dim("batch", max=8)},)},
    )

    def check(self, call: Call) -> Violation | None:
        return None if is_static(call.result) else Violation(f"{call.name} gives a dynamic size")


class Resizing(RuleSet):
    preconditions: tuple[Rule, ...] = (
        NearestPicksOthers(),
        FractionalScale(),
        ResizeWithoutBuilder(),
        DynamicAntialiasing(),
    )
