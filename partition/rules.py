"""Operators that a backend has no builder for, and those that the CPU has no kernel for either."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.partition import xnnpack
from fxmend.partition.depthwise import LargeDepthwiseWindow
from fxmend.partition.equivalents import EQUIVALENTS, NEAR_EQUIVALENTS
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import Pass
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.decompose import decomposition, leaves_of
from fxmend.passes.forms.folding import fold
from fxmend.passes.forms.pieces import with_an_axis
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.ops import (
    CASTS,
    CONVOLUTIONS,
    FILLS,
    FILLS_LIKE,
    IDENTITIES,
    MOVES,
    Ops,
    aten,
    is_kept_whole,
    ops,
    overload_of,
    supported,
)
from fxmend.passes.graph.qdq import is_dq
from fxmend.passes.graph.tensors import is_float, tensors_of
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.attention_strides import ViewAfterAttention
from fxmend.passes.rules.data_dependent import sized_by_data
from fxmend.passes.rules.pooling import (
    ADAPTIVE_AVG,
    ADAPTIVE_MAX,
    AVG_POOLS,
    MAX_POOLS,
    AveragePoolDivisor,
    MaxPoolWindows,
    UnevenAdaptiveAverage,
    UnevenAdaptiveMax,
)
from fxmend.passes.rules.resizing import ResizeWithoutBuilder
from fxmend.passes.rules.size_powers import PowerOfSize

# What every backend either takes or never sees, and the composite operators whose parts have
# rules of their own. Listing them saves tracing their decompositions.
_SHAPING = MOVES | CASTS | FILLS | FILLS_LIKE | ops("cat stack sym_size arange copy")
_COMMON = CONVOLUTIONS | ops(
    "adaptive_avg_pool1d adaptive_avg_pool2d add avg_pool1d avg_pool2d batch_norm div gelu gru lstm"
    " group_norm hardswish layer_norm linear matmul max_pool1d max_pool2d mul pad relu relu6"
    " scaled_dot_product_attention sigmoid silu softmax sub"
)
# Qualcomm's own passes decompose these, or lift the number that they take.
_QNN_PREPARES = ops(
    "acos acosh addmm any as_strided asinh atan2 atanh cdist cosh"
    " diagonal einsum eq expm1 fill ge glu"
    " gt le leaky_relu linalg_vector_norm log10 log1p log2 lt masked_fill ne pdist pow reciprocal"
    " remainder roll rsub select_scatter sinh square tan threshold triu trunc var where"
)
# The rules of their subjects speak for these.
_QNN_ELSEWHERE = ops(
    "_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d"
    " _upsample_nearest_exact2d _upsample_nearest_exact3d adaptive_avg_pool3d adaptive_max_pool1d"
    " adaptive_max_pool3d avg_pool3d celu cosine_similarity erf max max_pool3d"
    " max_pool3d_with_indices mean min mish"
    " replication_pad1d replication_pad2d replication_pad3d selu softplus sum upsample_linear1d"
    " upsample_nearest1d upsample_nearest3d upsample_trilinear3d"
)
# Gone before partitioning, or replaced by the passes that run on the Edge graph.
_FREE = IDENTITIES | ops(
    "_assert_tensor_metadata _assert_scalar _assert_async sym_size"
    " sym_numel sym_constrain_range_for_size"
)
_QNN_EDGE_PASSES = ops(
    "addmm any acos atan2 diagonal log10 log1p log2 reciprocal remainder tan trunc scalar_tensor"
)
# ExecuTorch's verifier lets these pass, though they are not in Core ATen.
_EXEMPT = ("max", "min", "unfold", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")


def _as_in_edge(leaf: str) -> set[str]:
    """A view is a `_copy` operator in the Edge dialect."""
    _, name, overload = leaf.split(".")
    return {leaf, f"aten.{name}_copy.{overload}"}


def _family(leaf: str) -> Any:
    return getattr(aten, leaf.split(".")[1], None)


def _is_delegated(leaf: str, backend: str) -> bool:
    if _family(leaf) in _FREE or (backend == "qnn" and _family(leaf) in _QNN_EDGE_PASSES):
        return True
    table = {"qnn": "qnn_builders"}.get(backend, backend)
    return backend != "portable" and bool(_as_in_edge(leaf) & supported(table))


def _has_kernel(leaf: str) -> bool:
    return any(name.rpartition(".")[0] in supported("cpu_kernels") for name in _as_in_edge(leaf))


def _left_over(call: Call) -> list[str]:
    """The operators that the node becomes, and that the backend does not take."""
    overload, backend = overload_of(call.node.target), call.target.backend
    if overload is None or overload.namespace != "aten" or call.op in _COMMON | _FREE:
        return []
    if any(
        t.is_complex() for near in (call.node, *call.node.all_input_nodes) for t in tensors_of(near)
    ):
        return []  # CPX001 speaks for these
    if backend == "qnn" and call.op is aten.one_hot:
        return ["aten.ge.Scalar", "aten.lt.Scalar"]  # the checks of its range
    if call.op in _SHAPING or _is_delegated(str(overload), backend):
        return []
    if backend == "qnn" and (call.op in _QNN_PREPARES | _QNN_ELSEWHERE or is_kept_whole(call.node)):
        return []
    if call.op is aten.quantile:
        return ["aten.sort.default"]  # its decomposition writes in place, and cannot be traced
    leaves = (leaf for leaf in leaves_of(call) if leaf.startswith("aten."))
    return sorted(leaf for leaf in leaves if not _is_delegated(leaf, backend))


def _is_outside_core(leaf: str) -> bool:
    _, name, overload = leaf.split(".")
    tags = getattr(getattr(aten, name), overload).tags
    return torch.Tag.core not in tags and torch.Tag.view_copy not in tags and name not in _EXEMPT


def _names(leaves: Iterable[str]) -> str:
    return ", ".join(leaf.removeprefix("aten.").removesuffix(".default") for leaf in leaves)


_NEAR = ops("erfc fmod log_sigmoid std std_mean var_mean")


def _is_near(call: Call) -> bool:
    return call.op in _NEAR and is_float(call.node) and not call.is_constant


class _Respelling(Rule):
    remedy: str = "spells it in operators that the backend has"

    def rewrite(self, call: Call) -> Rewrite:
        if call.is_constant:
            return fold(call)
        if call.node.target in EQUIVALENTS:
            return call.rewritten(EQUIVALENTS[call.node.target])
        if call.op is aten.masked_select:
            return Rewrite(torch.broadcast_tensors, call["input"], call["mask"]).selecting()
        if _is_near(call):
            raise Declined("OPS005 mends it, within a bound")
        if call.op in ADAPTIVE_MAX:
            return UnevenAdaptiveMax().rewrite(call)
        if call.op in MAX_POOLS:
            return MaxPoolWindows().rewrite(call)
        if call.op in ADAPTIVE_AVG:
            return UnevenAdaptiveAverage().rewrite(call)
        if call.op in AVG_POOLS:
            return AveragePoolDivisor().rewrite(call)
        if call.op is aten.upsample_trilinear3d:
            return ResizeWithoutBuilder().rewrite(call)
        if leaves_of(call) == {str(call.node.target)}:
            raise Declined("it has no decomposition")
        return decomposition(call)


class NoKernel(_Respelling):
    """An operator with neither a builder nor a CPU kernel gives a program that cannot be loaded.

    Lowering succeeds, and the runtime then says "kernel not found". Except on QNN, an operator
    outside Core ATen stops the lowering even where a kernel exists.
    """

    code: str = "OPS001"
    effect: Effect = Effect.CRASH
    help: str = "Write it with other operators, or build a runtime that has its kernel."
    witness = Witness(lambda x: x.sort().values, (3, 7), target="xnnpack")

    def check(self, call: Call) -> Violation | None:
        return None if _is_near(call) else self.missing(call)

    @staticmethod
    def missing(call: Call) -> Violation | None:
        left = _left_over(call)
        if missing := [leaf for leaf in left if not _has_kernel(leaf)]:
            return Violation(f"neither {call.target.backend} nor the CPU has {_names(missing)}")
        if call.target.backend != "qnn" and (outside := list(filter(_is_outside_core, left))):
            return Violation(f"{_names(outside)} is not in Core ATen")
        return None


class NoBuilder(_Respelling):
    """QNN has no builder for the operator, or for one that it falls apart into.

    A comparison or product with a number is among those: it appears only after the pass that turns
    numbers into tensors has run.
    """

    code: str = "OPS002"
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    help: str = "Write it with other operators, or accept the CPU."
    witness = Witness(lambda x: x.unfold(-1, 6, 4) * 2, (2, 22))

    def check(self, call: Call) -> Violation | None:
        left = [leaf for leaf in _left_over(call) if _has_kernel(leaf)]
        if not left or _is_near(call) or call.node in call.analysis(_sized_by_data):
            return None
        return Violation(f"QNN has no builder for {_names(left)}")


def _sized_by_data(draft: Draft) -> set[Node]:
    return set(draft.analysis(sized_by_data))


class NearEquivalent(Rule):
    """As OPS001 and OPS002, for an operator whose other spelling loses digits.

    `erfc` and `logsigmoid` are within 2e-7 absolutely, so their tails become zero. `fmod` is within
    a rounding of the dividend, or off by the divisor where the quotient rounds to a whole number.
    It gives NaN for an infinite divisor. `std` and `var_mean` square in their operand's type,
    where PyTorch squares in float64.
    """

    code: str = "OPS005"
    ops: Ops = _NEAR
    effect: Effect = Effect.CPU_FALLBACK
    remedy: str = (
        "spells it in operators that the backend has, to within a rounding of 1 or of the operand"
    )
    exact: bool = False
    witness = Witness(lambda x: torch.fmod(x * 3, 1.3), (3, 5))

    def check(self, call: Call) -> Violation | None:
        if not _is_near(call):
            return None
        if missing := NoKernel.missing(call):
            return Violation(missing.message, Effect.CRASH)
        left = _left_over(call) if call.target.backend == "qnn" else []
        return Violation(f"QNN has no builder for {_names(left)}") if left else None

    def rewrite(self, call: Call) -> Rewrite:
        if not _is_near(call):
            raise Declined("it has no other spelling")
        spelling = NEAR_EQUIVALENTS.get(call.node.target)
        return call.rewritten(spelling) if spelling else decomposition(call)


class StrandedConstant(_Respelling):
    """A delegate cannot hand out a tensor that `full`, `zeros` or `arange` makes inside it.

    Where the CPU or the caller reads one, execution fails with "the QNN context binary binds 2
    tensors". `tril`, `logsigmoid` and others hold such a constant, and QNN refuses its reader once
    their operand is quantized.
    """

    code: str = "OPS004"
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "stores the constant, or spells the operator without it"
    witness = Witness(lambda x: (x * 2, torch.zeros(3)), (4, 6))

    def check(self, call: Call) -> Violation | None:
        if call.op in _MAKES_CONSTANTS:
            stays_static = is_float(call.node) and not call.precision.quantized
            if stays_static and any(map(_takes_it_from_a_delegate, call.users)):
                return Violation(f"the result of {call.name} leaves the delegate")
        elif _has_constant_inside(call) and _reads_refused_operand(call):
            return Violation(f"{call.name} holds a constant, whose reader QNN refuses")
        return None


_MAKES_CONSTANTS = (FILLS | FILLS_LIKE | ops("arange")) - ops("empty empty_like new_empty")
_HOLD_CONSTANTS = ops("hardshrink log_sigmoid tril")


def _takes_it_from_a_delegate(reader: Call) -> bool:
    """Alone, a constant is no partition. It joins one that is ready before its reader."""
    if reader.node.op != "output" and not _left_over(reader):
        return False
    others = (o for o in reader.producers if o.node.op == "call_function" and not o.is_constant)
    return any(not _left_over(other) for other in others)


def _has_constant_inside(call: Call) -> bool:
    return call.op in _HOLD_CONSTANTS and is_float(call.node) and not call.is_constant


def _reads_refused_operand(call: Call) -> bool:
    if call.op is aten.log_sigmoid and call.input.dim() > 4:
        return True
    source = call.producer()
    shared = call.op is not aten.log_sigmoid and len(source.node.users) > 1
    delegated = source.node.op != "placeholder" and not _left_over(source)
    return call.target.quantized and (delegated or shared)


class ScalarEntersDelegate(Rule):
    """XNNPACK's layout pass indexes each input that it quantizes, and fails on one with no axes.

    Such an input is the model's own, a buffer that is written, or a result of the CPU such as a
    sum. `fxmend lower` mends the pass, and so also takes a graph that is already quantized.
    """

    code: str = "QNT010"
    ops: Ops = ops("add mul")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend="xnnpack", precisions=("int8",))
    handled_by: Feature | None = Feature.QUANTIZED_SCALARS
    remedy: str = "gives the operands an axis"
    witness = Witness(torch.mul, (3, 7), (), target="xnnpack:int8")

    def check(self, call: Call) -> Violation | None:
        scalars = (p for p in call.producers if is_float(p.node) and not p.result.dim())
        if not any(not p.is_constant and _is_outside_xnnpack(p) for p in scalars):
            return None
        is_coded = call.will_be_quantized or any(map(is_dq, call.node.all_input_nodes))
        return Violation(f"{call.name} reads a quantized tensor of rank 0") if is_coded else None

    def rewrite(self, call: Call) -> Rewrite:
        if call.is_quantized:
            raise Declined("the graph is already quantized")
        return Rewrite(with_an_axis, call.node.target, call.arguments, not call.result.dim())


def _is_outside_xnnpack(call: Call) -> bool:
    return call.node.op == "placeholder" or bool(_left_over(call)) or xnnpack.is_left(call)


class NotDelegated(Rule):
    """XNNPACK or Vulkan does not take the operator, so it runs on ExecuTorch's portable kernels."""

    code: str = "OPS003"
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = Scope(backend=("xnnpack", "vulkan"))
    help: str = "Write it with other operators, or accept the portable kernel."
    witness = Witness(lambda x: x.cumsum(1), (3, 7))

    def check(self, call: Call) -> Violation | None:
        is_xnnpack = call.target.backend == "xnnpack"
        if is_xnnpack and xnnpack.is_respelled(call):
            return None
        left = [leaf for leaf in _left_over(call) if _has_kernel(leaf)]
        if not (left or (is_xnnpack and xnnpack.is_left(call))):
            return None
        what = _names(left) if left else f"this {call.name}"
        is_due_later = is_xnnpack and xnnpack.is_respelled_once_quantized(call)
        handled_by = Feature.QUANTIZER if is_due_later else None
        return Violation(f"{call.target.backend} does not take {what}", handled_by=handled_by)


class Delegation(Pass):
    """The last resort for an operator, after each subject's own rules."""

    preconditions: tuple[Rule, ...] = (
        NoKernel(),
        StrandedConstant(),
        NoBuilder(),
        NearEquivalent(),
        *xnnpack.RESPELLINGS,
        LargeDepthwiseWindow(),
        ViewAfterAttention(),
        PowerOfSize(),
        ScalarEntersDelegate(),
        NotDelegated(),
    )
