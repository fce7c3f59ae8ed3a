"""The rules that keep such values in a type that holds them."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import data_operands
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import CONVOLUTIONS, aten, call_by_name, ops
from fxmend.passes.graph.qdq import is_qdq
from fxmend.passes.graph.tensors import is_float, tensors_of
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.float32.accumulators import accumulators, unbounded
from fxmend.passes.rules.float32.angles import angles
from fxmend.passes.rules.float32.nans import is_nan_test, nans
from fxmend.passes.rules.float32.paths import is_outer_product

# State that takes so many calls to forget a value multiplies its rounding errors by as much.
# That is then 3% of its size: in 8 bits at the first, and in fp16 at the second.
_LONG_FOR_8_BITS, _LONG_FOR_FP16 = 8, 64
_PRODUCTS = CONVOLUTIONS | ops("linear matmul mm bmm")
_ANGLE = "it turns a position or a time into an angle, which needs float32's digits"
_NAN = "its values may be NaN or infinite, which only float32 keeps"
_GROWS = "its values grow with the length of the stream"
_REMEMBERS = "it adds to state with a long memory, in which rounding errors would add up"


def float32_nodes(draft: Draft) -> dict[Node, str]:
    """The operators that need float32, and why."""
    found = dict.fromkeys(_remembering(draft, _LONG_FOR_FP16), _REMEMBERS)
    found |= dict.fromkeys(draft.analysis(_growing_operands), _GROWS)
    found |= dict.fromkeys(draft.analysis(nans).readers, _NAN)
    return found | dict.fromkeys(draft.analysis(angles), _ANGLE)


def _growing_operands(draft: Draft) -> dict[Node, list[int]]:
    """The operators that read or give a growing tensor, with the places of those that they read.

    A place still names an operand after a rewrite has replaced it.
    """
    growing = unbounded(draft)
    return {
        node: [at for at, arg in enumerate(node.args) if isinstance(arg, Node) and arg in growing]
        for node in (draft.operations if growing else ())
        if growing.intersection((node, *data_operands(node)))
        and tensors_of(node)
        and node.target is not aten.copy_.default
    }


def _remembering(draft: Draft, calls: float) -> set[Node]:
    long = [name for name, memory in draft.model.domain.memory.items() if memory > calls]
    return {node for name in long for node in draft.analysis(accumulators).get(name, ())}


def _has_half_floats(call: Call) -> bool:
    return 16 in (call.target.numbers.float_bits, call.target.capabilities.floats.float_bits)


def _marks_for_float32(call: Call) -> list[Mark]:
    """None are needed where the target computes in float32 anyway."""
    marks = [Mark.CPU] if _has_half_floats(call) else []
    has_floats = any(map(is_float, (call.node, *call.node.all_input_nodes)))
    if call.target.quantized and has_floats:
        marks.append(Mark.FLOAT)
    return marks


class KeptInFloat32(Rule):
    """`fxmend lower` computes in float32 what neither fp16 nor integer codes hold.

    That is the angle of a position, a time or a phase; whatever may be NaN on its way to a test or
    an output; state that takes over 64 calls to forget a value; and all that grows with the length
    of a stream. Where the accelerator has only fp16, those operators run on the CPU. A product with
    a growing operand, and a linear layer that reads NaN, stay on the accelerator: the operand is
    scaled down, or its NaN is added back. This makes no finding.
    """

    code: str = "RNG003"
    effect: Effect = Effect.WRONG_RESULT
    needs: Feature | None = Feature.PARTITIONER
    remedy: str = "keeps it in float32"

    def check(self, call: Call) -> Violation | None:
        marks = _marks_for_float32(call)
        if all(mark.of(call.node) for mark in marks):
            return None
        why = call.analysis(float32_nodes).get(call.node)
        # Activations that are quantized as they come have no range to leave.
        if not why or (call.target.numbers.dynamic and why != _NAN):
            return None
        return None if is_qdq(call.node) else Violation(why, quiet=True)

    def rewrite(self, call: Call) -> Rewrite:
        if not (why := call.analysis(float32_nodes).get(call.node)):
            raise Declined("the target's numbers hold it")
        is_outer = is_float(call.node) and is_outer_product(call.node)
        if why == _NAN and call.op is aten.linear:
            return call.rewritten(_linear_around_nan)
        if why == _GROWS and call.op in _PRODUCTS and not is_outer:
            places = call.analysis(_growing_operands)[call.node]
            if names := [list(call.arguments)[at] for at in places if at < 2]:
                return Rewrite(_scaled_product, call.node.target, names, **call.arguments)
        # The new nodes inherit the marks.
        for mark in _marks_for_float32(call):
            mark.set(call.node, why)
        if is_outer and _has_half_floats(call):
            return Rewrite(torch.mul, *call.node.args[:2])
        return call.again()


def _linear_around_nan(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A row's sum of zeros is NaN just where the row holds one."""
    return F.linear(x.nan_to_num(0.0, 0.0, 0.0), weight, bias) + (x * 0.0).sum(-1, keepdim=True)


def _scaled_product(target: Any, growing: list[str], **arguments: Any) -> Tensor:
    units = []
    for name in growing:
        units.append(arguments[name].abs().amax(tuple(range(arguments[name].dim()))) + 1e-30)
        arguments[name] = arguments[name] / units[-1]
    bias = arguments.get("bias")
    result = call_by_name(target, arguments | {"bias": None})
    for unit in units:
        result = result * unit
    if bias is None:
        return result
    is_linear = target is aten.linear.default
    return result + (
        bias if is_linear else bias.reshape(-1, *[1] * (arguments["weight"].dim() - 2))
    )


class WideState(Rule):
    """`fxmend lower` gives more than 8 bits to state that takes over 8 calls to forget a value.

    In 8 bits, a moving average stops short of its level once a step rounds to nothing. The update
    gets 16 bits on QNN, and float32 on XNNPACK. This makes no finding.
    """

    code: str = "RNG004"
    effect: Effect = Effect.WRONG_RESULT
    remedy: str = "updates the state in more bits"

    def check(self, call: Call) -> Violation | None:
        numbers = call.target.numbers
        if not call.will_be_quantized or numbers.activation_bits != 8 or numbers.dynamic:
            return None
        if Mark.WIDE.of(call.node) or Mark.FLOAT.of(call.node):
            return None
        return (
            Violation(_REMEMBERS, quiet=True) if call.node in call.analysis(_for_16_bits) else None
        )

    def rewrite(self, call: Call) -> Rewrite:
        has_16_bits = call.target.capabilities.with_activations(16)
        (Mark.WIDE if has_16_bits else Mark.FLOAT).set(call.node, _REMEMBERS)
        return call.again()


def _for_16_bits(draft: Draft) -> set[Node]:
    return _remembering(draft, _LONG_FOR_8_BITS)


class LostNan(Rule):
    """HTP has no NaN. In fp16 it is a large number that arithmetic changes, and codes lose it.

    `isnan`, `nan_to_num` and their kin then miss it, and take infinity for it. A NaN that the model
    writes comes out as a number. `fxmend lower` runs those operators on the CPU.
    """

    code: str = "RNG005"
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    help: str = "Use `fxmend lower`, or pass a mask in place of NaN."
    witness = Witness(lambda x: (x * 0.25).isnan(), lambda: torch.tensor([1.0, math.nan, -2.0]))

    def check(self, call: Call) -> Violation | None:
        found = call.analysis(nans)
        if call.node not in found.readers or Mark.CPU.of(call.node):
            return None
        if is_nan_test(call.node) and call.op is not aten.isinf:
            if call["input"].op == "placeholder" and not call.precision.quantized:
                return Violation(f"{call.name} takes infinity for NaN", Effect.PRECISION_RISK)
            return Violation(f"{call.name} looks for NaN, which HTP does not keep")
        if call.node in found.carriers and any(user.node.op == "output" for user in call.users):
            return Violation(f"{call.name} gives NaN, of which HTP makes a number")
        return None


class Float32(RuleSet):
    preconditions: tuple[Rule, ...] = (KeptInFloat32(), WideState(), LostNan())
