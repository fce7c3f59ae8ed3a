"""Convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_FLOAT, QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import IMAGE, Witness, conv
from fxmend.passes.col_im import im2col
from fxmend.passes.forms.convolving import (
    Geometry,
    biased,
    by_geometry,
    convolved,
    geometry_of,
    is_depthwise,
    is_transposed,
    margins_of,
    padded,
    spatial,
    with_explicit_padding,
)
from fxmend.passes.forms.pieces import raised, take
from fxmend.passes.graph.ops import CONVOLUTIONS, Ops, ops
from fxmend.passes.graph.tensors import example_shape, per_axis
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.depthwise import (
    DilatedDepthwise,
    SmallDepthwiseTiles,
    StridedChannelMultiplier,
)
from fxmend.passes.rules.padding import behind_zero_pad
from fxmend.passes.rules.transposed import GroupedTransposed, WideOutputPadding, overlap_added


class UnevenSamePadding(Rule):
    """`padding="same"` with an even kernel becomes a pad whose value is left out.

    The pad builder reads the value all the same, and raises "tuple index out of range".
    """

    code: str = "CNV001"
    ops: Ops = ops("conv1d conv2d conv3d")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "spells the padding out"
    witness = Witness(lambda x, w: F.conv2d(x, w, padding="same"), IMAGE, w=(4, 3, 4, 4))

    def check(self, call: Call) -> Violation | None:
        if any(before != after for before, after in margins_of(call)):
            return Violation(
                f"'same' padding is uneven for the kernel {list(call.weight.shape[2:])}"
            )
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return with_explicit_padding(call)


class KernelFromInput(Rule):
    """QNN takes a convolution's filter and bias from the program's weights, never from an input.

    Template matching and dynamic filters trip the builder's assertion.
    """

    code: str = "CNV002"
    ops: Ops = CONVOLUTIONS
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "multiplies the unfolded image by the kernel"
    witness = Witness(F.conv2d, IMAGE, (2, 3, 2, 4))

    def check(self, call: Call) -> Violation | None:
        for name in ("weight", "bias"):
            if call[name] is not None and not call.producer(name).is_constant:
                return Violation(f"the {name} of {call.name} depends on the model's inputs")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if call.producer("weight").is_constant:
            return call.rewritten(_bias_apart, call.node.target)
        if call.weight.dim() == 5:
            if is_transposed(call):
                raise Declined("the convolution is 3-D and transposed")
            return by_geometry(_by_planes, call)
        return by_geometry(_by_matmul, call, is_transposed(call), list(call.result.shape))


def _bias_apart(target: Any, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
    return biased(target(x, weight, None, *rest), bias, weight.dim() - 2)


def _by_matmul(
    x: Tensor, weight: Tensor, bias: Any, geometry: Geometry, transposed: bool, shape: list[int]
) -> Tensor:
    stride, margins, dilation, groups = geometry
    axes = weight.dim() - 2
    kernel, stride, dilation = ([1, *v][-2:] for v in (weight.shape[2:], stride, dilation))
    margins = [(0, 0), *margins][-2:]
    images = x.reshape(-1, x.shape[-axes - 1], *[1, *x.shape[-axes:]][-2:])
    filters = weight.reshape(1, groups, weight.shape[0] // groups, -1)
    if transposed:
        columns = filters.transpose(2, 3) @ images.reshape(
            images.shape[0], groups, filters.shape[2], -1
        )
        flat, wanted = Geometry(stride, margins, dilation, groups), [1, *shape[-axes:]][-2:]
        result = overlap_added(columns.flatten(1, 2), images.shape[2:], kernel, flat, wanted)
    else:
        columns = im2col(padded(images, margins), kernel, dilation, [0, 0], stride)
        result = filters @ columns.reshape(images.shape[0], groups, filters.shape[3], -1)
    return biased(result.reshape(shape), bias, axes)


class GroupedVolume(Rule):
    """QNN has no depthwise 3-D convolution, and refuses a dilated or grouped one.

    The builder asserts "DepthWise only supports Conv2d"; the others run on the CPU.
    """

    code: str = "CNV003"
    ops: Ops = ops("conv3d convolution")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "sums 2-D convolutions over the depth of the kernel"
    witness = Witness(lambda x, w: F.conv3d(x, w, groups=4), (1, 4, 4, 5, 6), w=(4, 1, 3, 3, 3))

    def check(self, call: Call) -> Violation | None:
        if call.weight.dim() != 5 or is_transposed(call):
            return None
        if call.groups > 2 and call.weight.shape[1] == 1:
            return Violation("the 3-D convolution is depthwise")
        if call.groups > 1 or set(call.dilation) != {1}:
            return Violation("the 3-D convolution is grouped or dilated", Effect.CPU_FALLBACK)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return by_geometry(_by_planes, call)


def _by_planes(x: Tensor, weight: Tensor, bias: Any, geometry: Geometry) -> Tensor:
    stride, margins, dilation, groups = geometry
    flat = Geometry(stride[1:], margins[1:], dilation[1:], groups)
    volume = padded(raised(x, 5), [margins[0], (0, 0), (0, 0)]).transpose(1, 2)
    depth = (volume.shape[1] - dilation[0] * (weight.shape[2] - 1) - 1) // stride[0] + 1
    total = None
    for tap in range(weight.shape[2]):
        planes = take(volume, 1, [tap * dilation[0] + i * stride[0] for i in range(depth)])
        term = convolved(planes.flatten(0, 1), weight[:, :, tap], None if tap else bias, flat)
        total = term if total is None else total + term
    assert total is not None
    result = total.reshape(-1, depth, *total.shape[1:]).transpose(1, 2)
    return result if x.dim() == 5 else result.squeeze(0)


class DilatedOverMemory(Rule):
    """An fp16 dilated convolution that does not fit the NPU's memory compiles, and hangs a device.

    One output pixel needs the weights and its whole receptive field on the chip at once. The
    emulator does not show it. Source: `warn_if_dilated_conv_may_not_fit_vtcm` in ExecuTorch's
    `backends/qualcomm/partition/utils.py`.
    """

    code: str = "CNV004"
    ops: Ops = ops("conv1d conv2d convolution")
    effect: Effect = Effect.DEVICE_RISK
    scope: Scope = QNN_FLOAT
    remedy: str = "splits it along its input channels, and sums the parts"

    def check(self, call: Call) -> Violation | None:
        if (parts := _parts_needed(call)) > 1:
            return Violation(f"the dilated convolution needs about {parts} times the NPU's memory")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return by_geometry(_in_parts, call, _parts_needed(call))


def _parts_needed(call: Call) -> int:
    chip, axes = call.target.chip, call.weight.dim() - 2
    if not chip or is_transposed(call) or call.groups != 1 or set(call.dilation) == {1}:
        return 1
    spans = zip(
        example_shape(call.input)[-axes:],
        margins_of(call),
        spatial(call, "dilation"),
        call.weight.shape[2:],
        strict=True,
    )
    field = math.prod(min(size + sum(margin), d * (k - 1) + 1) for size, margin, d, k in spans)
    needed = 2 * (call.weight.shape[1] * field + call.weight.numel())
    return int(min(call.weight.shape[1], math.ceil(needed / (chip.vtcm_mb * 2**20))))


def _in_parts(x: Tensor, weight: Tensor, bias: Any, geometry: Geometry, parts: int) -> Tensor:
    pieces = zip(x.chunk(parts, x.dim() - weight.dim() + 1), weight.chunk(parts, 1), strict=True)
    first, *rest = (
        convolved(piece, part, None if i else bias, geometry)
        for i, (piece, part) in enumerate(pieces)
    )
    return sum(rest, first)


class WindowInThePadding(Rule):
    """HTP reads garbage for a window that lies wholly in a convolution's padding.

    Whether it does depends on the stride and the precision. A zero pad in front counts as padding.
    """

    code: str = "CNV007"
    ops: Ops = ops("conv1d conv2d conv3d convolution")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "computes only the windows that touch the image, and pads the result"
    witness = Witness(lambda x, w: F.conv2d(x, w, padding=3), IMAGE, w=(4, 3, 2, 2))

    def check(self, call: Call) -> Violation | None:
        if is_transposed(call):
            return None
        spans = zip(self._whole(call)[1].margins, _spans(call.weight, call.dilation), strict=True)
        # The depth of a volume is not affected.
        if not any(before >= span for (before, _), span in list(spans)[-2:]):
            return None
        strides, pointwise = spatial(call, "stride")[-2:], call.weight.shape[2:].numel() == 1
        if call.precision.quantized or set(call.dilation) != {1}:
            wrong = False
        else:
            wrong = not pointwise and (min if is_depthwise(call) else max)(strides) == 1
        message = f"a window of {call.name} lies wholly in the padding"
        return Violation(message) if wrong else Violation.precaution(message, Feature.TIDYING)

    def rewrite(self, call: Call) -> Rewrite:
        image, geometry = self._whole(call)
        shape = list(call.result.shape)
        return Rewrite(_near_the_image, image, call["weight"], call["bias"], geometry, shape)

    @staticmethod
    def _whole(call: Call) -> tuple[Node, Geometry]:
        image, more = behind_zero_pad(call, call.weight.dim() - 2)
        margins = [(a + c, b + d) for (a, b), (c, d) in zip(margins_of(call), more, strict=True)]
        return image, geometry_of(call)._replace(margins=margins)


def _spans(weight: Tensor, dilation: Sequence[int]) -> list[int]:
    """How many places of each axis a window reaches over."""
    steps = per_axis(dilation, weight.dim() - 2)
    return [step * (size - 1) + 1 for step, size in zip(steps, weight.shape[2:], strict=True)]


def _near_the_image(
    x: Tensor, weight: Tensor, bias: Any, geometry: Geometry, shape: list[int]
) -> Tensor:
    axes, inner, outer = weight.dim() - 2, [], []
    spans = _spans(weight, geometry.dilation)
    for size, count, span, stride, (before, _) in zip(
        x.shape[-axes:], shape[-axes:], spans, geometry.stride, geometry.margins, strict=True
    ):
        first, last = max(0, (before - span) // stride + 1), (before + size - 1) // stride
        last = min(last, count - 1)
        if last < first:
            raise Declined("no window touches the image")
        inner.append((before - first * stride, last * stride + span - before - size))
        outer.append((first, count - 1 - last))
    bare = convolved(padded(x, inner), weight, None, geometry._replace(margins=[(0, 0)] * axes))
    return biased(padded(bare, outer), bias, axes)


class OnePaddedWindow(Rule):
    """HTP takes a convolution for a linear layer where its one window has the image's size.

    It does so even where padding shifts the window, and then gives zeros.
    """

    code: str = "CNV012"
    ops: Ops = ops("conv1d conv2d")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_FLOAT
    remedy: str = "multiplies the unfolded image by the kernel"
    witness = Witness(lambda x, w: F.conv1d(x, w, stride=3, padding=1), (1, 2, 3), w=(6, 2, 3))

    def check(self, call: Call) -> Violation | None:
        kernel = call.weight.shape[2:]
        sizes, counts = (example_shape(t)[-len(kernel) :] for t in (call.input, call.result))
        shifted = any(before for before, _ in margins_of(call))
        if shifted and call.groups == 1 and tuple(sizes) == kernel and set(counts) == {1}:
            return Violation(f"the one window of {call.name} begins in the padding")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return by_geometry(_by_matmul, call, False, list(call.result.shape))


class WideKernelOnShortRow(Rule):
    """HTP folds a single row into eight, and a window then reaches only into the next of those.

    That holds for a convolution that keeps the row's length, where 8 divides it.
    """

    code: str = "CNV013"
    ops: Ops = ops("conv1d conv2d")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_FLOAT
    remedy: str = "computes one more place, and crops it"
    witness = Witness(lambda x, w: F.conv1d(x, w, padding=2), (1, 6, 8), w=(6, 6, 5))

    def check(self, call: Call) -> Violation | None:
        sizes = example_shape(call.input)
        is_row = call.weight.dim() == 3 or sizes[-2] == call.weight.shape[2] == 1
        width, reach = sizes[-1], max(margins_of(call)[-1])
        keeps = spatial(call, "stride")[-1] == 1 and example_shape(call.result)[-1] == width
        if is_row and keeps and not is_depthwise(call) and not width % 8 and reach > width // 8:
            return Violation(f"{call.name} reaches {reach} places along a row of {width}")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return by_geometry(_one_place_more, call, call.result.shape[-1])


def _one_place_more(x: Tensor, weight: Tensor, bias: Any, geometry: Geometry, width: int) -> Tensor:
    *others, (before, after) = geometry.margins
    wider = geometry._replace(margins=[*others, (before, after + 1)])
    return take(convolved(x, weight, bias, wider), -1, range(width))


class UnbatchedConvolution(Rule):
    """A convolution gets its batch axis only after the quantizer has run.

    The new reshapes have no encodings, so the convolution lands on the CPU with integer weights.
    """

    code: str = "CNV008"
    ops: Ops = CONVOLUTIONS
    effect: Effect = Effect.CRASH
    scope: Scope = QNN_QUANTIZED
    remedy: str = "gives the image a batch axis"
    witness = Witness(lambda x, conv: conv(x), IMAGE[1:], conv=conv)

    def check(self, call: Call) -> Violation | None:
        if call.input.dim() < call.weight.dim():
            return Violation(f"the input of {call.name} has no batch axis")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return call.rewritten(_as_batch_of_one, call.node.target)


def _as_batch_of_one(target: Any, x: Tensor, *arguments: Any) -> Tensor:
    result = target(raised(x, x.dim() + 1), *arguments)
    return result.reshape(result.shape[1:])


class Convolutions(RuleSet):
    preconditions: tuple[Rule, ...] = (
        KernelFromInput(),
        GroupedVolume(),
        UnevenSamePadding(),
        DilatedOverMemory(),
        DilatedDepthwise(),
        StridedChannelMultiplier(),
        SmallDepthwiseTiles(),
        WindowInThePadding(),
        OnePaddedWindow(),
        WideKernelOnShortRow(),
        GroupedTransposed(),
        WideOutputPadding(),
        UnbatchedConvolution(),
    )
