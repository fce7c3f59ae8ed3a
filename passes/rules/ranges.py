"""Squares and exponentials at the ends of what fp16 holds."""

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
from fxmend.passes.checking.rule import QNN_FLOAT, Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import CASTS, Ops, aten, ops
from fxmend.passes.graph.tensors import is_float, is_static
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

_LARGEST = torch.finfo(torch.float16).max
# Later inputs may be 8 times the samples, or an eighth of them.
_HEADROOM = 8.0
_LEAST_NORMAL, _LEAST = 2.0**-14, 2.0**-24
_ROOTS = ops("sqrt rsqrt")


class Squares:
    """`sum(x * x) * share + eps`, or its root, as a norm or a variance computes it."""

    def __init__(self, x: Node, dims: Any, keepdim: bool, centred: bool = False) -> None:
        shape = x.meta["val"].shape
        self.x, self.keepdim, self.centred = x, bool(keepdim), centred
        self.dims = [dims] if isinstance(dims, int) else list(dims or range(len(shape)))
        self.count = math.prod(shape[dim] for dim in self.dims)
        self.share, self.eps, self.root = 1.0, 0.0, ""


def _squared(call: Call) -> Node | None:
    """The tensor that the node squares."""
    is_square = (
        call.op is aten.square
        or (call.op is aten.pow and call.node.args[1] == 2)
        or (call.op is aten.mul and call.node.args[0] is call.node.args[1])
    )
    return call["input"] if is_square else None


def _sum_of_squares(call: Call) -> Squares | None:
    if call.op not in ops("linalg_vector_norm linalg_norm norm var std sum mean"):
        return None
    if not call.input.dim() or not is_static(call.input) or call.input.dtype != call.result.dtype:
        return None
    dims, keepdim = call.get("dim"), call.get("keepdim", False)
    if call.op in ops("sum mean"):
        if not (x := _squared(call.producer())):
            return None
        found = Squares(x, dims, keepdim)
        found.share = 1 / found.count if call.op is aten.mean else 1
        return found
    found = Squares(call["input"], dims, keepdim, centred=call.op in ops("var std"))
    found.root = "" if call.op is aten.var else "sqrt"
    if found.centred:
        lost = call.get("correction", call.get("unbiased", 1))
        free = found.count - (1 if lost is None else lost)
        found.share = 1 / max(free, 1e-9)
        return found if free > 0 else None
    order = call.get("ord", call.get("p", 2))
    is_spectral = call.op is aten.linalg_norm and order == 2 and len(found.dims) > 1
    return found if order in (2, None) and not is_spectral else None


def _addend(call: Call) -> float | None:
    """The eps that the node adds."""
    plain = call.op is aten.add and call.alpha == 1 and isinstance(call.other, int | float)
    return call.other if plain and call.other >= 0 else None


def _ending_at(call: Call) -> Squares | None:
    if call.op not in _ROOTS:
        found = _sum_of_squares(call)
        readers = [r for u in call.users for r in (u.users if _addend(u) is not None else [u])]
        rooted = found and not found.root and all(reader.op in _ROOTS for reader in readers)
        return None if rooted else found
    source = call.producer()
    eps = _addend(source)
    found = _sum_of_squares(source if eps is None else source.producer())
    if not found or found.root:
        return None
    found.eps, found.root = eps or 0.0, call.name
    return found


def _becomes_rms_norm(call: Call, squares: Squares) -> bool:
    """RecomposeRmsNorm makes one operator of it, which HTP computes in more bits."""
    rank = squares.x.meta["val"].dim()
    if call.op is not aten.rsqrt or [dim % rank for dim in squares.dims] != [rank - 1]:
        return False
    scaled = [user for user in call.users if user.op is aten.mul]
    readers = [r for s in scaled for u in s.users for r in (u.users if u.op in CASTS else [u])]
    weighted = any(r.op is aten.mul and any(p.is_stored for p in r.producers) for r in readers)
    return weighted and squares.eps > 0 and squares.share < 1 and not squares.centred


class SquaresOutOfRange(Rule):
    """A norm or variance squares in fp16, which overflows from 256 on and ends at 0.0002.

    HTP's own layer, group and RMS norms do not. The fix is applied where the samples come within a
    factor of 8 of either end, and holds for all that fp16 holds. It differs from PyTorch by
    rounding, and where float32's own squares overflow or vanish.
    """

    code: str = "RNG001"
    ops: Ops = _ROOTS | ops("linalg_vector_norm linalg_norm norm var std sum mean")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_FLOAT
    remedy: str = "divides by the largest element before squaring, which changes only the rounding"
    exact: bool = False
    witness = Witness(lambda x: F.normalize(x * 300, dim=-1), (3, 16))

    def check(self, call: Call) -> Violation | None:
        if not is_float(call.node) or call.is_constant or Mark.CPU.of(call.node):
            return None
        if not (squares := _ending_at(call)) or _becomes_rms_norm(call, squares):
            return None
        source = call.at(squares.x)
        if _is_scaled(source):
            return None
        values = source.values().nan_to_num(0, 0, 0)
        values = values - values.mean() if squares.centred else values
        typical, peak = float(values.square().mean()), float(values.square().max())
        most = max(peak, typical * squares.count * squares.share)
        if most * _HEADROOM**2 > _LARGEST:
            message = f"the squares that {call.name} reads reach {most:.3g}; fp16 ends at 65504"
            return Violation(message, quiet=most < 2 * _LARGEST)
        least = typical + squares.eps / (squares.count * squares.share)
        if squares.root and typical and least < _LEAST * _HEADROOM**4:
            message = f"the squares that {call.name} reads are near {least:.3g}, too small for fp16"
            return Violation(message, quiet=least > _LEAST)
        return None

    def rewrite(self, call: Call) -> Rewrite:
        if not (s := _ending_at(call)):
            raise Declined("it is no sum of squares")
        shape = list(call.result.shape)
        return Rewrite(_scaled, s.x, s.dims, s.centred, s.share, s.eps, s.root, shape)


def _is_scaled(source: Call) -> bool:
    """Whether the tensor was divided by its own largest element."""
    if source.op is not aten.div or not isinstance(source["other"], Node):
        return False
    unit = source.producer("other")
    while unit.op in ops("clamp mul"):
        unit = unit.producer()
    return unit.op is aten.amax


def _unit(x: Tensor, dims: list[int], least: float = 0.0) -> Tensor:
    """What to divide by, so that the squares along `dims` and their sum fit in fp16."""
    unit = x.abs().amax(dims, True).clamp(max(least, _LEAST_NORMAL), max(least, 1 / _LEAST_NORMAL))
    crowd = math.prod(x.shape[dim] for dim in dims) / 2**12
    return unit * math.sqrt(crowd) if crowd > 1 else unit


def _scaled(
    x: Tensor, dims: list[int], centred: bool, share: float, eps: float, root: str, shape: list[int]
) -> Tensor:
    x = x - x.mean(dims, True) if centred else x
    unit = _unit(x, dims, math.sqrt(eps))
    small = x / unit
    total = (small * small).sum(dims, True)
    if not root:
        side = unit * math.sqrt(share)
        return (total * side * side).reshape(shape)
    if eps:
        slack = torch.full([1] * x.dim(), math.sqrt(eps), dtype=x.dtype) / unit
        total, share = total * share + slack * slack, 1
    length = total.sqrt() * math.sqrt(share) * unit
    ones = torch.ones([1] * x.dim(), dtype=x.dtype)
    return (length if root == "sqrt" else ones / length).reshape(shape)


LEAST_EXPONENT = -80.0


class ExpOfLargeNegative(Rule):
    """HTP's fp16 `exp` of a number between about -350 and -89 is infinite, where it should be 0.

    A Gaussian kernel, a decay or a softmax that is spelt out meets such numbers.
    """

    code: str = "RNG002"
    ops: Ops = ops("exp expm1")
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = QNN_FLOAT
    remedy: str = "clamps the operand at -80, which changes a result by less than 2e-35"
    exact: bool = False
    witness = Witness(lambda x: (x * x * -60).exp(), (4, 16))

    def check(self, call: Call) -> Violation | None:
        if not call.input.is_floating_point() or call.is_constant or Mark.CPU.of(call.node):
            return None
        source = call.producer()
        floor = source.min if source.op is aten.clamp else None
        if isinstance(floor, int | float) and floor >= LEAST_EXPONENT:
            return None
        values = source.values()
        message = f"{call.name} reads numbers near -100, of which HTP makes infinity"
        if bool(((values < -90) & (values > -170)).any()):
            return Violation(message)
        near = source.value_range()[0] * _HEADROOM < LEAST_EXPONENT
        return Violation(message, quiet=True) if near else Violation.precaution(message)

    def rewrite(self, call: Call) -> Rewrite:
        return call.rewritten(_of_clamped, call.node.target)


def _of_clamped(target: Any, x: Tensor) -> Tensor:
    return target(x.clamp(min=LEAST_EXPONENT))


class Ranges(RuleSet):
    preconditions: tuple[Rule, ...] = (SquaresOutOfRange(), ExpOfLargeNegative())
