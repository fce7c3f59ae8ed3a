"""Activations and elementwise arithmetic."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_FLOAT, QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.bounds import Bounds, proven_bounds
from fxmend.passes.graph.evaluate import NoValues
from fxmend.passes.graph.ops import CONVOLUTIONS, PERMUTES, Ops, aten, ops
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.integers import goes_to_cpu
from fxmend.passes.rules.ranges import LEAST_EXPONENT

_FP16_LARGEST_EXPONENT = math.log(torch.finfo(torch.float16).max)
_FUSE_ACTIVATIONS = CONVOLUTIONS | ops("linear matmul mm bmm addmm")
_FUSED_ERROR = 0.0025  # its root mean square


class ScaledElu(Rule):
    """The elu builder ignores the `scale` and `input_scale` that SELU and CELU set."""

    code: str = "ARI001"
    ops: Ops = ops("elu selu celu")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "multiplies around a plain elu"
    witness = Witness(F.selu, (3, 8))

    def check(self, call: Call) -> Violation | None:
        _, scale, input_scale = _elu_arguments(call)
        if scale == input_scale == 1:
            return None
        if call.will_be_quantized and call.op is aten.selu and _is_last(call):
            return Violation(
                "selu is not annotated, and becomes an elu that QNN refuses", Effect.CRASH
            )
        # CELU has a decomposition of its own, which never reaches the builder.
        # SELU's 5% is within the noise of 8 bits.
        slight = call.op is aten.celu or (
            call.op is aten.selu and call.precision.activation_bits == 8
        )
        return Violation(f"{call.name} scales its elu", quiet=slight)

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(_scaled_elu, call["input"], *_elu_arguments(call))


def _is_last(call: Call) -> bool:
    """Whether no annotated operator follows, to give the result an encoding."""
    return any(user.node.op == "output" for user in call.users)


def _elu_arguments(call: Call) -> tuple[float, float, float]:
    if call.op is aten.selu:
        return 1.6732632423543772, 1.0507009873554805, 1
    if call.op is aten.celu:
        return call.alpha, 1, 1 / call.alpha
    return call.alpha, call.scale, call.input_scale


def _scaled_elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    if input_scale == 1:
        return F.elu(x, alpha) * scale
    return F.elu(x * input_scale, alpha * input_scale) * (scale / input_scale)


class DroppedAlpha(Rule):
    """The add and sub builders ignore `alpha`, and DecomposeBinaryAlpha misses the in-place forms.

    With a number for its other operand, lifting the number leaves `alpha` in the wrong place.
    XNNPACK leaves any operator with an `alpha` to the CPU.
    """

    code: str = "ARI002"
    ops: Ops = ops("add sub rsub")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend=("qnn", "xnnpack"))
    remedy: str = "multiplies by alpha explicitly"
    witness = Witness(lambda x, y: x.relu().add_(y, alpha=0.2), (3, 5), (3, 5))

    def check(self, call: Call) -> Violation | None:
        if call.get("alpha", 1) == 1:
            return None
        message = f"{call.name} has alpha={call.alpha:g}"
        if call.target.backend == "xnnpack":
            return Violation(message, Effect.CPU_FALLBACK)
        if "alpha" not in call.node.kwargs:
            return Violation(message, Effect.CRASH)
        if call.write or call.node.target not in (aten.add.Tensor, aten.sub.Tensor):
            return Violation(message)
        # DecomposeBinaryAlpha scales both operands where they are one tensor.
        return Violation(message) if call["input"] is call["other"] else None

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(_with_alpha, call.name, call["input"], call["other"], call.alpha)


def _with_alpha(name: str, x: Tensor, other: Any, alpha: float) -> Tensor:
    if name == "rsub":
        return x * -alpha + other
    factor = alpha if name == "add" else -alpha
    # XNNPACK would cast a number on the CPU.
    return x + other * (
        torch.tensor(factor, dtype=other.dtype) if isinstance(other, Tensor) else factor
    )


class ScaledProductSum(Rule):
    """XNNPACK takes `addmm` for a linear layer, and ignores its `alpha` and `beta`."""

    code: str = "ARI010"
    ops: Ops = ops("addmm")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend="xnnpack")
    remedy: str = "multiplies by alpha and beta explicitly"
    witness = Witness(lambda x, w, b: torch.addmm(b, x, w, alpha=0.25), (3, 6), w=(6, 5), b=(5,))

    def check(self, call: Call) -> Violation | None:
        if call.alpha == call.beta == 1 or not call.producer("mat2").is_constant:
            return None
        message = f"addmm has alpha={call.alpha:g} and beta={call.beta:g}"
        return Violation(message, quiet=not call.producer().is_constant)

    @staticmethod
    def fix(bias: Tensor, x: Tensor, weight: Tensor, *, beta: float, alpha: float) -> Tensor:
        product = (x @ weight) * torch.tensor(alpha, dtype=x.dtype)
        return product + bias * beta if beta else product


class Softplus(Rule):
    """QNN has no softplus, and its decomposition compares with a number, which runs on the CPU.

    It also takes `exp` of values up to 20, where fp16 ends at `exp(11)`. Mish has it inside.
    In floats the fix is within 0.0001 of softplus, relatively, down to `exp(-80)`. For mish and in
    a quantized graph it is shorter, and within `2e-7 * max(1, |x|)`.
    """

    code: str = "ARI003"
    ops: Ops = ops("softplus mish")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "uses the stable form, relu(x) - log(sigmoid(|x|)), which is within 0.0001"
    exact: bool = False
    witness = Witness(F.softplus, (3, 8))

    def check(self, call: Call) -> Violation | None:
        if not call.precision.quantized:
            with contextlib.suppress(NoValues):
                scaled, most = (
                    call.producer().values() * call.get("beta", 1),
                    call.get("threshold", 20),
                )
                if bool(((scaled > _FP16_LARGEST_EXPONENT) & (scaled <= most)).any()):
                    return Violation(
                        f"{call.name} reads values whose exp overflows fp16", Effect.WRONG_RESULT
                    )
        return Violation(f"QNN has no builder for {call.name}")

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is aten.mish:
            return call.rewritten(_mish)
        return call.rewritten(_softplus, not call.precision.quantized)


def _softplus(with_tail: bool, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    z = x if beta == 1 else x * beta
    smooth = z.relu() - z.abs().sigmoid().log()
    if with_tail:
        # A sigmoid near 1 has few digits left for small results. This is a Padé form of log1p.
        small = z.clamp(LEAST_EXPONENT, -2).exp()
        smooth = torch.where(z < -2, small * ((small + 6) / (small * 4 + 6)), smooth)
    # Past 17 the two branches are the same float32.
    smooth = smooth if threshold >= 17 else torch.where(z > threshold, z, smooth)
    return smooth if beta == 1 else smooth * (1 / beta)


def _mish(x: Tensor) -> Tensor:
    return x * _softplus(False, x).tanh()


class ErrorFunction(Rule):
    """QNN has no erf, so a GELU that is written with it splits the program."""

    code: str = "ARI004"
    ops: Ops = ops("erf")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "uses the tanh of a polynomial, which is within 0.00005 of it"
    exact: bool = False
    witness = Witness(torch.erf, (3, 8))

    def check(self, call: Call) -> Violation | None:
        return Violation("QNN has no builder for erf")

    @staticmethod
    def fix(x: Tensor) -> Tensor:
        # A least-squares fit of atanh(erf(x)). Past 3.5, erf is 1 to six places.
        x = x.clamp(-3.5, 3.5)
        square = x * x
        return (x * ((square * -0.00181541 + 0.10414432) * square + 1.12812333)).tanh()


class QuantizedPowerOfNumber(Rule):
    """The quantizer observes only the base of a power, so `2 ** x` reads codes for its exponent."""

    code: str = "ARI005"
    ops: Ops = ops("pow")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    remedy: str = "writes it as exp(x * log(base))"
    witness = Witness(lambda x: 2.0**x, (2, 8))

    def check(self, call: Call) -> Violation | None:
        if not is_float(call.node) or not isinstance(call.exponent, Tensor) or call.is_constant:
            return None
        if not isinstance(call.input, Tensor) or (
            call.producer().is_constant and call.input.numel() == 1
        ):
            return Violation("a number is raised to a quantized power")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        base = (
            call.at(call["input"]).constant().item()
            if isinstance(call.input, Tensor)
            else call.input
        )
        if base <= 0:
            raise Declined("the base is not positive")
        return Rewrite(_exponential, call["exponent"], math.log(base))


def _exponential(x: Tensor, log_base: float) -> Tensor:
    return (x * log_base).exp()


class IntegerDivision(Rule):
    """DecomposeFloorDivide takes the divisor of integers for a tensor, and fails on a number."""

    code: str = "ARI006"
    ops: Ops = ops("floor_divide")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend="qnn", since="1.1")
    remedy: str = "divides with rounding_mode='floor', which INT002 or INT003 then makes exact"
    witness = Witness(lambda i: i // 2, lambda: torch.randint(9, (3, 5)))

    def check(self, call: Call) -> Violation | None:
        if not is_float(call.node) and not isinstance(call.other, Tensor):
            return Violation("integers are floor-divided by a number")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(torch.div, call["input"], call["other"], rounding_mode="floor")


class IntegerProduct(Rule):
    """QNN refuses to negate integers, and in some processes to multiply them.

    Whether a product passes its validation changes from one run of a script to the next, so the
    same model is sometimes split and sometimes not.
    """

    code: str = "ARI007"
    ops: Ops = ops("mul neg")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "doubles, adds and subtracts, or chooses by a mask"
    help: str = "Multiply by a number, use torch.where for a mask, or accept the CPU."
    witness = Witness(lambda i: -(i * 5), lambda: torch.randint(9, (3, 5)))

    def check(self, call: Call) -> Violation | None:
        if not isinstance(call.result, Tensor) or is_float(call.node) or call.is_constant:
            return None
        if goes_to_cpu(call):
            return None
        return Violation(f"QNN may refuse {call.name} of {call.result.dtype}")

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is aten.neg:
            return Rewrite(_times, call["input"], -1)
        if call.result.dtype is torch.bool:
            return call.rewritten(torch.logical_and)
        for tensor, factor in itertools.permutations(call.node.args[:2]):
            if isinstance(factor, Node) and call.at(factor).is_constant:
                values = call.at(factor).constant().unique()
                factor = values.item() if len(values) == 1 else factor
            if isinstance(factor, int) and factor:
                return Rewrite(_times, tensor, factor)
        for tensor, mask in itertools.permutations(call.node.args[:2]):
            bounds = call.analysis(proven_bounds).of(mask)
            if isinstance(mask, Node) and bounds and bounds.within(Bounds(0, 1)):
                return Rewrite(_masked, tensor, mask, call.result.dtype)
        raise Declined("neither factor is one number or a mask")


def _masked(x: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
    keeps = mask if mask.dtype is torch.bool else mask != 0
    return torch.where(keeps, x.to(dtype), torch.zeros(1, dtype=dtype)).reshape((x * mask).shape)


def _times(x: Tensor, factor: int) -> Tensor:
    total = x
    for bit in f"{abs(factor):b}"[1:]:
        total = total + total + x if bit == "1" else total + total
    return total if factor > 0 else 0 - total


class FusedTanh(Rule):
    """HTP fuses a tanh into the product or convolution before it, and is then off by up to 0.01.

    That is a large share of a small result. Standing alone, its tanh is as good as fp16 allows.
    """

    code: str = "ARI008"
    ops: Ops = ops("tanh")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_FLOAT
    remedy: str = "keeps the two apart with a clamp that changes no result"
    witness = Witness(lambda x, w: F.linear(x * 0.005, w).tanh(), (8, 16), w=(16, 16))
    fix = staticmethod(lambda x: x.clamp(-10, 10).tanh())

    def check(self, call: Call) -> Violation | None:
        source, turned = call.producer(), False
        while source.op in PERMUTES | {aten.batch_norm} and len(source.users) == 1:
            source, turned = source.producer(), turned or source.op in PERMUTES
        if source.op not in _FUSE_ACTIVATIONS or len(source.users) > 1 or call.is_constant:
            return None
        message = f"tanh is fused into {source.name}, and its results are small"
        # The stock layout puts a permute between a convolution and a tanh. fxmend's does not.
        if turned == (source.op in CONVOLUTIONS):
            with contextlib.suppress(NoValues):
                if call.values().square().mean().sqrt() < _FUSED_ERROR * 10 ** (30 / 20):
                    return Violation(message)
        return Violation.precaution(message, Feature.TIDYING)


class Interpolation(Rule):
    """`lerp` falls apart only after QNN's passes have equalized ranks and annotated operators.

    HTP cannot prepare one that reads a quantized tensor. Where the operands lie differently
    in memory, its parts include `prims.copy_strided`, which has no kernel.
    """

    code: str = "ARI009"
    ops: Ops = ops("lerp")
    effect: Effect = Effect.CRASH
    remedy: str = "adds the weighted difference"
    witness = Witness(lambda x, y: torch.lerp(x[:, 1:3], y.t(), 0.75), (4, 7), (2, 4))

    @staticmethod
    def fix(start: Tensor, end: Tensor, weight: Any) -> Tensor:
        # From the nearer end, as PyTorch does, so that a weight of 1 gives `end` itself.
        near = abs(weight) < 0.5
        if isinstance(near, Tensor):
            base, share = torch.where(near, start, end), torch.where(near, weight, weight - 1)
        else:
            base, share = (start, weight) if near else (end, weight - 1)
        return base + (end - start) * share

    def check(self, call: Call) -> Violation | None:
        encoded = any(o.node.op != "placeholder" or len(o.users) > 1 for o in call.producers)
        if encoded and QNN.covers(call.target) and call.precision.quantized:
            return Violation("lerp reads a quantized operand")
        if call.input.shape == call.end.shape and _order(call.input) != _order(call.end):
            return Violation("the operands of lerp lie differently in memory")
        return None


def _order(x: Tensor) -> list[int]:
    return [dim for dim in x.dim_order() if x.shape[dim] != 1]


class Arithmetic(RuleSet):
    preconditions: tuple[Rule, ...] = (
        ScaledElu(),
        DroppedAlpha(),
        ScaledProductSum(),
        Softplus(),
        ErrorFunction(),
        QuantizedPowerOfNumber(),
        IntegerDivision(),
        IntegerProduct(),
        FusedTanh(),
        Interpolation(),
    )
