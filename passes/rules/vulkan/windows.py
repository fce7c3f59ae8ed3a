"""Convolutions, pools and resizes on Vulkan."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import VULKAN, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.convolving import (
    Geometry,
    by_geometry,
    by_products,
    convolved,
    geometry_of,
    is_transposed,
    spatial,
    with_explicit_padding,
)
from fxmend.passes.forms.pieces import take, take_each
from fxmend.passes.graph.ops import CONVOLUTIONS, Ops, aten, call_by_name, ops
from fxmend.passes.graph.tensors import per_axis
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.resizing import NEAREST, ByTaps, factors_of, picked_places, spatial_sizes
from fxmend.passes.rules.transposed import spread_out
from fxmend.passes.rules.vulkan.weights import stays_on_cpu

_TEXEL, _SMALL_BATCH = 4, 8
_WINDOW = ("kernel_size", "stride", "padding", "dilation")


def _is_plain_image(call: Call) -> bool:
    return call.weight.dim() == 4 and not is_transposed(call) and not stays_on_cpu(call)


def _is_depthwise(call: Call) -> bool:
    return tuple(call.weight.shape[:2]) == (call.groups, 1)


def _by_products(call: Call) -> Rewrite:
    if is_transposed(call) or call.weight.dim() > 4:
        raise Declined("it is transposed, or of volumes")
    return by_geometry(by_products, call)


class _OnConvolutions(Rule):
    ops: Ops = CONVOLUTIONS
    scope: Scope = VULKAN


class PointwiseRow(_OnConvolutions):
    """A 1-D convolution with a kernel of 1 ignores its stride and padding, and refuses groups."""

    code: str = "VLK005"
    effect: Effect = Effect.WRONG_RESULT
    remedy: str = "uses a batched product"
    witness = Witness(lambda x, w: F.conv1d(x, w, stride=2), (1, 4, 9), w=(3, 4, 1))

    def check(self, call: Call) -> Violation | None:
        if tuple(call.weight.shape[2:]) != (1,) or is_transposed(call):
            return None
        stride, margins, _, groups = geometry_of(call)
        if groups > 1:
            return Violation(f"conv1d has a kernel of 1 and groups={groups}", Effect.CRASH)
        skips = (stride[0] > 1 and call.result.shape[-1] > 1) or any(margins[0])
        return Violation("conv1d has a kernel of 1, and a stride or padding") if skips else None

    def rewrite(self, call: Call) -> Rewrite:
        return _by_products(call)


class TransposedArguments(_OnConvolutions):
    """A transposed convolution refuses a dilation, and ignores its groups.

    In the fix an infinite weight meets the zeros between the pixels.
    """

    code: str = "VLK006"
    effect: Effect = Effect.WRONG_RESULT
    remedy: str = "convolves the image with zeros between its pixels, which needs finite weights"
    exact: bool = False
    witness = Witness(
        lambda x, w: F.conv_transpose2d(x, w, stride=2, groups=4), (1, 4, 5, 5), w=(4, 1, 3, 3)
    )

    def check(self, call: Call) -> Violation | None:
        if not is_transposed(call) or stays_on_cpu(call):
            return None
        if max(dilation := spatial(call, "dilation")) > 1:
            return Violation(f"{call.name} has dilation={dilation}", Effect.CRASH)
        return Violation(f"{call.name} has groups={call.groups}") if call.groups > 1 else None

    def rewrite(self, call: Call) -> Rewrite:
        if not is_transposed(call):
            raise Declined("it is not transposed")
        return by_geometry(spread_out, call, list(call.result.shape))


class UnevenGroups(_OnConvolutions):
    """A texel holds four channels, and a group must be whole texels unless it is one channel.

    A 1x1 convolution ignores its groups.
    """

    code: str = "VLK007"
    effect: Effect = Effect.WRONG_RESULT
    remedy: str = "repeats the channels for a depthwise convolution, or uses a batched product"
    witness = Witness(lambda x, w: F.conv2d(x, w, groups=2), (1, 6, 6, 7), w=(4, 3, 3, 3))

    def check(self, call: Call) -> Violation | None:
        if call.groups == 1 or not _is_plain_image(call) or _is_depthwise(call):
            return None
        outputs, inputs, *kernel = call.weight.shape
        if inputs % _TEXEL or outputs // call.groups % _TEXEL or kernel == [1, 1]:
            return Violation(
                f"a {kernel[0]}x{kernel[1]} conv2d has groups of {inputs} inputs and"
                f" {outputs // call.groups} outputs"
            )
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if call.weight.shape[1] == 1 and not is_transposed(call):
            return by_geometry(_with_repeated_channels, call)
        return _by_products(call)


def _with_repeated_channels(x: Tensor, weight: Tensor, bias: Any, geometry: Geometry) -> Tensor:
    outputs = int(weight.shape[0])
    channels = [output * geometry.groups // outputs for output in range(outputs)]
    repeated = take(x, 1 - weight.dim(), channels)
    return convolved(repeated, weight, bias, geometry._replace(groups=outputs))


class DepthwiseStride(_OnConvolutions):
    """Where its stride is not its dilation, a depthwise convolution must be 3x3 or 5x5."""

    code: str = "VLK008"
    effect: Effect = Effect.CRASH
    remedy: str = "uses a batched product"
    witness = Witness(lambda x, w: F.conv2d(x, w, stride=2, groups=4), (1, 4, 8, 6), w=(4, 1, 2, 2))

    def check(self, call: Call) -> Violation | None:
        if not (_is_plain_image(call) and _is_depthwise(call)):
            return None
        stride, _, dilation, _ = geometry_of(call)
        if stride == dilation or tuple(call.weight.shape[2:]) in ((3, 3), (5, 5)):
            return None
        return Violation(f"a depthwise conv2d has stride={stride} and dilation={dilation}")

    def rewrite(self, call: Call) -> Rewrite:
        return _by_products(call)


class BatchedConvolution(_OnConvolutions):
    """Vulkan leaves a convolution of several images to the CPU. The fix is for up to eight."""

    code: str = "VLK009"
    effect: Effect = Effect.CPU_FALLBACK
    remedy: str = "convolves each image by itself"
    witness = Witness(F.conv2d, (2, 3, 6, 7), weight=(4, 3, 3, 3))

    def check(self, call: Call) -> Violation | None:
        if not stays_on_cpu(call):
            return None
        return Violation(f"vulkan does not take {call.name} of {list(call.input.shape)}")

    def rewrite(self, call: Call) -> Rewrite:
        batch = call.input.shape[0]
        if (call.weight.dim(), call.input.dim()) != (4, 4) or not isinstance(batch, int):
            raise Declined("it is not of a fixed number of images")
        if not 1 < batch <= _SMALL_BATCH:
            raise Declined(f"the batch has {batch} images")
        return Rewrite(_image_by_image, call.node.target, call.arguments)


def _image_by_image(target: Any, given: dict[str, Any]) -> Tensor:
    images = (given["input"].narrow(0, place, 1) for place in range(len(given["input"])))
    return torch.cat([call_by_name(target, {**given, "input": image}) for image in images])


class NamedPadding(_OnConvolutions):
    """`padding="valid"` becomes a list of one number, and Vulkan reads two."""

    code: str = "VLK025"
    effect: Effect = Effect.CRASH
    remedy: str = "spells each argument out for both axes"
    witness = Witness(lambda x, w: F.conv2d(x, w, padding="valid"), (1, 3, 6, 7), w=(4, 3, 3, 3))

    def check(self, call: Call) -> Violation | None:
        if not _is_plain_image(call):
            return None
        short = (
            name for name in _WINDOW[1:] if call.get(name) == "valid" or len(call.get(name)) == 1
        )
        name = next(short, None)
        return Violation(f"{call.name} has {name}={call.get(name)!r}") if name else None

    def rewrite(self, call: Call) -> Rewrite:
        if is_transposed(call):
            raise Declined("it is transposed")
        return with_explicit_padding(call)


class PoolArguments(Rule):
    """Vulkan reads two numbers from each of a pool's arguments, and export leaves some out."""

    code: str = "VLK010"
    ops: Ops = ops("avg_pool2d max_pool2d max_pool2d_with_indices")
    effect: Effect = Effect.CRASH
    scope: Scope = VULKAN
    remedy: str = "spells each argument out for both axes"
    witness = Witness(lambda x: F.max_pool2d(x, 2), (1, 3, 6, 8))

    def check(self, call: Call) -> Violation | None:
        short = (name for name in _WINDOW if name in call and len(call.get(name)) != 2)
        name = next(short, None)
        return Violation(f"{call.name} has {name}={call.get(name)}") if name else None

    def rewrite(self, call: Call) -> Rewrite:
        given = {name: call.get(name) or call.kernel_size for name in _WINDOW if name in call}
        return call.again(**{name: list(per_axis(value, 2)) for name, value in given.items()})


class NearestRounds(Rule):
    """Vulkan's nearest resize rounds the centres of the pixels, and PyTorch's takes their corners.

    The other nearest resizes become index arithmetic that does not lower, or does not load.
    """

    code: str = "VLK011"
    ops: Ops = NEAREST
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = VULKAN
    remedy: str = "picks the pixels with one index_select for each axis"
    witness = Witness(lambda x: F.interpolate(x, size=(6, 7)), (1, 3, 4, 5))

    def check(self, call: Call) -> Violation | None:
        if call.op is not aten.upsample_nearest2d:
            return Violation(f"vulkan has no {call.name}", Effect.CRASH)
        if fraction := _fraction(call):
            return Violation(fraction, Effect.CRASH)
        sizes = [(old, new) for old, new in spatial_sizes(call) if isinstance(old, int)]
        for axis, (old, new) in enumerate(sizes if len(sizes) == 2 else ()):
            if picked_places(call, axis) != [
                round((i + 0.5) * old / new - 0.5) for i in range(new)
            ]:
                return Violation(f"vulkan picks other pixels in a resize from {old} to {new}")
        # Each driver rounds a tie its own way.
        may_tie = len(sizes) == 2 and any(new % old for old, new in sizes)
        return Violation("the centres of pixels tie", quiet=True) if may_tie else None

    def rewrite(self, call: Call) -> Rewrite:
        picks = [(2 + axis, picked_places(call, axis)) for axis in range(call.input.dim() - 2)]
        return Rewrite(take_each, call["input"], picks)


def _fraction(call: Call) -> str | None:
    for (old, new), factor in zip(spatial_sizes(call), factors_of(call), strict=True):
        if factor and isinstance(old, int) and old * factor != new:
            return f"scale_factor={factor:g} is not the ratio of {new} to {old}"
    return None


class ResizeArguments(ByTaps):
    """Vulkan's bilinear resize needs a scale that gives whole sizes, and two pixels to align.

    The other filtered resizes become index arithmetic that does not lower, or does not load.
    """

    code: str = "VLK012"
    ops: Ops = ops("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d")
    effect: Effect = Effect.CRASH
    scope: Scope = VULKAN
    witness = Witness(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), (1, 3, 5, 7))

    def check(self, call: Call) -> Violation | None:
        if call.op is not aten.upsample_bilinear2d:
            return Violation(f"vulkan has no {call.name}")
        if fraction := _fraction(call):
            return Violation(fraction)
        if call.align_corners and any(isinstance(n, int) and n == 1 for n in call.result.shape[2:]):
            return Violation("align_corners divides by zero at a size of 1", Effect.WRONG_RESULT)
        return None
