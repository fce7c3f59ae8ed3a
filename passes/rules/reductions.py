"""Sums, means and extremes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, QNN_FLOAT, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.folding import with_operands
from fxmend.passes.graph.ops import Ops, aten, ops
from fxmend.passes.graph.tensors import is_static
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.integers import goes_to_cpu
from fxmend.passes.rules.wide_integers import cpu_integers


class ExtremeWithIndices(Rule):
    """The builders of `max` and `min` along an axis make the values, and no indices.

    DecomposeMinMaxDim adds those, but only where a strict export of the module recorded the call as
    `torch.max` or `torch.min`. The builder also takes a result of length 2 for (values, indices).
    """

    code: str = "RED001"
    ops: Ops = ops("max min")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "uses amax and argmax, or amin and argmin"
    witness = Witness(lambda x: tuple(x.max(1)), (3, 5))

    def check(self, call: Call) -> Violation | None:
        if "dim" not in call:
            return None
        if call.uses_result(1):
            stock_adds_them = _is_recorded_as_function(call) and not call.precision.quantized
            on_cpu = call.precision.quantized and not call.uses_result(0)
            effect = Effect.CPU_FALLBACK if on_cpu else None
            return Violation(f"the indices of {call.name} are used", effect, stock_adds_them)
        if call.result[0].shape[:1] == (2,):
            # An fp16 linear layer reshapes its operand, and so reads all of it.
            readers = {reader.op for item in call.users for reader in item.users}
            unharmed = readers == {aten.linear} and not call.precision.quantized
            message = f"the result of {call.name} has length 2"
            return Violation(message, Effect.WRONG_RESULT, quiet=unharmed)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        pair = (torch.amax, torch.argmax) if call.op is aten.max else (torch.amin, torch.argmin)
        return Rewrite(_apart, pair, call["input"], call.dim, call.keepdim)


def _is_recorded_as_function(call: Call) -> bool:
    if call.draft.model.from_module:
        return bool(call.node.meta.get("torch_fn", ("", ""))[1].startswith("builtin_function"))
    recorded = call.node.meta.get("source_fn_stack") or [("", None)]
    return recorded[-1][1] in (torch.max, torch.min)


def _apart(pair: Sequence[Any], x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return [reduce(x, dim, keepdim) for reduce in pair]


class ReductionOfEverything(Rule):
    """A reduction that names no axis has no builder, or becomes a sum that QNN refuses."""

    code: str = "RED002"
    ops: Ops = ops("sum mean max min amax amin")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "names the axes"
    witness = Witness(lambda x: x / x.abs().sum(), (3, 5))

    def check(self, call: Call) -> Violation | None:
        if "other" in call or call.get("dim") not in (None, ()) or not call.input.dim():
            return None
        if call.op in ops("amax amin") and call.omits("dim"):
            return None
        if call.op is aten.mean and "dim" in call:
            return None
        crashes = "dim" in call and call.dim is None
        return Violation(f"{call.name} names no axis", Effect.CRASH if crashes else None)

    def rewrite(self, call: Call) -> Rewrite:
        name = {"max": "amax", "min": "amin"}.get(call.name, call.name)
        return Rewrite(
            _of_everything, name, call["input"], call.result.dtype, list(call.result.shape)
        )


def _of_everything(name: str, x: Tensor, dtype: torch.dtype, shape: list[int]) -> Tensor:
    x = x if x.dtype == dtype else x.to(dtype)
    return getattr(x.reshape(1, -1), name)(1).reshape(shape)


class IntegerSum(Rule):
    """A sum of integers or booleans is int64, which QNN's ReduceSum refuses.

    HTP sums int32 exactly up to 2**24. The fix is applied where the sum provably stays below that,
    or where it only becomes an index, a float or a truth value, and the samples stay far below.
    """

    code: str = "RED003"
    ops: Ops = ops("sum cumsum")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "sums as int32, which is exact while the sum stays below 2**24"
    exact: bool = False
    witness = Witness(lambda mask: mask.sum(1), lambda: torch.rand(3, 5) > 0.5)

    def check(self, call: Call) -> Violation | None:
        if "dim" not in call or call.dim in (None, ()) or call.result.dtype is not torch.int64:
            return None
        if (call.op is aten.sum or call.input.dtype is torch.bool) and not goes_to_cpu(call):
            return Violation(f"{call.name} gives int64")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if call.node in call.analysis(cpu_integers):
            raise Declined("its sums may pass 2**24, beyond which HTP rounds them")
        keepdim = [call.keepdim] if "keepdim" in call else []
        return Rewrite(_as_int32, call.name, call["input"], call["dim"], *keepdim)


def _as_int32(name: str, x: Tensor, *arguments: Any) -> Tensor:
    return getattr(x.to(torch.int32), name)(*arguments, dtype=torch.int32).to(torch.int64)


class SumWithCast(Rule):
    """QNN refuses a sum whose `dtype` is not its operand's."""

    code: str = "RED008"
    ops: Ops = ops("sum cumsum")
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    remedy: str = "casts first"
    witness = Witness(lambda x: x.floor().cumsum(1, dtype=torch.int32), (3, 5))

    def check(self, call: Call) -> Violation | None:
        kinds = {call.input.dtype, call.result.dtype}
        if kinds != {torch.float32, torch.int32} or goes_to_cpu(call):
            return None
        return Violation(f"{call.name} turns {call.input.dtype} into {call.result.dtype}")

    def rewrite(self, call: Call) -> Rewrite:
        dtype = call.result.dtype
        return with_operands(call, lambda x: x.to(dtype), [True])


class ReductionOfScalar(Rule):
    """HTP cannot prepare a reduction of a tensor that has no axes.

    XNNPACK fails on a softmax of one, and the CPU's sums fail where an axis is named.
    """

    code: str = "RED005"
    ops: Ops = ops("sum mean amax amin softmax cumsum logsumexp")
    effect: Effect = Effect.CRASH
    remedy: str = "reduces a tensor of one element"
    witness = Witness(torch.amax, ())

    def check(self, call: Call) -> Violation | None:
        if call.input.dim():
            return None
        if call.op is aten.softmax:
            fails = call.target.backend == "xnnpack" and call.dim == -1
            return Violation("softmax reads a tensor of rank 0") if fails else None
        on_qnn, names_an_axis = call.target.backend == "qnn", call.get("dim") not in (None, ())
        if not on_qnn and not (names_an_axis and call.op in ops("sum cumsum logsumexp")):
            return None
        harmless = call.op is aten.cumsum or (call.op is aten.mean and not names_an_axis)
        return Violation(f"{call.name} reads a tensor of rank 0", quiet=on_qnn and harmless)

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is aten.softmax:
            return Rewrite(lambda x: x.reshape(1).softmax(0).reshape(()), call["input"])
        name = "sum" if call.op in ops("cumsum logsumexp") else call.name
        return Rewrite(_of_everything, name, call["input"], call.result.dtype, [])


class LogSoftmaxOfOne(Rule):
    """HTP's log softmax along an axis of size 1 gives other numbers than zero."""

    code: str = "RED006"
    ops: Ops = ops("log_softmax _log_softmax")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_FLOAT
    remedy: str = "subtracts the operand from itself"
    witness = Witness(lambda x: x.log_softmax(-1) + 1, (3, 1))

    def check(self, call: Call) -> Violation | None:
        rank = call.input.dim()
        if not rank or call.input.shape[call.dim] != 1:
            return None
        # Along the other axes it runs on the CPU.
        return Violation("the axis has size 1", quiet=call.dim % rank not in (1, rank - 1))

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(lambda x, dtype: (x - x).to(dtype), call["input"], call.result.dtype)


class PlaceInWholeTensor(Rule):
    """With `keepdim` and no axis, the argmax builders reduce only one axis."""

    code: str = "RED007"
    ops: Ops = ops("argmax argmin")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN
    remedy: str = "reduces the flattened tensor"
    witness = Witness(lambda x: torch.argmax(-x, keepdim=True), (2, 3, 5))

    def check(self, call: Call) -> Violation | None:
        is_whole = call.dim is None and call.keepdim and call.input.dim() > 1
        return Violation(f"{call.name} keeps all axes") if is_whole else None

    def rewrite(self, call: Call) -> Rewrite:
        return Rewrite(_of_flattened, call.node.target, call["input"])


def _of_flattened(target: Any, x: Tensor) -> Tensor:
    return target(x.reshape(1, -1), 1, True).reshape([1] * x.dim())


class MaximumAsPool(Rule):
    """XNNPACK takes any `max` along an axis of a rank-4 tensor, and builds it as a pool.

    That works only along axis 2 or 3, written so, and with `keepdim`. Spatial attention takes the
    maximum along axis 1.
    """

    code: str = "RED009"
    ops: Ops = ops("max")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend="xnnpack")
    remedy: str = "reshapes the tensor so that the axis is the third"
    witness = Witness(lambda x: x.max(1, True).values, (2, 3, 4, 5))

    def check(self, call: Call) -> Violation | None:
        if "dim" not in call or call.input.dim() != 4 or call.uses_result(1) or call.is_constant:
            return None
        if call.input.dtype not in (torch.float32, torch.float16):
            return None
        is_pool = call.keepdim and call.dim in (2, 3)
        return None if is_pool else Violation(f"max has dim={call.dim}, keepdim={call.keepdim}")

    def rewrite(self, call: Call) -> Rewrite:
        is_pool = is_static(call.input) and call.input.shape[call.dim] > 1
        pair = _pooled if is_pool else torch.amax, torch.argmax
        return Rewrite(_apart, pair, call["input"], call.dim, call.keepdim)


def _pooled(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    dim %= x.dim()
    pooled = x.reshape(x.shape[:dim].numel(), 1, x.shape[dim], -1).max(2, True).values
    return pooled.reshape(x.amax(dim, keepdim).shape)


class Reductions(RuleSet):
    preconditions: tuple[Rule, ...] = (
        PlaceInWholeTensor(),
        ExtremeWithIndices(),
        ReductionOfEverything(),
        IntegerSum(),
        SumWithCast(),
        ReductionOfScalar(),
        LogSoftmaxOfOne(),
        MaximumAsPool(),
    )
