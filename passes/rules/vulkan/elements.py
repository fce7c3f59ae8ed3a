"""Arithmetic, casts and indices on Vulkan."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import VULKAN, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.decompose import decomposition, leaves_of
from fxmend.passes.forms.low_rank import lowered_rank
from fxmend.passes.forms.pieces import with_an_axis
from fxmend.passes.graph.ops import (
    CASTS,
    CONVOLUTIONS,
    MOVES,
    Ops,
    aten,
    call_by_name,
    is_elementwise,
    ops,
)
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

_BINARY = {f"aten.{name}.Tensor" for name in "add sub mul div eq lt le gt ge".split()}  # noqa: SIM905
_BINARY |= {"aten.minimum.default", "aten.div.Tensor_mode", "aten.pow.Tensor_Tensor"}


def _is_negative(call: Call, operand: Any) -> bool:
    return call.at(operand).value_range()[0] < 0 if isinstance(operand, Node) else operand < 0


class ScalarResult(Rule):
    """A binary operator whose result has no axes reads past its list of sizes.

    `lerp` with a number holds such an operator.
    """

    code: str = "VLK013"
    effect: Effect = Effect.CRASH
    scope: Scope = VULKAN
    remedy: str = "gives the operands an axis"
    witness = Witness(lambda x: x.mean(-1) * 2, (5,))

    def check(self, call: Call) -> Violation | None:
        if call.node.target is aten.lerp.Scalar:
            return Violation("lerp compares its weight as a tensor with no axes")
        if not (is_elementwise(call.node) and isinstance(call.result, Tensor)) or call.result.dim():
            return None
        is_binary = call.op is not aten.hardswish and not _BINARY.isdisjoint(leaves_of(call))
        return Violation(f"the result of {call.name} has no axes") if is_binary else None

    def rewrite(self, call: Call) -> Rewrite:
        if call.node.target is aten.lerp.Scalar:
            return call.rewritten(_lerp)
        return Rewrite(with_an_axis, call.node.target, call.arguments, True)


def _lerp(start: Tensor, end: Tensor, weight: float) -> Tensor:
    span = end - start
    return start + span * weight if abs(weight) < 0.5 else end - span * (1 - weight)


class SoftmaxAcrossBatch(Rule):
    """A texture stacks a batch's channels along one axis, and softmax can run over neither."""

    code: str = "VLK014"
    ops: Ops = ops("softmax _softmax log_softmax _log_softmax")
    effect: Effect = Effect.CRASH
    scope: Scope = VULKAN
    remedy: str = "moves the axis to the end"
    witness = Witness(lambda x: x.softmax(1), (2, 3, 4, 5))

    def check(self, call: Call) -> Violation | None:
        if call.input.dim() != 4 or call.dim % 4 > (call.input.shape[0] != 1):
            return None
        return Violation(f"{call.name} is over axis {call.dim % 4} of {list(call.input.shape)}")

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(_over_last_axis, call.node.target, call.arguments)


def _over_last_axis(target: Any, given: dict[str, Any]) -> Tensor:
    moved = {"input": given["input"].transpose(given["dim"], -1), "dim": -1}
    return call_by_name(target, {**given, **moved}).transpose(given["dim"], -1)


class NegativePlacesOnGpu(Rule):
    """`gather` takes a negative axis as it is, and indexing does so with a negative index."""

    code: str = "VLK015"
    ops: Ops = ops("gather index")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = VULKAN
    remedy: str = "counts from the start"
    witness = Witness(lambda x, i: x.gather(-1, i), (3, 6), lambda: torch.randint(6, (3, 4)))

    def check(self, call: Call) -> Violation | None:
        if call.op is aten.gather:
            return Violation(f"gather has dim={call.dim}") if call.dim < 0 else None
        if lone_index(call) is None or len(call.indices) > 1:
            return None
        message, index = "an index is negative", call["indices"][0]
        if _is_negative(call, index):
            return Violation(message)
        # A later index may be negative where no sample's is.
        return None if call.at(index).is_constant else Violation.precaution(message)

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is aten.gather:
            return call.again(dim=call.dim % call.input.dim())
        return by_index_select(call)


def lone_index(call: Call) -> int | None:
    """The axis of an `index` by one row of integers, which is the form that Vulkan takes."""
    given = [(dim, index) for dim, index in enumerate(call.indices) if index is not None]
    is_row = len(given) == 1 and given[0][1].dim() == 1 and given[0][1].dtype is not torch.bool
    return given[0][0] if is_row and call.input.dim() <= 4 else None


def by_index_select(call: Call) -> Rewrite:
    if (dim := lone_index(call)) is None:
        raise Declined("it has no lone row of indices")
    return Rewrite(_selected, call["input"], dim, call["indices"][dim])


def _selected(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim, index + (index < 0).to(index.dtype) * x.shape[dim])


class Quotient(Rule):
    """Vulkan rounds a quotient of floats down, and one of integers towards zero, whatever is asked.

    The two differ for operands of unlike signs.
    """

    code: str = "VLK016"
    ops: Ops = ops("div floor_divide remainder")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = VULKAN
    remedy: str = "corrects the quotient, or truncates it on the CPU"
    witness = Witness(lambda x: x.div(0.7, rounding_mode="trunc"), (3, 5))

    def check(self, call: Call) -> Violation | None:
        mode = call.get("rounding_mode") if call.op is aten.div else "floor"
        if mode != ("trunc" if is_float(call.node) else "floor") or call.is_constant:
            return None
        is_seen = any(_is_negative(call, operand) for operand in call.node.args[:2])
        message = f"{call.name} has a negative operand"
        return Violation(message) if is_seen else Violation.precaution(message)

    def rewrite(self, call: Call) -> Rewrite:
        mode = call.get("rounding_mode") if call.op is aten.div else "floor"
        if is_float(call.node) and mode == "trunc":
            return Rewrite(lambda x, y: (x / y).trunc(), *call.node.args)
        if is_float(call.node) or mode != "floor":
            raise Declined("Vulkan rounds it rightly")
        return Rewrite(_remainder if call.op is aten.remainder else _floored, *call.node.args)


def _floored(x: Tensor, y: Any) -> Tensor:
    quotient = x.div(y, rounding_mode="trunc")
    rest = x - quotient * y
    if isinstance(y, Tensor):
        is_over = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))
    else:
        is_over = rest < 0 if y > 0 else rest > 0
    return quotient - is_over.to(quotient.dtype)


def _remainder(x: Tensor, y: Any) -> Tensor:
    return x - _floored(x, y) * y


class NegativeBase(Rule):
    """With a tensor of exponents, `pow` gives NaN for a negative base, as GLSL's does."""

    code: str = "VLK017"
    ops: Ops = ops("pow")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = VULKAN
    handled_by: Feature | None = Feature.PARTITIONER
    help: str = "Give the exponent as a number, or use `fxmend lower`, which runs it on the CPU."
    witness = Witness(torch.pow, (3, 5), lambda: torch.randint(3, (3, 5)).float())

    def check(self, call: Call) -> Violation | None:
        if call.node.target is not aten.pow.Tensor_Tensor:
            return None
        return Violation("pow has a negative base") if _is_negative(call, call["input"]) else None


class Conversion(Rule):
    """Vulkan has no shader for a cast to bool, and ignores two other conversions.

    Those are the change to channels-last memory, and that of integers which are clamped to floats.
    """

    code: str = "VLK018"
    ops: Ops = CASTS | ops("clamp contiguous clone")
    effect: Effect = Effect.CRASH
    scope: Scope = VULKAN
    remedy: str = "compares with zero, casts first, or keeps the tensor contiguous"
    witness = Witness(lambda x: x.relu().bool(), (3, 5))

    def check(self, call: Call) -> Violation | None:
        if call.result.dtype is torch.bool and call.input.dtype is not torch.bool:
            return Violation(f"{call.input.dtype} is cast to bool")
        if call.op is aten.clamp and call.result.dtype is not call.input.dtype:
            return Violation("integers are clamped to floats", Effect.WRONG_RESULT)
        if call.get("memory_format") is torch.channels_last and not call.result.is_contiguous():
            return Violation(f"{call.name} makes a channels-last tensor", Effect.WRONG_RESULT)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        dtype = call.result.dtype
        if call.op is aten.clamp:
            return call.rewritten(lambda x, *bounds: x.to(dtype).clamp(*bounds))
        if dtype is torch.bool:
            return Rewrite(lambda x: x != 0, call["input"])
        return call.again(memory_format=torch.contiguous_format)


class EqualIntegers(Rule):
    """The shader that compares two tensors of integers is stored under another name."""

    code: str = "VLK024"
    ops: Ops = ops("eq")
    effect: Effect = Effect.CRASH
    scope: Scope = VULKAN
    remedy: str = "asks whether neither is the greater"
    witness = Witness(torch.eq, *[lambda: torch.randint(3, (3, 5))] * 2)
    fix = staticmethod(lambda x, other: (x >= other) & (x <= other))

    def check(self, call: Call) -> Violation | None:
        types = {getattr(operand, "dtype", None) for operand in (call.input, call.other)}
        return Violation("eq compares integers") if types <= {torch.int32, torch.int64} else None


_PRODUCTS = ops("linear matmul mm bmm addmm")
_LEAVE_NO_ZERO = ops("add sub rsub clamp clamp_min exp sigmoid hardsigmoid softplus cos")


class InfinitePadding(Rule):
    """A texel holds four values, and `rsqrt` and `log10` make the zeros that fill it infinite.

    A product of matrices or a convolution then multiplies them by zero, and gives NaN.
    """

    code: str = "VLK027"
    ops: Ops = ops("rsqrt log10")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = VULKAN
    remedy: str = "divides by one, since a division clears those places"
    witness = Witness(
        lambda x, weight: F.linear(x.rsqrt(), weight), lambda: torch.rand(3, 5) + 1, weight=(4, 5)
    )

    def check(self, call: Call) -> Violation | None:
        reached = [] if call.is_constant else [call]
        seen, size = {call.node}, call.result.numel()
        for each in reached:
            for user in (user for user in each.users if user.node not in seen):
                if _sums_padding(user, each.node):
                    is_spared = any(p.op in _LEAVE_NO_ZERO for p in call.producers)
                    message = f"{user.name} sums over the padding that {call.name} made infinite"
                    needs = Feature.TIDYING if is_spared else None
                    return Violation(message, quiet=is_spared, needs=needs)
                is_plain = is_elementwise(user.node) and user.op is not aten.div
                # A broadcast reads the first value of a texel alone.
                is_kept = (
                    is_plain and isinstance(user.result, Tensor) and user.result.numel() == size
                )
                if is_kept or user.op in MOVES | ops("cat"):
                    seen.add(user.node)
                    reached.append(user)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        op, one = call.node.target, torch.ones(1, dtype=call.result.dtype)
        return Rewrite(lambda x: op(x) / one, call["input"])  # type: ignore[operator]


def _sums_padding(call: Call, operand: Node) -> bool:
    if (
        call.op not in _PRODUCTS | CONVOLUTIONS
        or operand is not call.node.args[call.op is aten.addmm]
    ):
        return False
    if call.op in _PRODUCTS:
        return operand.meta["val"].shape[-1] % 4 != 0
    channels = call.input.shape[1 - call.weight.dim()]
    return channels % 4 != 0 and (call.groups != channels or channels == 1)


class KeptWholeAtRankFive(Rule):
    """Vulkan saves these operators from decomposition, and then refuses them above rank 4."""

    code: str = "VLK019"
    ops: Ops = ops("hardswish pixel_shuffle")
    effect: Effect = Effect.CRASH
    scope: Scope = VULKAN
    remedy: str = "merges its axes"
    witness = Witness(F.hardswish, (2, 2, 2, 3, 3))

    def check(self, call: Call) -> Violation | None:
        rank = call.input.dim()
        return Violation(f"{call.name} reads a tensor of rank {rank}") if rank > 4 else None

    def rewrite(self, call: Call) -> Rewrite:
        return lowered_rank(call) if call.op is aten.hardswish else decomposition(call)
