"""Convolutions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.base import Pass
from fxmend.passes.call import Call
from fxmend.passes.col_im import col2im, im2col
from fxmend.passes.folding import LARGEST_CONSTANT
from fxmend.passes.forms import joined, raised, take
from fxmend.passes.ops import CONVOLUTIONS, Ops, call_by_name, ops
from fxmend.passes.rewrite import Declined, Rewrite
from fxmend.passes.rule import QNN, QNN_FLOAT, QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.rules.padding import behind_zero_pad
from fxmend.passes.tensors import example_shape, per_axis
from fxmend.passes.witness import IMAGE, Witness, conv


def _spatial(call: Call, name: str) -> tuple[int, ...]:
    return per_axis(call.get(name, 0), call.weight.dim() - 2)


def is_transposed(call: Call) -> bool:
    return bool(call.get("transposed", "transpose" in call.name))


def _margins(call: Call) -> list[tuple[int, int]]:
    """The padding before and after each spatial axis."""
    if not isinstance(call.padding, str):
        return [(amount, amount) for amount in _spatial(call, "padding")]
    spans = [
        d * (k - 1) for d, k in zip(_spatial(call, "dilation"), call.weight.shape[2:], strict=True)
    ]
    return [(span // 2, span - span // 2) if call.padding == "same" else (0, 0) for span in spans]


class _Geometry(NamedTuple):
    """How a convolution's windows lie, with one entry for each spatial axis."""

    stride: Sequence[int]
    margins: Sequence[tuple[int, int]]
    dilation: Sequence[int]
    groups: int


def _geometry(call: Call) -> _Geometry:
    stride, dilation = _spatial(call, "stride"), _spatial(call, "dilation")
    return _Geometry(stride, _margins(call), dilation, call.groups)


def _by(function: Callable[..., Tensor], call: Call, *extra: Any) -> Rewrite:
    return Rewrite(function, call["input"], call["weight"], call["bias"], _geometry(call), *extra)


def _padded(x: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    amounts = [amount for margin in reversed(margins) for amount in margin]
    return F.pad(x, amounts) if any(amounts) else x


def _explicit(x: Tensor, weight: Tensor, bias: Any, geometry: _Geometry) -> Tensor:
    stride, margins, dilation, groups = geometry
    x = _padded(x, [(0, after - before) for before, after in margins])
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(margins) - 1]
    return convolve(x, weight, bias, stride, [before for before, _ in margins], dilation, groups)


def with_explicit_padding(call: Call) -> Rewrite:
    return _by(_explicit, call)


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
        if any(before != after for before, after in _margins(call)):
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
            return _by(_by_planes, call)
        return _by(_by_matmul, call, is_transposed(call), list(call.result.shape))


def _bias_apart(target: Any, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
    return _biased(target(x, weight, None, *rest), bias, weight.dim() - 2)


def _biased(result: Tensor, bias: Tensor | None, axes: int) -> Tensor:
    return result if bias is None else result + raised(bias.reshape(-1, *[1] * axes), result.dim())


def _by_matmul(
    x: Tensor, weight: Tensor, bias: Any, geometry: _Geometry, transposed: bool, shape: list[int]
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
        wanted = [1, *shape[-axes:]][-2:]
        spans = zip(images.shape[2:], stride, dilation, kernel, strict=True)
        full = [(size - 1) * s + d * (k - 1) + 1 for size, s, d, k in spans]
        result = col2im(columns.flatten(1, 2), full, kernel, dilation, [0, 0], stride)
        crops = zip(margins, wanted, full, strict=True)
        result = _padded(
            result, [(-before, size + before - had) for (before, _), size, had in crops]
        )
    else:
        columns = im2col(_padded(images, margins), kernel, dilation, [0, 0], stride)
        result = filters @ columns.reshape(images.shape[0], groups, filters.shape[3], -1)
    return _biased(result.reshape(shape), bias, axes)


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
        return _by(_by_planes, call)


def _by_planes(x: Tensor, weight: Tensor, bias: Any, geometry: _Geometry) -> Tensor:
    stride, margins, dilation, groups = geometry
    flat = _Geometry(stride[1:], margins[1:], dilation[1:], groups)
    volume = _padded(raised(x, 5), [margins[0], (0, 0), (0, 0)]).transpose(1, 2)
    depth = (volume.shape[1] - dilation[0] * (weight.shape[2] - 1) - 1) // stride[0] + 1
    total = None
    for tap in range(weight.shape[2]):
        planes = take(volume, 1, [tap * dilation[0] + i * stride[0] for i in range(depth)])
        term = _explicit(planes.flatten(0, 1), weight[:, :, tap], None if tap else bias, flat)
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
        return _by(_in_parts, call, _parts_needed(call))


def _parts_needed(call: Call) -> int:
    chip, axes = call.target.chip, call.weight.dim() - 2
    if not chip or is_transposed(call) or call.groups != 1 or set(call.dilation) == {1}:
        return 1
    spans = zip(
        example_shape(call.input)[-axes:],
        _margins(call),
        _spatial(call, "dilation"),
        call.weight.shape[2:],
        strict=True,
    )
    field = math.prod(min(size + sum(margin), d * (k - 1) + 1) for size, margin, d, k in spans)
    needed = 2 * (call.weight.shape[1] * field + call.weight.numel())
    return int(min(call.weight.shape[1], math.ceil(needed / (chip.vtcm_mb * 2**20))))


def _in_parts(x: Tensor, weight: Tensor, bias: Any, geometry: _Geometry, parts: int) -> Tensor:
    pieces = zip(x.chunk(parts, x.dim() - weight.dim() + 1), weight.chunk(parts, 1), strict=True)
    first, *rest = (
        _explicit(piece, part, None if i else bias, geometry)
        for i, (piece, part) in enumerate(pieces)
    )
    return sum(rest, first)


def _is_depthwise(call: Call) -> bool:
    return call.groups > 2 and call.weight.shape[1] == 1 and not is_transposed(call)


class DilatedDepthwise(Rule):
    """HTP refuses a depthwise convolution that is both strided and dilated.

    It computes a dilated one wrongly where each input channel has several filters.
    """

    code: str = "CNV005"
    ops: Ops = ops("conv1d conv2d convolution")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "writes the dilation into the kernel as zeros"
    witness = Witness(
        lambda x, w: F.conv2d(x, w, stride=2, dilation=2, groups=3), IMAGE, w=(3, 1, 2, 2)
    )

    def check(self, call: Call) -> Violation | None:
        if not _is_depthwise(call) or call.weight.dim() == 5 or set(call.dilation) == {1}:
            return None
        if set(call.stride) != {1}:
            return Violation("the depthwise convolution is strided and dilated")
        if call.weight.shape[0] > call.groups:
            message = "the depthwise convolution is dilated, and multiplies its channels"
            return Violation(message, Effect.WRONG_RESULT)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return _by(_undilated, call)


def _undilated(x: Tensor, weight: Tensor, bias: Any, geometry: _Geometry) -> Tensor:
    for dim, step in enumerate(geometry.dilation, 2):
        taps = range(step * (weight.shape[dim] - 1) + 1)
        with_zero = joined([torch.zeros_like(weight.narrow(dim, 0, 1)), weight], dim)
        weight = take(with_zero, dim, [0 if tap % step else tap // step + 1 for tap in taps])
    return _explicit(x, weight, bias, geometry._replace(dilation=[1] * len(geometry.dilation)))


class StridedChannelMultiplier(Rule):
    """At some strides, HTP is wrong for a depthwise convolution that multiplies its channels.

    They are 2 in 1-D, and (1, 2), (2, 1) and (3, 3) in 2-D.
    """

    code: str = "CNV009"
    ops: Ops = ops("conv1d conv2d convolution")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "copies each channel for each of its filters first"
    witness = Witness(lambda x, w: F.conv1d(x, w, stride=2, groups=4), (1, 4, 9), w=(8, 1, 3))

    def check(self, call: Call) -> Violation | None:
        if not _is_depthwise(call) or call.weight.dim() == 5:
            return None
        stride = (1, *_spatial(call, "stride"))[-2:]
        if stride in ((1, 2), (2, 1), (3, 3)) and call.weight.shape[0] > call.groups:
            return Violation(f"a depthwise convolution multiplies its channels at stride {stride}")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if call.weight.shape[1] != 1:
            raise Declined("it is not depthwise")
        return _by(_one_filter_each, call)


def _one_filter_each(x: Tensor, weight: Tensor, bias: Any, geometry: _Geometry) -> Tensor:
    filters = weight.shape[0]
    channels = [place * geometry.groups // filters for place in range(filters)]
    copies = take(x, 1 - weight.dim(), channels)
    return _explicit(copies, weight, bias, geometry._replace(groups=filters))


class SmallDepthwiseTiles(Rule):
    """In 8 bits, HTP is wrong for a 1x1 or 2x2 depthwise kernel on few channels at stride 2."""

    code: str = "CNV010"
    ops: Ops = ops("conv2d convolution")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend="qnn", precisions=("8a8w",))
    remedy: str = "convolves at stride 1, and picks from the result"
    witness = Witness(lambda x, w: F.conv2d(x, w, stride=2, groups=3), IMAGE, w=(3, 1, 2, 2))

    def check(self, call: Call) -> Violation | None:
        few = _is_depthwise(call) and call.groups == call.weight.shape[0] <= 4
        if few and call.weight.shape[2:] in ((1, 1), (2, 2)) and _spatial(call, "stride") == (2, 2):
            return Violation(f"a small depthwise kernel halves {call.groups} channels")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return _by(_strided_afterwards, call)


def _strided_afterwards(x: Tensor, weight: Tensor, bias: Any, geometry: _Geometry) -> Tensor:
    axes = len(geometry.stride)
    result = _explicit(x, weight, bias, geometry._replace(stride=[1] * axes))
    for dim, step in enumerate(geometry.stride, -axes):
        result = take(result, dim, range(0, result.shape[dim], step))
    return result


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
        strides, pointwise = _spatial(call, "stride")[-2:], call.weight.shape[2:].numel() == 1
        if call.target.quantized or set(call.dilation) != {1}:
            wrong = False
        else:
            wrong = not pointwise and (min if _is_depthwise(call) else max)(strides) == 1
        if wrong or call.draft.is_ours:
            return Violation(f"a window of {call.name} lies wholly in the padding", quiet=not wrong)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        image, geometry = self._whole(call)
        shape = list(call.result.shape)
        return Rewrite(_near_the_image, image, call["weight"], call["bias"], geometry, shape)

    @staticmethod
    def _whole(call: Call) -> tuple[Node, _Geometry]:
        image, more = behind_zero_pad(call, call.weight.dim() - 2)
        margins = [(a + c, b + d) for (a, b), (c, d) in zip(_margins(call), more, strict=True)]
        return image, _geometry(call)._replace(margins=margins)


def _spans(weight: Tensor, dilation: Sequence[int]) -> list[int]:
    """How many places of each axis a window reaches over."""
    steps = per_axis(dilation, weight.dim() - 2)
    return [step * (size - 1) + 1 for step, size in zip(steps, weight.shape[2:], strict=True)]


def _near_the_image(
    x: Tensor, weight: Tensor, bias: Any, geometry: _Geometry, shape: list[int]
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
    bare = _explicit(_padded(x, inner), weight, None, geometry._replace(margins=[(0, 0)] * axes))
    return _biased(_padded(bare, outer), bias, axes)


class WideOutputPadding(Rule):
    """HTP takes a transposed convolution's `output_padding` only up to 1, and not with groups.

    Otherwise the graph cannot be prepared, or the last rows and columns hold garbage.
    """

    code: str = "CNV006"
    ops: Ops = ops("conv_transpose1d conv_transpose2d conv_transpose3d convolution")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "pads the result explicitly, and then adds the bias"
    witness = Witness(
        lambda x, w: F.conv_transpose2d(x, w, None, 3, 1, 2), (1, 4, 4, 4), w=(4, 4, 3, 3)
    )

    def check(self, call: Call) -> Violation | None:
        message = f"{call.name} has output_padding={call.output_padding}"
        if max(call.output_padding) > 1:
            return Violation(message, None if any(call.padding) else Effect.CRASH)
        if not any(call.output_padding):
            return None
        amounts = zip(_spatial(call, "output_padding"), _spatial(call, "padding"), strict=True)
        past_the_kernel = any(more > padding for more, padding in amounts)
        depthwise = call.groups == call.weight.shape[0] > 1 == call.weight.shape[1]
        one_channel = call.weight.shape[:2] == (1, 1) and not call.target.quantized
        if depthwise or (past_the_kernel and (call.groups > 1 or one_channel)):
            return Violation(f"{message} and groups={call.groups}")
        return Violation(message, quiet=True) if past_the_kernel and call.draft.is_ours else None

    def rewrite(self, call: Call) -> Rewrite:
        return _by(_padded_afterwards, call, _spatial(call, "output_padding"))


def _padded_afterwards(
    x: Tensor, weight: Tensor, bias: Any, geometry: _Geometry, extra: Any
) -> Tensor:
    stride, margins, dilation, groups = geometry
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(margins) - 1]
    whole = convolve(x, weight, None, stride, 0, 0, groups, dilation)
    amounts = [
        (-before, more - after) for (before, after), more in zip(margins, extra, strict=True)
    ]
    return _biased(_padded(whole, amounts), bias, len(margins))


class GroupedTransposed(Rule):
    """HTP is wrong for a grouped transposed convolution that is 3-D, or 2-D and quantized.

    A quantized filter has one scale for each output channel of a group, and HTP hands the scales to
    other channels. With fewer such channels than groups, it cannot prepare the graph.
    """

    code: str = "CNV011"
    ops: Ops = ops("conv_transpose2d conv_transpose3d")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "uses one group, with zeros in the filter between the old groups"
    witness = Witness(
        lambda x, w: F.conv_transpose3d(x, w, groups=2), (1, 4, 3, 4, 3), w=(4, 2, 3, 3, 3)
    )

    def check(self, call: Call) -> Violation | None:
        is_volume = call.weight.dim() == 5
        if call.groups == 1 or not (is_volume or call.target.quantized):
            return None
        message, weight = f"{call.name} has groups={call.groups}", call.producer("weight")
        if is_volume or not weight.is_constant:
            return Violation(message)
        if call.weight.shape[1] < call.groups:
            return Violation(message, Effect.CRASH)
        scales = call.at(call["weight"]).constant().abs().amax((0, 2, 3))
        meant, taken = scales.repeat(call.groups), scales.repeat_interleave(call.groups)
        return Violation(message, quiet=bool((taken - meant).norm() < 0.18 * meant.norm()))

    def rewrite(self, call: Call) -> Rewrite:
        if call.weight.numel() * call.groups > LARGEST_CONSTANT:
            raise Declined("a filter without groups would be too large")
        return Rewrite(_ungrouped, call.node.target, **call.arguments)


def _ungrouped(target: Any, weight: Tensor, groups: int, **others: Any) -> Tensor:
    blocks = weight.reshape(groups, weight.shape[0] // groups, 1, -1)
    dense = blocks * torch.eye(groups, dtype=weight.dtype).reshape(groups, 1, groups, 1)
    dense = dense.reshape(weight.shape[0], -1, *weight.shape[2:])
    return call_by_name(target, {**others, "weight": dense, "groups": 1})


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


class Convolutions(Pass):
    preconditions: tuple[Rule, ...] = (
        KernelFromInput(),
        GroupedVolume(),
        UnevenSamePadding(),
        DilatedOverMemory(),
        DilatedDepthwise(),
        StridedChannelMultiplier(),
        SmallDepthwiseTiles(),
        WindowInThePadding(),
        GroupedTransposed(),
        WideOutputPadding(),
        UnbatchedConvolution(),
    )
