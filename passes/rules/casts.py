"""Casts, written or implied."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.damage import Damage
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_FLOAT, QNN_QUANTIZED, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.folding import with_operands
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import CASTS, MOVES, Ops, aten, ops
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rewriting.rewrite import SMALL_CONSTANT, Declined, Rewrite
from fxmend.passes.rules.camera import BytesMovedBeforeCast, moves_before

_WHOLE_NUMBERS = ops("floor ceil round trunc sign floor_divide")


class CastRounds(Rule):
    """HTP's cast from float to integer rounds to the nearest, where PyTorch's cuts towards zero.

    Of a quantized tensor it gives the codes, and `fxmend lower` then casts on the CPU.
    """

    code: str = "CAS001"
    ops: Ops = CASTS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "truncates before the cast"
    witness = Witness(lambda x: (x * 3).long(), (3, 5))

    def check(self, call: Call) -> Violation | None:
        to_integer = not is_float(call.node) and call.result.dtype is not torch.bool
        if (
            not to_integer
            or not call.input.is_floating_point()
            or call.producer().op in _WHOLE_NUMBERS
        ):
            return None
        values = call.producer().values()
        whole = bool((values == values.round()).all()) and not call.precision.quantized
        on_cpu = call.input.dim() > 4 and call.result.dtype is torch.int32
        rounded = Damage(call.node, lambda x, *_, **__: x.round().to(call.result.dtype))
        damage = rounded if call.is_constant and not call.precision.quantized else None
        message = f"fractions are cast to {call.result.dtype}"
        return Violation(message, quiet=whole or on_cpu, damage=damage)

    def rewrite(self, call: Call) -> Rewrite:
        if call.precision.quantized:
            raise Declined("quantizing would move the truncated values off the whole numbers")
        return Rewrite(_truncated, call["input"], call.result.dtype)


def _truncated(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.trunc().to(dtype)


class NonBlockingCast(Rule):
    """ExecuTorch's copy refuses `non_blocking=True`, which means nothing on one device."""

    code: str = "CAS006"
    ops: Ops = CASTS | ops("copy")
    effect: Effect = Effect.CRASH
    remedy: str = "leaves the flag out"
    witness = Witness(lambda x: x.to(torch.int32, non_blocking=True), (3, 5), target="portable")

    def check(self, call: Call) -> Violation | None:
        if not call.get("non_blocking"):
            return None
        # Export drops a cast that changes nothing, and QNN takes the others.
        is_run = call.result.dtype is not call.input.dtype and call.target.backend != "qnn"
        return Violation(f"{call.name} has non_blocking=True", quiet=not is_run)

    def rewrite(self, call: Call) -> Rewrite:
        return call.again(non_blocking=False)


class CastToBool(Rule):
    """HTP's cast to bool keeps the number, so only 0 and 1 come out as false and true."""

    code: str = "CAS002"
    ops: Ops = CASTS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "compares with zero"
    witness = Witness(lambda x: x.bool().float(), (3, 5))

    def check(self, call: Call) -> Violation | None:
        if call.result.dtype is not torch.bool or call.input.dtype is torch.bool:
            return None
        message = "numbers other than 0 and 1 are cast to bool"
        # Other inputs may hold other numbers than the examples do.
        is_harmless = _is_binary(call)
        return Violation.precaution(message, Feature.TIDYING) if is_harmless else Violation(message)

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(torch.ne, call["input"], 0)


def _is_binary(call: Call) -> bool:
    values = call.producer().values()
    return bool(((values == 0) | (values == 1)).all())


class BytesAsTruthValues(Rule):
    """HTP's cast of uint8 to fp16 takes the bytes for booleans, so pixels become 0 and 1."""

    code: str = "CAS005"
    ops: Ops = CASTS | ops("add sub rsub mul div")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_FLOAT
    remedy: str = "casts by way of int32"
    witness = Witness(lambda image: image / 255, lambda: torch.randint(256, (3, 5)).byte())

    def check(self, call: Call) -> Violation | None:
        if is_float(call.node) and any(self._operands(call)):
            return Violation(f"{call.name} turns uint8 into float")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return with_operands(call, _widened, self._operands(call))

    @staticmethod
    def _operands(call: Call) -> list[bool]:
        return [_holds_bytes(source) for source in call.producers]


def _holds_bytes(source: Call) -> bool:
    """Whether this is uint8, or a cast of it, which ExecuTorch fuses with the next one."""
    while source.op in CASTS and not is_float(source.node):
        if source.input.dtype is torch.bool:
            return False
        if source.result.dtype is torch.uint8:
            break
        source = source.producer()
    return getattr(source.result, "dtype", None) is torch.uint8 and not source.is_constant


def _widened(x: Tensor) -> Tensor:
    # The clamp keeps the backend from fusing this cast with the next.
    return x.to(torch.int32).clamp(min=0)


class PromotedOperand(Rule):
    """An integer or boolean operand of float arithmetic is cast only after the quantizer has run.

    The cast has no encoding, so QNN refuses the operator that reads it. The quantizers also observe
    every operand of `cat` and `stack`, and fail on one that is not float.
    """

    code: str = "CAS003"
    ops: Ops = ops("add sub mul div maximum minimum cat stack")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = Scope(quantized=True)
    remedy: str = "casts the operand explicitly"
    witness = Witness(lambda x, mask: x * mask, (3, 5), lambda: torch.rand(3, 5) > 0.5)

    def check(self, call: Call) -> Violation | None:
        operands = [
            t for t in (a.meta["val"] for a in call.node.all_input_nodes) if isinstance(t, Tensor)
        ]
        if not is_float(call.node) or all(tensor.is_floating_point() for tensor in operands):
            return None
        message = f"{call.name} promotes an integer or boolean operand to float"
        if call.op is aten.cat or (call.op is aten.stack and call.target.backend == "qnn"):
            return Violation(message, Effect.CRASH if call.will_be_quantized else None)
        return Violation(message) if call.target.backend == "qnn" else None

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(
            _promoted, call.node.target, call.result.dtype, *call.node.args, **call.node.kwargs
        )


def _promoted(target: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    def cast(a: Any) -> Any:
        return a.to(dtype) if isinstance(a, Tensor) and a.dtype != dtype else a

    return target(*torch.fx.node.map_aggregate(args, cast), **kwargs)


class PromotedByLimit(Rule):
    """HTP refuses a clamp of integers to a float, as in `mask.sum(1).clamp(min=1e-9)`."""

    code: str = "CAS011"
    ops: Ops = ops("clamp clamp_min clamp_max")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "casts the operand explicitly"
    witness = Witness(lambda x, n: x / n.clamp(min=0.5), (3, 5), lambda: torch.randint(4, (3, 5)))

    def check(self, call: Call) -> Violation | None:
        if is_float(call.node) and not call.input.is_floating_point() and not call.is_constant:
            return Violation(f"{call.name} promotes integers to float")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        return PromotedOperand().rewrite(call)


class IntegersAsCodes(Rule):
    """HTP's cast of computed integers to a quantized tensor takes them for its codes.

    They come out multiplied by the scale. Booleans and integer inputs are cast rightly.
    The fix clips the integers to their calibrated range, as quantizing them would.
    """

    code: str = "CAS004"
    ops: Ops = CASTS
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_QUANTIZED
    remedy: str = "looks the integers up in a table of floats, which spans those of the samples"
    exact: bool = False
    witness = Witness(lambda x, n: x * (n + 1).float(), (2, 5), lambda: torch.tensor([[1], [4]]))

    def check(self, call: Call) -> Violation | None:
        if (
            not is_float(call.node)
            or call.input.is_floating_point()
            or call.input.dtype is torch.bool
        ):
            return None
        source = call.producer()
        if call.is_constant or source.node.op == "placeholder" or Mark.FLOAT.of(call.node):
            return None
        while source.op in MOVES:
            source = source.producer()
        moves = moves_before(call)
        is_given = bool(moves) and moves[-1].all_input_nodes[0].op == "placeholder"
        message = f"integers from {source.name} are cast to a quantized tensor"
        return Violation(message, quiet=source.node.op == "placeholder" or is_given)

    def rewrite(self, call: Call) -> Rewrite:
        low, high = map(int, call.producer().value_range())
        low, high = min(low, 0), max(high, 1)
        if high - low > SMALL_CONSTANT:
            raise Declined("the integers span too wide a range for a table")
        return Rewrite(_looked_up, call["input"], low, high, call.result.dtype)


def _looked_up(x: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    places = x.reshape(-1).to(torch.int32).clamp(low, high)
    table = torch.arange(low, high + 1, dtype=dtype)
    return table.index_select(0, places - low if low else places).reshape(x.shape)


class Casts(RuleSet):
    preconditions: tuple[Rule, ...] = (
        CastRounds(),
        NonBlockingCast(),
        CastToBool(),
        BytesMovedBeforeCast(),
        BytesAsTruthValues(),
        PromotedOperand(),
        PromotedByLimit(),
        IntegersAsCodes(),
    )
