"""Powers and roots of a dynamic size, which ExecuTorch's arithmetic on numbers lacks."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.ops import Ops, aten, ops
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

_POWERS: dict[Any, Callable[..., Tensor]] = {operator.pow: operator.pow, torch.sym_sqrt: torch.sqrt}
_ON_TENSORS: dict[Any, Callable[..., Tensor]] = {
    **_POWERS,
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)},
    torch.sym_float: Tensor.float,
}


class PowerOfSize(Rule):
    """ExecuTorch computes no power or root of a dynamic size, as in `x * x.size(1) ** -0.5`.

    Attention has one in its default scale, where the width of its heads is dynamic.
    """

    code: str = "OPS013"
    ops: Ops = ops("add sub rsub mul div scaled_dot_product_attention")
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend=("xnnpack", "vulkan", "portable"))
    remedy: str = "computes the power in a tensor"
    witness = Witness(
        lambda x: x * x.size(0) ** -0.5,
        (3, 8),
        target="portable",
        dynamic_shapes={"inputs": ({0: torch.export.Dim("length", max=8)},)},
    )

    def check(self, call: Call) -> Violation | None:
        if call.op is not aten.scaled_dot_product_attention:
            has_one = _has_a_power(call["other"])
            return Violation(f"{call.name} takes a power of a dynamic size") if has_one else None
        if call.scale is None and not isinstance(call.query.shape[-1], int):
            return Violation("attention is scaled by the root of a dynamic width")
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is aten.scaled_dot_product_attention:
            return Rewrite(_attend_to_scaled_query, **call.arguments)
        sizes = _sizes_behind(call["other"])
        options = {name: call[name] for name in ("alpha", "rounding_mode") if name in call}

        def combine(x: Tensor, values: list[Any], **options: Any) -> Tensor:
            number = _in_tensors(call["other"], dict(zip(sizes, values, strict=True)))
            return getattr(torch, call.op.__name__)(x, number, **options)

        return Rewrite(combine, call["input"], sizes, **options)


def _attend_to_scaled_query(query: Tensor, **others: Any) -> Tensor:
    scale, others["scale"] = _tensor(query.shape[-1]).float().rsqrt(), 1.0
    return F.scaled_dot_product_attention(query * scale, **others)


def _has_a_power(number: Any) -> bool:
    """Whether it is a number of the graph, and a power or computed from one."""
    value = number.meta.get("val") if isinstance(number, Node) else None
    if not isinstance(value, torch.SymInt | torch.SymFloat):
        return False
    return number.target in _POWERS or any(map(_has_a_power, number.all_input_nodes))


def _sizes_behind(number: Node) -> list[Node]:
    """List the operands that ExecuTorch can still compute as numbers."""
    if not _has_a_power(number):
        return [number]
    if number.target not in _ON_TENSORS:
        raise Declined(f"the power goes through {number.name}")
    return list(dict.fromkeys(n for a in number.all_input_nodes for n in _sizes_behind(a)))


def _in_tensors(number: Any, sizes: dict[Node, Any]) -> Any:
    if not isinstance(number, Node):
        return number
    if number in sizes:
        return _tensor(sizes[number])
    return _ON_TENSORS[number.target](*(_in_tensors(each, sizes) for each in number.args))


def _tensor(size: Any) -> Tensor:
    is_whole = isinstance(size, int | torch.SymInt)
    return torch.full((), size, dtype=torch.int64 if is_whole else torch.float32)
