"""Booleans where numbers are expected, and numbers where booleans are."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_FLOAT, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.bounds import Bounds, is_integer, proven_bounds
from fxmend.passes.graph.ops import Ops, aten, call_by_name, ops
from fxmend.passes.graph.tensors import is_static, tensors_in, values_of
from fxmend.passes.rewriting.rewrite import Rewrite
from fxmend.passes.rules.integers import goes_to_cpu

_LOGICAL = {aten.bitwise_and: torch.logical_and, aten.bitwise_or: torch.bitwise_or}


def _is_truth(value: Any) -> bool:
    return getattr(value, "dtype", None) is torch.bool


class ComparedTruth(Rule):
    """HTP compares no booleans, as `mask == 0` asks of it."""

    code: str = "CAS007"
    ops: Ops = ops("eq ne gt ge lt le")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "casts the booleans to numbers"
    witness = Witness(
        lambda x, keep: x.masked_fill(keep == 0, 1.0), (3, 5), lambda: torch.rand(3, 5) > 0.5
    )

    def check(self, call: Call) -> Violation | None:
        if call.is_constant or goes_to_cpu(call) or not any(map(_is_truth, _operands(call))):
            return None
        return Violation(f"{call.name} compares booleans")

    def rewrite(self, call: Call) -> Rewrite:
        dtype = torch.result_type(*_operands(call))
        dtype = torch.int32 if dtype is torch.bool else dtype
        return Rewrite(_as_numbers, call.node.target, dtype, *call.node.args)


def _operands(call: Call) -> list[Any]:
    return list(values_of(call.node.args))


def _as_numbers(target: Any, dtype: torch.dtype, *operands: Any) -> Tensor:
    cast = (each.to(dtype) if _is_truth(each) else each for each in operands)
    return target(*(int(each) if isinstance(each, bool) else each for each in cast))


class LogicOfNumbers(Rule):
    """HTP's logic takes only booleans. So does `&`, which masks of zeros and ones are joined by."""

    code: str = "CAS008"
    ops: Ops = ops("logical_not logical_and bitwise_and bitwise_or")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "compares the numbers with zero"
    witness = Witness(
        lambda x, count: x.masked_fill(count.logical_not(), 1.0),
        (3, 5),
        lambda: torch.randint(3, (3, 5)),
    )

    def check(self, call: Call) -> Violation | None:
        operands = _operands(call)
        if call.is_constant or goes_to_cpu(call) or all(map(_is_truth, operands)):
            return None
        if not all(isinstance(operand, Tensor) for operand in operands):
            return None
        if call.op in _LOGICAL:
            bounds = call.analysis(proven_bounds)
            numbers = filter(is_integer, call.node.all_input_nodes)
            if not all(bounds[number].within(Bounds(0, 1)) for number in numbers):
                return None
        return Violation(f"{call.name} reads numbers")

    def rewrite(self, call: Call) -> Rewrite:
        logic = _LOGICAL.get(call.op, call.node.target)
        return Rewrite(_as_truths, logic, call.result.dtype, *call.node.args)


def _as_truths(logic: Any, dtype: torch.dtype, *operands: Tensor) -> Tensor:
    result = logic(*(each if _is_truth(each) else each != 0 for each in operands))
    return result if dtype is torch.bool else result.to(dtype)


class MovedTruth(Rule):
    """HTP does not slice, pad, gather, scatter or choose between booleans, as masks are built.

    A stack or a scatter of them is kept whole, and ends the lowering.
    """

    code: str = "CAS009"
    ops: Ops = ops(
        "amax amin constant_pad_nd diff flip gather masked_fill maximum minimum narrow pad roll"
        " scatter select slice stack unbind where"
    )
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "moves them as integers"
    witness = Witness(lambda x: x[:, 1:].masked_fill((x > 0)[:, :-1], 1.0), (3, 5))

    def check(self, call: Call) -> Violation | None:
        if call.is_constant or goes_to_cpu(call) or not is_static(call.result):
            return None
        if not any(map(_is_truth, tensors_in(call.result))):
            return None
        if call.get("n", 1) != 1 or (
            call.op is aten.slice and call.result.shape == call.input.shape
        ):
            return None
        crashes = call.op is aten.stack or "src" in call.arguments
        return Violation(f"{call.name} moves booleans", Effect.CRASH if crashes else None)

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(_as_integers, call.node.target, **call.arguments)


def _as_integers(target: Any, **arguments: Any) -> list[Tensor]:
    for name in arguments.keys() - {"condition", "mask"}:
        arguments[name] = tree_map_only(Tensor, _integers, arguments[name])
    if type(arguments.get("value")) in (bool, int, float):
        arguments["value"] = int(bool(arguments["value"]))
    return [result != 0 for result in tensors_in(call_by_name(target, arguments))]


def _integers(x: Tensor) -> Tensor:
    return x.to(torch.int32) if _is_truth(x) else x


class InfinityTest(Rule):
    """HTP validates `isinf` and then cannot prepare it. Nor does it compare with infinity.

    `fxmend lower` leaves it to the CPU.
    """

    code: str = "CAS010"
    ops: Ops = ops("isinf")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN_FLOAT
    handled_by: Feature | None = Feature.SUPPORT_CHECK
    help: str = "Pass a mask in place of infinities, or use `fxmend lower`."
    witness = Witness(lambda x: x.masked_fill(x.isinf(), 0.0), (3, 5))

    def check(self, call: Call) -> Violation | None:
        return None if call.is_constant else Violation("HTP has no isinf")


class Truth(RuleSet):
    preconditions: tuple[Rule, ...] = (
        ComparedTruth(),
        LogicOfNumbers(),
        MovedTruth(),
        InfinityTest(),
    )
