"""Integer arithmetic, which must be exact."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.folding import fold
from fxmend.passes.graph.bounds import (
    DIVISIONS,
    INT32,
    Bounds,
    is_integer,
    likely_bounds,
    proven_bounds,
)
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import data_operands
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import RESHAPES, Ops, aten, family_of, ops
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.float32.rules import float32_nodes
from fxmend.passes.rules.wide_integers import (
    IN_FLOAT32,
    cpu_integers,
    indices_of,
    long_division,
)

# Long division compares each element with every multiple that a digit can stand for.
_FEW_ELEMENTS, _BITS_FOR_FEW, _BITS_FOR_MANY = 4096, 8, 3


def goes_to_cpu(call: Call) -> bool:
    """Whether `lower` keeps the node on the CPU, so that no form for the NPU is wanted."""
    if not call.has(Feature.PARTITIONER) or call.target.backend != "qnn":
        return False
    kept = call.node in call.analysis(cpu_integers) or call.node in call.analysis(float32_nodes)
    return kept or bool(Mark.CPU.of(call.node))


class ExactOnCpu(Rule):
    """`fxmend lower` runs on the CPU, in its own type, the integer work that HTP would get wrong.

    That is a product or sum of unbounded integers that reaches an output, state or a division; a
    division that has no long form; integers that are rounded in floats; and whatever would overflow
    if the inputs were 16 times their samples. This makes no finding: the report gives the reason
    with each operator on the CPU.
    """

    code: str = "INT001"
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    needs: Feature | None = Feature.PARTITIONER
    remedy: str = "keeps it on the CPU"

    def check(self, call: Call) -> Violation | None:
        if Mark.CPU.of(call.node):
            return None
        why = call.analysis(cpu_integers).get(call.node)
        return Violation(why, quiet=True) if why else None

    def rewrite(self, call: Call) -> Rewrite:
        if not (why := call.analysis(cpu_integers).get(call.node)):
            raise Declined("the NPU computes it exactly")
        # The new nodes inherit the marks.
        Mark.CPU.set(call.node, why)
        if call.target.quantized and any(map(is_float, (call.node, *call.node.all_input_nodes))):
            Mark.FLOAT.set(call.node, why)
        if call.op in DIVISIONS and (kind := _kind_of(call)):
            return Rewrite(_on_cpu, kind, *call.node.args[:2])
        return call.again()


def _kind_of(call: Call) -> str | None:
    """One of floor, trunc, remainder and fmod."""
    if call.op is aten.div:
        return call.get("rounding_mode")
    return "floor" if call.op is aten.floor_divide else call.name


def _on_cpu(kind: str, x: Any, divisor: Any) -> Tensor:
    """In spellings that the backend's passes do not turn into a float division."""
    x = x if isinstance(x, Tensor) else torch.tensor(x)
    if torch.result_type(x, divisor).is_floating_point:
        if kind in ("floor", "trunc"):
            return torch.divide(x, divisor, rounding_mode=kind)
        return torch.fmod(x, divisor) if kind == "fmod" else _remainder_by_fmod(x, divisor)
    # The CPU's other divisions go through float64, which ends at 53 bits.
    quotient = torch.divide(x, divisor, rounding_mode="floor")
    if kind in ("trunc", "fmod"):
        overshot = (quotient < 0) & (quotient * divisor != x)
        quotient = torch.where(overshot, quotient + 1, quotient)
    return quotient if kind in ("floor", "trunc") else x - quotient * divisor


def _remainder_by_fmod(x: Tensor, divisor: Any) -> Tensor:
    rest = torch.fmod(x, divisor)
    if isinstance(divisor, Tensor):
        return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)
    return torch.where(rest < 0 if divisor > 0 else rest > 0, rest + divisor, rest)


class DivisionInFloat(Rule):
    """QNN's passes make a float division of `//` and `%`, and HTP rounds it to fp16.

    The quotient is then wrong from about 2048 on. Where shapes, masks or indices bound the dividend
    within int32, the fix is exact and stays on the NPU.
    """

    code: str = "INT002"
    ops: Ops = DIVISIONS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "does long division, by comparing with the divisor's multiples"
    help: str = "Divide by a positive number, or use `fxmend lower`, which divides on the CPU."
    witness = Witness(lambda x: torch.div(x.argmax(1) + 30000, 3, rounding_mode="floor"), (16, 100))

    def check(self, call: Call) -> Violation | None:
        if not is_integer(call.node) or call.is_constant or goes_to_cpu(call):
            return None
        if _is_bounded(call) != self.exact or (call.op is aten.fmod and not self.exact):
            return None
        return Violation(f"{call.name} of integers is computed in fp16", quiet=not _shows(call))

    def rewrite(self, call: Call) -> Rewrite:
        return by_long_division(call)


class UnboundedDivision(DivisionInFloat):
    """As INT002, for a dividend that nothing bounds, such as an int64 input.

    The fix is exact while the dividend fits in int32, to which ExecuTorch cuts it anyway.
    `fxmend lower` divides on the CPU instead, in 64 bits.
    """

    code: str = "INT003"
    remedy: str = "does long division, which is exact while the dividend fits in int32"
    exact: bool = False
    witness = Witness(
        lambda i: torch.div(i, 7, rounding_mode="floor"), lambda: torch.randint(10**6, (3, 5))
    )


class QuotientAsIndex(Rule):
    """QNN's passes make floats of `//` and `%` on integers, and do not cast the result back.

    An embedding or an index that reads it then fails. The fix is that of INT002 or INT003.
    """

    code: str = "INT006"
    ops: Ops = DIVISIONS - {aten.fmod}
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "does long division, which is exact while the dividend fits in int32"
    exact: bool = False
    help: str = "Divide by a positive number, or use `fxmend lower`, which divides on the CPU."
    witness = Witness(
        lambda i, table: table[i % 4], lambda: torch.randint(99, (3, 5)), table=(4, 6)
    )

    def check(self, call: Call) -> Violation | None:
        if not is_integer(call.node) or call.node.target is aten.divide.Tensor_mode:
            return None
        # A gather casts its indices, which mends a quotient.
        unharmed = set() if call.op is aten.remainder else {aten.gather}
        if Mark.CPU.of(call.node) or call.analysis(_indexed_by).get(call.node, set()) <= unharmed:
            return None
        return Violation(f"the result of {call.name} is an index, and becomes a float")

    def rewrite(self, call: Call) -> Rewrite:
        return fold(call) if call.is_constant else by_long_division(call)


def _indexed_by(draft: Draft) -> dict[Node, set[Any]]:
    """For each integer, the operators whose indices are computed from it."""
    found: dict[Node, set[Any]] = defaultdict(set)
    for node in reversed(draft.operations):
        for index in indices_of(node):
            found[index].add(family_of(node.target))
        for operand in filter(is_integer, data_operands(node)) if node in found else ():
            found[operand] |= found[node]
    return found


def _is_bounded(call: Call) -> bool:
    bounds = call.analysis(proven_bounds).of(call.node.args[0])
    return bounds is not None and bounds.within(INT32)


def _shows(call: Call) -> bool:
    """Whether fp16 loses the samples' dividends."""
    dividend = call.node.args[0]
    if call.op is aten.fmod or not isinstance(dividend, Node):
        return False
    if call.analysis(likely_bounds)[dividend].reach <= 2048:
        return False
    values, divisor = call.at(dividend).values(), long_division(call.draft, call.node)
    if divisor is None:
        return bool(values.abs().max() > 2**16)
    return bool(((values / divisor).half().floor() != (values / divisor).floor()).any())


def by_long_division(call: Call) -> Rewrite:
    kind, divisor = _kind_of(call), long_division(call.draft, call.node)
    if not is_integer(call.node):
        raise Declined("it divides floats")
    if divisor is None:
        if kind == "remainder" and isinstance(call.input, Tensor):
            return Rewrite(_remainder_by_fmod, *call.node.args[:2])
        raise Declined("the divisor is not one positive number")
    if call.input.shape != call.result.shape:
        raise Declined("the divisor broadcasts the dividend")
    bounds = call.analysis(proven_bounds)[call["input"]].cut_to(INT32)
    return Rewrite(_divided, kind, call["input"], divisor, *bounds, call.result.dtype)


def _divided(kind: str, x: Tensor, divisor: int, low: int, high: int, dtype: Any) -> Tensor:
    flat = x.reshape(-1).to(torch.int32)
    if low >= 0:
        quotient, rest = _long_division(flat, divisor, high)
    else:
        # Flipping the bits of a negative dividend flips those of its floored quotient.
        negative = flat < 0
        flipped = torch.where(negative, -1 - flat, flat)
        quotient, rest = _long_division(flipped, divisor, max(high, -1 - low))
        quotient = torch.where(negative, -1 - quotient, quotient)
        rest = torch.where(negative, divisor - 1 - rest, rest)
        if kind in ("trunc", "fmod"):
            overshot = torch.logical_and(negative, rest != 0)
            quotient = torch.where(overshot, quotient + 1, quotient)
            rest = torch.where(overshot, rest - divisor, rest)
    return (quotient if kind in ("floor", "trunc") else rest).to(dtype).reshape(x.shape)


def _long_division(rest: Tensor, divisor: int, most: int) -> tuple[Tensor, Tensor]:
    """The quotient and remainder of a vector whose elements are between 0 and `most`."""
    bits = _BITS_FOR_FEW if len(rest) <= _FEW_ELEMENTS else _BITS_FOR_MANY
    quotient = None
    for shift in reversed(range(0, (most // divisor).bit_length(), bits)):
        digits = torch.arange(min(2**bits, (most // divisor >> shift) + 1)) << shift
        multiples = (digits * divisor).to(torch.int32)
        passed = (rest.reshape(-1, 1) >= multiples[None, 1:]).to(torch.int32)
        digit = passed.sum(1, dtype=torch.int32)
        part = digits.to(torch.int32).index_select(0, digit) if shift else digit
        quotient = part if quotient is None else quotient + part
        # The clamp changes nothing, and lets the bounds of what follows be proved.
        most_left = divisor - 1 if not shift and divisor <= IN_FLOAT32.high else None
        rest = (rest - multiples.index_select(0, digit)).clamp(0, most_left)
    return rest - rest if quotient is None else quotient, rest


class BeyondInt32(Rule):
    """ExecuTorch cuts every int64 to int32 for QNN, even where the CPU then does the work.

    No rewrite of the graph can change that; `fxmend lower` keeps such integers whole, on the CPU.
    """

    code: str = "INT004"
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    handled_by: Feature | None = Feature.INT64_ON_CPU
    help: str = "Use `fxmend lower`, or bring the integers within int32 before the model."
    witness = Witness(lambda t: t[1:] + t[:-1], lambda: torch.randint(2**40, (8,)))

    def check(self, call: Call) -> Violation | None:
        if call.is_constant or not isinstance(call.result, Tensor):
            return None
        # One finding where they start. The CPU's own sums are int64.
        sources = [call.at(operand) for operand in call.node.all_input_nodes]
        if any(s.node.op == "placeholder" and _overflows(s) for s in sources):
            return Violation(f"{call.name} reads integers beyond int32")
        if call.op is not aten.sum and _overflows(call) and not any(map(_overflows, sources)):
            return Violation(f"the integers of {call.name} pass int32")
        return None


def _overflows(call: Call) -> bool:
    if not is_integer(call.node) or not isinstance(call.result, Tensor) or call.is_stored:
        return False
    if call.analysis(likely_bounds)[call.node].within(INT32):
        return False
    return not Bounds(*map(int, call.value_range())).within(Bounds(-(2**31), 2**31))


class SumInFloat32(Rule):
    """The CPU's kernel for a sum along one axis adds integers in float32, exact only to 2**24."""

    code: str = "INT005"
    ops: Ops = ops("sum")
    effect: Effect = Effect.WRONG_RESULT
    remedy: str = "sums along a second axis of size 1 too, which the CPU does in integers"
    witness = Witness(
        lambda t: (t.sum(1) - t[:, 0] * 8).abs(),
        lambda: 10**12 + torch.randint(100, (4, 8)),
        target="portable",
    )

    def check(self, call: Call) -> Violation | None:
        if not is_integer(call.node) or len(call.get("dim") or ()) != 1 or not call.input.dim():
            return None
        if call.target.backend == "qnn" and call.node not in call.analysis(cpu_integers):
            return None
        if call.analysis(proven_bounds)[call.node].within(IN_FLOAT32):
            return None
        shows = not call.analysis(likely_bounds)[call.node].within(IN_FLOAT32) and (
            Scope(since="1.6").covers(call.target)
            and max(map(abs, call.value_range())) > 2 * IN_FLOAT32.high
        )
        return Violation("the CPU sums integers in float32", quiet=not shows)

    def rewrite(self, call: Call) -> Rewrite:
        if not is_integer(call.node) or not call.input.dim() or len(call.get("dim") or ()) != 1:
            raise Declined("it is no sum of integers along one axis")
        dim = call.dim[0] % call.input.dim()
        return Rewrite(_summed, call["input"], dim, call.keepdim, call.result.dtype)


def _summed(x: Tensor, dim: int, keepdim: bool, dtype: torch.dtype) -> Tensor:
    total = x.unsqueeze(dim).sum((dim, dim + 1), dtype=dtype)
    return total.unsqueeze(dim) if keepdim else total


class OuterProductOfIntegers(Rule):
    """HTP miscomputes a batch of integer products of two reshapes of equally shaped tensors.

    `mask[:, :, None] * mask[:, None]` has this form.
    """

    code: str = "INT007"
    ops: Ops = ops("mul")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "expands one factor, and the product may still run on the CPU"
    witness = Witness(lambda k: k[:, :, None] * k[:, None], lambda: torch.randint(9, (2, 6)))
    fix = staticmethod(lambda x, other: x * torch.broadcast_to(other, _joint_shape(x, other)))

    def check(self, call: Call) -> Violation | None:
        if not is_integer(call.node) or call.is_constant or goes_to_cpu(call):
            return None
        factors = [factor for factor in call.producers if factor.op in RESHAPES]
        if len(factors) < 2 or any(f.result.shape == call.result.shape for f in factors):
            return None
        # Each factor may come through several reshapes, so only the sizes are compared.
        if call.input.numel() != call.other.numel():
            return None
        is_one = call.input.numel() ** 2 == call.result.numel()
        return Violation("two reshapes of integers are broadcast in a product", quiet=is_one)


def _joint_shape(x: Tensor, other: Tensor) -> Any:
    return torch.broadcast_shapes(x.shape, other.shape)


class Integers(RuleSet):
    preconditions: tuple[Rule, ...] = (
        ExactOnCpu(),
        DivisionInFloat(),
        UnboundedDivision(),
        QuotientAsIndex(),
        BeyondInt32(),
        SumInFloat32(),
        OuterProductOfIntegers(),
    )
