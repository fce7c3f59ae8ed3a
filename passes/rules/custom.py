"""Operators from outside ATen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import Rule, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.decompose import decomposition, leaves_of
from fxmend.passes.forms.kernels import aligned_regions, deformable_convolution, grouped_product
from fxmend.passes.graph.ops import NMS, is_custom, overload_of
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

_KNOWN: dict[str, Callable[..., Any]] = {
    "torchvision.deform_conv2d.default": deformable_convolution,
    "torchvision.roi_align.default": aligned_regions,
    "transformers.grouped_mm_fallback.default": grouped_product,
}


class CustomOperator(Rule):
    """An operator from outside ATen has no builder, and without an `out` overload no kernel."""

    code: str = "PRG004"
    effect: Effect = Effect.CRASH
    stops_lowering: bool = True
    remedy: str = (
        "inlines it, if it is made of ATen operators, or is torchvision's deform_conv2d or"
        " roi_align, or the product of transformers' experts"
    )
    help: str = (
        "Write it in ATen operators, or give it an `out` overload and a kernel for the runtime."
    )
    witness = Witness(lambda x: torch.ops.prims.bessel_j0(x), (4,))

    def check(self, call: Call) -> Violation | None:
        overload = overload_of(call.node.target)
        if overload is None or not is_custom(overload) or _has_own_kernel(call):
            return None
        if str(overload) == NMS:
            return None  # DAT006 speaks for it
        return Violation(f"{overload.name()} is a custom operator")

    def rewrite(self, call: Call) -> Rewrite:
        if form := _KNOWN.get(str(call.node.target)):
            return call.rewritten(form)
        if str(call.node.target) in leaves_of(call):
            raise Declined("it has no decomposition")
        return decomposition(call)


def _has_own_kernel(call: Call) -> bool:
    family: Any = call.node.target.overloadpacket  # type: ignore[union-attr]
    schemas = (getattr(family, name)._schema for name in family.overloads())
    return any(argument.is_out for schema in schemas for argument in schema.arguments)


class CustomKernel(Rule):
    """A custom operator with an `out` overload lowers, and loads only where its kernel is linked.

    Source: ExecuTorch's manual, "Kernel Registration". `fxmend lower` executes the program if the
    kernel is ExecuTorch's own, as those of `llama::` are, or in a library that was loaded with
    `torch.ops.load_library`.
    """

    code: str = "PRG012"
    effect: Effect = Effect.DEVICE_RISK
    help: str = "Link the library that registers its kernel into the app."

    def check(self, call: Call) -> Violation | None:
        overload = overload_of(call.node.target)
        if overload is None or not is_custom(overload) or not _has_own_kernel(call):
            return None
        return Violation(f"{overload.name()} runs on the CPU, with a kernel of its own")
