"""What ExecuTorch 1.6 compiles for Vulkan, and the runtime of 1.5 cannot load.

The findings say "may", since no runtime of 1.6 was tried. Each fix suits both.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.decompose import decomposition, leaves_of
from fxmend.passes.forms.folding import with_operands
from fxmend.passes.forms.pieces import behind_an_axis, one_hot
from fxmend.passes.graph.ops import CONVOLUTIONS, MOVES, Ops, aten, ops, overload_of
from fxmend.passes.graph.tensors import depends_on_data
from fxmend.passes.rewriting.rewrite import Rewrite
from fxmend.passes.rules.padding import PADS, by_index, mode_of
from fxmend.passes.rules.vulkan.elements import by_index_select, lone_index


class _Newer(Rule):
    effect: Effect = Effect.CRASH
    scope: Scope = Scope(backend="vulkan", since="1.6")
    certain: bool = False


class IndexOfLaterAxis(_Newer):
    """The runtime of ExecuTorch 1.5 indexes only the first axis.

    Reflect and replicate pads become such an index. `roll` makes its index in a partition that has
    no input, which does not lower.
    """

    code: str = "VLK020"
    ops: Ops = PADS | ops("index roll")
    remedy: str = "picks the places with index_select"
    witness = Witness(lambda x: F.pad(x, (1, 1, 2, 2), "reflect"), (1, 3, 6, 8))

    def check(self, call: Call) -> Violation | None:
        if call.op is aten.roll:
            return Violation("roll computes its index from constants alone")
        if call.op is aten.index:
            is_later = lone_index(call) is not None and len(call.indices) > 1
            return Violation("an axis other than the first is indexed") if is_later else None
        mode = mode_of(call)
        effect = Effect.CPU_FALLBACK if mode == "circular" or call.input.dim() > 4 else None
        return None if mode == "constant" else Violation(f"vulkan has no {mode} pad", effect)

    def rewrite(self, call: Call) -> Rewrite:
        if call.op is aten.index:
            return by_index_select(call)
        return decomposition(call) if call.op is aten.roll else by_index(call)


def _any(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    found = (x if x.dtype is torch.bool else x != 0).float().amax(dim, True) > 0
    return found if keepdim else found.squeeze(dim)


_OLDER_FORMS: dict[Any, Callable[..., Tensor]] = {
    aten.any.dim: _any,
    aten.logical_not.default: lambda x: ~x if x.dtype is torch.bool else x == 0,
    aten.mul.Scalar: aten.mul.Tensor,
}


class NewerOperator(_Newer):
    """The runtime of ExecuTorch 1.5 aborts at `any` along an axis, `logical_not` and `mul.Scalar`.

    `all`, `one_hot`, attention and others fall apart into these.
    """

    code: str = "VLK021"
    remedy: str = "spells it in operators that the runtime has"
    witness = Witness(lambda x: (x > 1).all(1), (3, 5))

    def check(self, call: Call) -> Violation | None:
        if call.op is aten.one_hot:
            return Violation("one_hot checks its range with operators that the runtime may lack")
        overload = overload_of(call.node.target)
        if not overload or overload.namespace != "aten" or call.op in MOVES | CONVOLUTIONS:
            return None
        if depends_on_data(call.result) or overload._schema.is_mutable:
            return None
        newer = sorted(leaves_of(call) & set(map(str, _OLDER_FORMS)))
        return Violation(f"{call.name} needs {', '.join(newer)}") if newer else None

    def rewrite(self, call: Call) -> Rewrite:
        form = one_hot if call.op is aten.one_hot else _OLDER_FORMS.get(call.node.target)
        return call.rewritten(form) if form else decomposition(call)


class GatedSilu(_Newer):
    """`silu(x) * y` is fused into an operator that the runtime of ExecuTorch 1.5 lacks."""

    code: str = "VLK022"
    ops: Ops = ops("mul")
    remedy: str = "keeps the product apart from the activation"
    witness = Witness(lambda x, y: F.silu(x) * y, (3, 5), (3, 5))

    def check(self, call: Call) -> Violation | None:
        is_gated = any(map(_is_silu, call.producers))
        return Violation("a product with silu is fused into swiglu") if is_gated else None

    def rewrite(self, call: Call) -> Rewrite:
        return with_operands(call, behind_an_axis, list(map(_is_silu, call.producers)))


def _is_silu(call: Call) -> bool:
    if call.op is not aten.mul or len(call.users) > 1:
        return call.op is aten.silu and len(call.users) == 1
    gates: Any = (each for each in call.producers if each.op is aten.sigmoid)
    return any(len(g.users) == 1 and g["input"] in call.node.args for g in gates)


class GridSampleMode(_Newer):
    """The runtime of ExecuTorch 1.5 samples a grid only with border padding and aligned corners."""

    code: str = "VLK023"
    ops: Ops = ops("grid_sampler grid_sampler_2d")
    handled_by: Feature | None = Feature.PARTITIONER
    help: str = "Use those arguments, or `fxmend lower`, which runs it on the CPU."
    witness = Witness(
        lambda x, grid: F.grid_sample(x, grid, align_corners=False), (1, 3, 4, 5), (1, 3, 3, 2)
    )

    def check(self, call: Call) -> Violation | None:
        if not is_unfit_grid_sample(call.arguments):
            return None
        return Violation("grid_sample pads with zeros, or does not align its corners")


def is_unfit_grid_sample(arguments: dict[str, Any]) -> bool:
    """Of those that the partitioner takes: bilinear ones that pad with zeros or the border."""
    is_taken = arguments["interpolation_mode"] == 0 and arguments["padding_mode"] < 2
    return is_taken and not (arguments["padding_mode"] and arguments["align_corners"])
