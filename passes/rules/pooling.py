"""Max and average pooling, plain and adaptive, over one to three axes."""

from __future__ import annotations

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.kernels import adaptive_maxima_with_places
from fxmend.passes.forms.windows import (
    Adaptive,
    Sliding,
    adaptive_averages,
    gathered_averages,
    masked_pool,
    maxima,
    padded_averages,
)
from fxmend.passes.graph.ops import Ops, aten, ops
from fxmend.passes.graph.tensors import example_shape, per_axis, tensors_in
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.padding import behind_zero_pad

MAX_POOLS = ops(
    "max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices"
    " max_pool3d_with_indices"
)
AVG_POOLS = ops("avg_pool1d avg_pool2d avg_pool3d")
ADAPTIVE_MAX = ops("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
ADAPTIVE_AVG = ops(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d"
    " _adaptive_avg_pool3d"
)


def _axes(call: Call) -> int:
    return int(call.name.partition("pool")[2][0])


def _sizes(call: Call) -> list[tuple[int, int]]:
    """Each pooled axis's size before and after."""
    axes, result = _axes(call), tensors_in(call.result)[0]
    return list(zip(call.input.shape[-axes:], result.shape[-axes:], strict=True))


def _sliding(call: Call) -> list[tuple[int, ...]]:
    """Each pooled axis's kernel, stride, padding and dilation."""
    given = call.kernel_size, call.stride or call.kernel_size, call.padding, call.get("dilation", 1)
    return list(zip(*(per_axis(values, _axes(call)) for values in given), strict=True))


def _windows(call: Call) -> list[Sliding]:
    return [Sliding(*a, *b) for a, b in zip(_sizes(call), _sliding(call), strict=True)]


def _has_fixed_sizes(call: Call) -> bool:
    return all(isinstance(size, int) for pair in _sizes(call) for size in pair)


def _fixed(call: Call) -> Call:
    """The call, unless the places of its windows depend on a dynamic size."""
    if not _has_fixed_sizes(call):
        raise Declined("it would specialize a dynamic dimension")
    return call


def _averaged(call: Call) -> list[Sliding]:
    """Where all windows have one divisor, their number does not matter, and may be dynamic."""
    drops_padding = any(call.padding) and not (
        call.count_include_pad or call.get("divisor_override")
    )
    if call.ceil_mode or drops_padding:
        return _windows(_fixed(call))
    return [Sliding(kernel, 1, kernel, *rest) for kernel, *rest in _sliding(call)]


def _by_masks(call: Call) -> Rewrite:
    counts = [None if statically_known_true(size == n) else n for size, n in _sizes(call)]
    return Rewrite(masked_pool, call["input"], counts, call.op in ADAPTIVE_MAX)


def _adaptive(call: Call) -> list[Adaptive]:
    return [Adaptive(*sizes) for sizes in _sizes(call)]


class OmittedStride(Rule):
    """Export leaves out a pool's stride where the call did, and QNN's builders need it.

    They raise "tuple index out of range", or refuse the empty list that stands in its place.
    """

    code: str = "POL001"
    ops: Ops = ops("max_pool2d max_pool2d_with_indices avg_pool1d avg_pool2d avg_pool3d")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "spells the stride out"
    witness = Witness(lambda x: F.max_pool2d(x, 2), (1, 3, 6, 8))

    def check(self, call: Call) -> Violation | None:
        if call.stride or call.op is aten.avg_pool1d:
            return None
        if not call.omits("stride"):
            return Violation(f"{call.name} has an empty stride", Effect.CPU_FALLBACK)
        return None if call.op is aten.avg_pool2d else Violation(f"{call.name} omits its stride")

    def rewrite(self, call: Call) -> Rewrite:
        return call.again(stride=call["kernel_size"])


class UnbatchedImage(Rule):
    """Backends move channels last by rank, so a pooled or shuffled image needs a batch axis.

    Without one, QNN and XNNPACK raise an error or refuse the operator.
    """

    code: str = "POL002"
    ops: Ops = (
        MAX_POOLS | AVG_POOLS | ADAPTIVE_MAX | ADAPTIVE_AVG | ops("pixel_shuffle pixel_unshuffle")
    )
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend=("qnn", "xnnpack"))
    remedy: str = "gives the image one batch axis"
    witness = Witness(lambda x: F.max_pool2d(x, 3, 2, 1), (3, 6, 8))

    def check(self, call: Call) -> Violation | None:
        if call.input.dim() == _image_rank(call) + 1:
            return None
        message = (
            f"{call.name} reads a tensor of rank {call.input.dim()}, not {_image_rank(call) + 1}"
        )
        if call.target.backend == "xnnpack":
            return Violation(message) if _is_for_xnnpack(call) else None
        padded = call.op in MAX_POOLS and (any(call.padding) or _axes(call) == 3)
        has_kernel = call.op in (MAX_POOLS | AVG_POOLS) - {aten.avg_pool3d} and not padded
        return Violation(message, Effect.CPU_FALLBACK if has_kernel else None)

    def rewrite(self, call: Call) -> Rewrite:
        return call.rewritten(_batched, call.node.target, _image_rank(call))


def _image_rank(call: Call) -> int:
    return _axes(call) + 1 if "pool" in call.name else 3


def _is_for_xnnpack(call: Call) -> bool:
    if call.op in ops("avg_pool1d avg_pool2d"):
        return not call.count_include_pad and not call.ceil_mode
    return call.op in ops("max_pool1d max_pool2d") and all(s <= k for k, s, *_ in _sliding(call))


def _batched(target: Any, rank: int, x: Tensor, *arguments: Any) -> list[Tensor]:
    results = tensors_in(target(x.reshape(-1, *x.shape[-rank:]), *arguments))
    return [result.reshape(*x.shape[:-rank], *result.shape[1:]) for result in results]


class AveragePoolDivisor(Rule):
    """QNN divides by its own count of a window's elements.

    That is wrong for a window that overhangs in ceil mode. The 3-D builder also takes
    `count_include_pad` for False where it is left out, and ignores `divisor_override`. In fp16,
    HTP also miscounts the windows of a large image with few channels that leave their padding out.
    """

    code: str = "POL003"
    ops: Ops = AVG_POOLS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "pads explicitly, pools in floor mode, and multiplies by a constant"
    witness = Witness(lambda x: F.avg_pool2d(x, 2, 2, ceil_mode=True), (1, 3, 5, 7))

    def check(self, call: Call) -> Violation | None:
        volume = call.op is aten.avg_pool3d
        if call.get("divisor_override") not in (None, math.prod(k for k, *_ in _sliding(call))):
            effect = None if volume else Effect.CPU_FALLBACK
            return Violation(f"{call.name} has divisor_override={call.divisor_override}", effect)
        if any(axis.overhang for axis in _windows(call)):
            return Violation(f"the last windows of {call.name} overhang the image (ceil_mode=True)")
        if _drops_a_window(call):
            effect = Effect.CRASH if volume else Effect.CPU_FALLBACK
            return Violation(f"ceil mode leaves out a last window of {call.name}", effect)
        if (
            volume
            and any(call.padding)
            and call.count_include_pad
            and not call.get("divisor_override")
        ):
            return Violation(
                "avg_pool3d counts its padding, and the builder assumes that it does not"
            )
        return None if volume else _miscounted(call)

    def rewrite(self, call: Call) -> Rewrite:
        counting = call.count_include_pad, call.get("divisor_override")
        flat = call.target.backend != "qnn"
        return Rewrite(padded_averages, call["input"], _averaged(call), *counting, flat)


def _miscounted(call: Call) -> Violation | None:
    if call.precision.quantized or call.count_include_pad or call.get("divisor_override"):
        return None
    channels, *sizes = example_shape(call.input)[-_axes(call) - 1 :]
    if not any(call.padding) or channels >= 32 or max(sizes) < 16:
        return None
    # Which other sizes are wrong follows no pattern that is known, so all of them are mended.
    if len(sizes) == 1:
        wrong = channels <= 16 and channels * sizes[0] >= 800
    else:
        wrong = 4 <= channels <= 16 and min(sizes) >= 32 and (channels >= 8 or max(sizes) <= 64)
    message = f"{call.name} leaves its padding out of the count, on {channels} channels"
    return Violation(message, quiet=not wrong)


def _drops_a_window(call: Call) -> bool:
    """PyTorch leaves out a ceil-mode window that would start past the image. QNN keeps it."""
    return call.ceil_mode and any(
        -(-(size + 2 * padding - dilation * (kernel - 1) - 1) // stride) + 1 != count
        for (size, count), (kernel, stride, padding, dilation) in zip(
            _sizes(call), _sliding(call), strict=True
        )
    )


class _MaxOverWindows(Rule):
    scope: Scope = QNN
    remedy: str = "gathers each axis's windows and takes their maximum"

    def rewrite(self, call: Call) -> Rewrite:
        if call.uses_result(1) and call.op in ADAPTIVE_MAX:
            return call.rewritten(adaptive_maxima_with_places)
        if call.uses_result(1):
            raise Declined("the indices of the maxima are used")
        if call.op in ADAPTIVE_MAX and not _has_fixed_sizes(call):
            return _by_masks(call)
        windows = _adaptive if call.op in ADAPTIVE_MAX else _windows
        return Rewrite(maxima, call["input"], windows(_fixed(call)))


class MaxPoolWindows(_MaxOverWindows):
    """QNN's max pool has no dilation and no third axis, and keeps a window that ceil mode drops.

    DecomposeMaxPool3d makes two 2-D pools of a 3-D one. It ignores dilation, and in a float graph
    it loses the last reshape.
    """

    code: str = "POL004"
    ops: Ops = MAX_POOLS
    effect: Effect = Effect.CPU_FALLBACK
    witness = Witness(lambda x: F.max_pool2d(x, 2, 1, dilation=2), (1, 3, 6, 8))

    def check(self, call: Call) -> Violation | None:
        dilated, volume = set(call.dilation) != {1}, _axes(call) == 3
        if call.uses_result(1):
            effect = Effect.CRASH if volume else None
            return Violation(f"the indices of {call.name} are used, and QNN gives none", effect)
        if volume and (dilated or not call.will_be_quantized):
            return Violation(
                "DecomposeMaxPool3d gives this max_pool3d another shape", Effect.WRONG_RESULT
            )
        if _drops_a_window(call):
            effect = Effect.WRONG_RESULT if any(call.padding) else None
            return Violation(f"ceil mode leaves out a last window of {call.name}", effect)
        return Violation(f"{call.name} is dilated (dilation={call.dilation})") if dilated else None


def _adaptive_windows(size: int, count: int) -> list[range]:
    return [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


class UnevenAdaptiveMax(_MaxOverWindows):
    """QNN makes an adaptive max pool one fixed window, and has no 3-D form. Nor has the CPU."""

    code: str = "POL005"
    ops: Ops = ADAPTIVE_MAX
    effect: Effect = Effect.WRONG_RESULT

    witness = Witness(lambda x: F.adaptive_max_pool2d(x, (3, 4)), (1, 2, 8, 10))

    def check(self, call: Call) -> Violation | None:
        if (
            not Scope(since="1.1").covers(call.target)
            or _axes(call) == 3
            or call.uses_result(1)
            or any(count > size for size, count in _sizes(call))
        ):
            return Violation(f"neither QNN nor the CPU has this {call.name}", Effect.CRASH)
        for size, count in _sizes(call):
            step = size // count
            fixed = [range(i * step, size - (count - 1 - i) * step) for i in range(count)]
            if fixed != _adaptive_windows(size, count):
                return Violation(f"{call.name} splits {size} into {count} uneven windows")
        return None


class UnevenAdaptiveAverage(Rule):
    """QNN takes an adaptive average pool only where the output's size divides the input's.

    The operator is kept whole for it all the same, or has no CPU kernel.
    """

    code: str = "POL006"
    ops: Ops = ADAPTIVE_AVG
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "gathers each axis's windows and takes their mean"
    witness = Witness(lambda x: F.adaptive_avg_pool2d(x, (3, 4)), (1, 2, 8, 10))

    def check(self, call: Call) -> Violation | None:
        for size, count in _sizes(call):
            if count != 1 and size % count:
                return Violation(f"{call.name} splits {size} into {count} uneven windows")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if not _has_fixed_sizes(call):
            return _by_masks(call)
        return Rewrite(adaptive_averages, call["input"], _adaptive(call))


class PaddedAverage(Rule):
    """HTP's average pool gives zeros or garbage where its padding comes before the image.

    In fp16 that holds at stride 1 for all windows but 3x3 and 5x5, for 2x2 at stride 2, and at the
    strides 4 and 6. In a quantized graph it holds where the windows tile the image, and for large
    strided windows that do not count their padding. A zero pad in front, as in a local response
    norm, counts as padding.
    """

    code: str = "POL007"
    ops: Ops = ops("avg_pool1d avg_pool2d")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "gathers the image with its margins, and pools without padding"
    witness = Witness(lambda x: F.avg_pool2d(x, 2, 2, 1), (1, 3, 6, 8))

    def check(self, call: Call) -> Violation | None:
        kernel, stride, padding, _ = ((1, *each)[-2:] for each in zip(*_sliding(call), strict=True))
        explicit = any(before for before, _ in behind_zero_pad(call, _axes(call))[1])
        padded = any(padding[-_axes(call) :])
        counted = explicit or (padded and call.count_include_pad)
        on_cpu = call.get("divisor_override") not in (None, math.prod(kernel))
        if on_cpu or not (explicit or padded):
            return None
        if kernel == stride == (2, 2):
            wrong = counted and call.input.shape[-3] > 1
        elif call.precision.quantized and counted:
            wrong = kernel == stride != (1, 1)
        elif call.precision.quantized:
            wrong = (kernel == stride and min(kernel) > 3) or (min(kernel) > 4 > min(stride) > 1)
        elif stride == (1, 1):
            wrong = counted and kernel not in ((1, 1), (3, 3), (5, 5))
        else:
            wrong = stride == (6, 6) or (stride == (4, 4) and counted)
        return Violation(f"{call.name} has padding, for windows of {kernel}") if wrong else None

    def rewrite(self, call: Call) -> Rewrite:
        image, margins = behind_zero_pad(call, _axes(call))
        counting = call.count_include_pad, call.get("divisor_override")
        return Rewrite(gathered_averages, image, margins, _windows(_fixed(call)), *counting)


class Pooling(RuleSet):
    preconditions: tuple[Rule, ...] = (
        MaxPoolWindows(),
        UnevenAdaptiveMax(),
        UnevenAdaptiveAverage(),
        AveragePoolDivisor(),
        UnbatchedImage(),
        OmittedStride(),
        PaddedAverage(),
    )
