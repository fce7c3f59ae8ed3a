"""The least and greatest value of each integer tensor, by interval arithmetic."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import NoValues, constant_value, constants, data_operands
from fxmend.passes.graph.ops import CASTS, MOVES, arguments_of, aten, family_of, ops
from fxmend.passes.graph.tensors import is_static, tensors_of


class Bounds(NamedTuple):
    low: int
    high: int

    @classmethod
    def around(cls, *values: int) -> Bounds:
        return cls(min(values), max(values))

    @classmethod
    def of_type(cls, dtype: torch.dtype) -> Bounds:
        if dtype is torch.bool:
            return cls(0, 1)
        return cls(torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    @property
    def reach(self) -> int:
        return max(-self.low, self.high)

    def within(self, other: Bounds) -> bool:
        return other.low <= self.low and self.high <= other.high

    def cut_to(self, other: Bounds) -> Bounds:
        return Bounds(*(min(max(end, other.low), other.high) for end in self))


HEADROOM = 16
INT32 = Bounds.of_type(torch.int32)
# What an integer that comes from a float can be, where fp16 held the float.
_FROM_FP16 = Bounds(-(2**16), 2**16)
_POSITIONS = ops("argmax argmin argsort")
_WITH_POSITIONS = ops("max min topk sort kthvalue median mode cummax cummin")
_OTHER_MOVES = ops(
    "atleast_1d atleast_2d atleast_3d broadcast_tensors diagonal fliplr flipud index masked_select"
    " meshgrid repeat_interleave roll rot90 take take_along_dim tensor_split unfold"
)
# The arguments whose elements make up the result.
_PICKS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys(MOVES | _OTHER_MOVES | ops("amax amin"), ("input", "tensors")),
    **dict.fromkeys(_WITH_POSITIONS | ops("maximum minimum where"), ("input", "other")),
    **dict.fromkeys(ops("cat stack hstack vstack dstack column_stack"), ("tensors",)),
    **dict.fromkeys(ops("slice_scatter select_scatter"), ("input", "src")),
    aten.index_copy: ("input", "source"),
    aten.masked_fill: ("input", "value"),
    aten.embedding: ("weight",),
    aten.copy: ("src",),
}
DIVISIONS = ops("div floor_divide remainder fmod")


def is_integer(node: Node) -> bool:
    """Whether the node's first result holds integers, and not booleans."""
    return any(_is_whole(t) and t.dtype is not torch.bool for t in tensors_of(node)[:1])


def _is_whole(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex()


class Intervals:
    """Bounds that are worked out on demand. `of_input` gives those of inputs and state."""

    def __init__(
        self, draft: Draft, of_input: Callable[[Node], Bounds | None], from_float: Bounds | None
    ) -> None:
        self.draft, self.of_input, self.from_float = draft, of_input, from_float
        self._unwrapped: dict[Node, Bounds | None] = {}

    def __getitem__(self, node: Node) -> Bounds:
        whole, found = Bounds.of_type(tensors_of(node)[0].dtype), self.unwrapped(node)
        return found if found and found.within(whole) else whole

    def unwrapped(self, node: Node) -> Bounds | None:
        """The bounds before the result wraps around in its type. None where nothing is known."""
        pending, constant = [node], self.draft.analysis(constants)
        while pending:
            current = pending[-1]
            needed = [] if current in constant else filter(_has_bounds, data_operands(current))
            if missing := [operand for operand in needed if operand not in self._unwrapped]:
                pending += missing
            elif pending.pop() not in self._unwrapped:
                self._unwrapped[current] = self._work_out(current)
        return self._unwrapped[node]

    def of(self, argument: Any) -> Bounds | None:
        """The bounds of a node, a number, or a list of them."""
        if isinstance(argument, Node):
            return self[argument] if _has_bounds(argument) else None
        if isinstance(argument, list | tuple):
            parts: list[Any] = [self.of(part) for part in argument]
            return Bounds.around(*sum(parts, ())) if parts and all(parts) else None
        return Bounds(int(argument), int(argument)) if isinstance(argument, int) else None

    def _work_out(self, node: Node) -> Bounds | None:
        if node in self.draft.analysis(constants) and isinstance(node.meta["val"], Tensor):
            with contextlib.suppress(NoValues):
                return _extremes([constant_value(self.draft, node)])
        if node.op != "call_function":
            return self.of_input(node)
        if node.target is operator.getitem:
            source: Any = node.args[0]
            if node.args[1] == 1 and family_of(source.target) in _WITH_POSITIONS:
                return _positions(source)
            if "pool" in str(source.target):
                return _positions(source)
            return self.of(source)
        if not is_integer(node):
            return None
        op, arguments = family_of(node.target), arguments_of(node)
        if op in _POSITIONS:
            return _positions(node)
        if op in _PICKS:
            return self.of([arguments[name] for name in _PICKS[op] if name in arguments])
        if op in CASTS:
            return self.of(node.args[0]) or self.from_float
        return self._computed(node, op, arguments)

    def _computed(self, node: Node, op: Any, arguments: dict[str, Any]) -> Bounds | None:
        if op is aten.one_hot:
            return Bounds(0, 1)
        if op in ops("bucketize searchsorted"):
            edges: Any = arguments.get("boundaries", arguments.get("sorted_sequence"))
            return Bounds(0, edges.meta["val"].shape[-1]) if is_static(edges.meta["val"]) else None
        if op is aten.count_nonzero:
            return Bounds(0, count) if (count := _terms(node)) else None
        x = self.of(node.args[0]) if node.args else None
        if x is None:
            return None
        if op in ops("sum cumsum"):
            count = _count(node) if op is aten.cumsum else _terms(node)
            return Bounds.around(0, x.low * count, x.high * count) if count else None
        if op is aten.diff and arguments["n"] == 1:
            ends = [arguments[name] for name in ("prepend", "append") if arguments[name]]
            x = self.of([node.args[0], *ends])
            return x and _BINARY[aten.sub](x, x)
        if op in ops("clamp clamp_min clamp_max"):
            low, high = self.of(arguments.get("min")), self.of(arguments.get("max"))
            x = Bounds(*map(max, x, low)) if low else x
            return Bounds(*map(min, x, high)) if high else x
        if op in ops("index_put scatter") and not arguments.get("accumulate"):
            written = [arguments[name] for name in ("values", "src", "value") if name in arguments]
            return None if "reduce" in arguments else self.of([node.args[0], *written])
        if op in _UNARY:
            return _UNARY[op](x)
        if op in ops("pad constant_pad_nd"):
            return Bounds.around(*x, int(arguments["value"] or 0))
        y = self.of(node.args[1]) if op in _BINARY else None
        if y and (alpha := arguments.get("alpha", 1)) != 1:
            factor = Bounds(alpha, alpha)
            x, y = (_times(x, factor), y) if op is aten.rsub else (x, _times(y, factor))
        return y and _BINARY[op](x, y)


def _has_bounds(node: Node) -> bool:
    return any(map(_is_whole, tensors_of(node)[:1]))


def _extremes(tensors: list[Tensor]) -> Bounds:
    ends = [int(end) for tensor in tensors if tensor.numel() for end in tensor.long().aminmax()]
    return Bounds.around(*ends or [0])


def _count(node: Node) -> int | None:
    """How many elements of the operand lie along the node's axis, or in all of it."""
    x, dim = tensors_of(node.all_input_nodes[0])[0], arguments_of(node).get("dim")
    count = x.shape[dim] if isinstance(dim, int) and x.dim() else x.numel()
    return count if isinstance(count, int) else None


def _terms(node: Node) -> int | None:
    x, result = tensors_of(node.all_input_nodes[0])[0], node.meta["val"]
    return x.numel() // max(result.numel(), 1) if is_static([x, result]) else None


def _positions(node: Node) -> Bounds | None:
    return Bounds(0, count - 1) if (count := _count(node)) else None


def _times(x: Bounds, y: Bounds) -> Bounds:
    return Bounds.around(*(a * b for a in x for b in y))


def _quotient(x: Bounds, y: Bounds) -> Bounds:
    """Wide enough for both ways of rounding."""
    if y.low <= 0:
        return Bounds(-x.reach, x.reach)
    return Bounds.around(*(q for a in x for b in y for q in (a // b, -(-a // b) * (a < 0))))


def _bits(x: Bounds, y: Bounds) -> Bounds:
    top = 2 ** max(x.reach, y.reach).bit_length()
    return Bounds(-top if min(x.low, y.low) < 0 else 0, top - 1)


def _common_bits(x: Bounds, y: Bounds) -> Bounds:
    caps = [side.high for side in (x, y) if side.low >= 0]
    return Bounds(0, min(caps)) if caps else _bits(x, y)


def _power(x: Bounds, y: Bounds) -> Bounds:
    top = max(x.reach, 1) ** min(max(y.high, 0), 64)
    return Bounds(-top if x.low < 0 else 0, top)


def _shifts(y: Bounds) -> Bounds:
    return Bounds(*(2**bits for bits in y.cut_to(Bounds(0, 64))))


_UNARY: dict[Any, Callable[[Bounds], Bounds]] = {
    aten.abs: lambda x: Bounds(0, x.reach),
    aten.bitwise_not: lambda x: Bounds(-1 - x.high, -1 - x.low),
    aten.neg: lambda x: Bounds(-x.high, -x.low),
    aten.sign: lambda x: Bounds(-1, 1),
    aten.square: lambda x: Bounds(0, x.reach**2),
    **dict.fromkeys(ops("relu tril triu"), lambda x: Bounds.around(0, *x)),
}
_BINARY: dict[Any, Callable[[Bounds, Bounds], Bounds]] = {
    aten.add: lambda x, y: Bounds(x.low + y.low, x.high + y.high),
    aten.sub: lambda x, y: Bounds(x.low - y.high, x.high - y.low),
    aten.rsub: lambda x, y: Bounds(y.low - x.high, y.high - x.low),
    aten.mul: _times,
    aten.pow: _power,
    aten.div: _quotient,
    aten.floor_divide: _quotient,
    aten.remainder: lambda x, y: Bounds(min(y.low + 1, 0), max(y.high - 1, 0)),
    aten.fmod: lambda x, y: Bounds.around(0, *x).cut_to(Bounds(1 - y.reach, y.reach - 1)),
    aten.bitwise_and: _common_bits,
    aten.bitwise_or: _bits,
    aten.bitwise_xor: _bits,
    **dict.fromkeys(ops("__lshift__ bitwise_left_shift"), lambda x, y: _times(x, _shifts(y))),
    **dict.fromkeys(ops("__rshift__ bitwise_right_shift"), lambda x, y: _quotient(x, _shifts(y))),
}


def _as_an_index(node: Node) -> Bounds | None:
    """PyTorch refuses an input that is outside the table which it looks up."""
    for user in node.users:
        if family_of(user.target) is aten.embedding and user.args[1] is node:
            rows = tensors_of(user.all_input_nodes[0])[0].shape[0]
            return Bounds(0, rows - 1) if isinstance(rows, int) else None
    return None


def proven_bounds(draft: Draft) -> Intervals:
    """What holds for every input on which the model runs."""
    return Intervals(draft, _as_an_index, None)


def likely_bounds(draft: Draft) -> Intervals:
    """What holds while each integer input stays within `HEADROOM` times its samples' range."""

    def of_input(node: Node) -> Bounds | None:
        if node in draft.stored:
            seen = [draft.stored[node]]
        else:
            seen = [sample[draft.inputs.index(node)] for sample in draft.model.samples]
        ends = _extremes([torch.as_tensor(t) for t in seen if not getattr(t, "is_meta", False)])
        roomy = Bounds(min(ends.low, 0) * HEADROOM, max(ends.high, 1) * HEADROOM)
        return _as_an_index(node) or roomy.cut_to(Bounds.of_type(node.meta["val"].dtype))

    return Intervals(draft, of_input, _FROM_FP16)
