"""Bugs in DecomposeColIm, LayoutTransform and FoldQDQ, each one edit of a function's source."""

import contextlib
import inspect
import textwrap
from types import CodeType

from fxmend.layout import LayoutTransform, demands
from fxmend.layout import plan as layout_plan
from fxmend.layout.stock import rules as layout_rules
from fxmend.passes import DecomposeColIm, FoldQDQ, col_im
from fxmend.passes.fold_qdq import plan as fold_plan
from fxmend.passes.fold_qdq import rules as fold_rules

BUGS = {
    "taps ignore the dilation": (
        DecomposeColIm,
        col_im._Axis.places.fget,
        "tap * self.dilation",
        "tap",
    ),
    "pads of the other axis": (
        DecomposeColIm,
        col_im.im2col,
        "[columns.padding] * 2 + [rows.padding] * 2",
        "[rows.padding] * 2 + [columns.padding] * 2",
    ),
    "tiles may leave a remainder": (
        DecomposeColIm,
        col_im._Axis.tiles.fget,
        " and self.size % self.kernel == 0",
        "",
    ),
    "overlaps take the maximum": (DecomposeColIm, col_im._overlap_add, "torch.sum", "torch.amax"),
    "tiles are folded transposed": (
        DecomposeColIm,
        col_im.col2im,
        "(0, 3, 1, 4, 2)",
        "(0, 3, 2, 4, 1)",
    ),
    "amin becomes amax": (
        LayoutTransform,
        layout_rules.ReductionDropsAxis.fix,
        "x.amin(dim, True)",
        "x.amax(dim, True)",
    ),
    "tril takes either layout": (
        LayoutTransform,
        demands.demand_of,
        "op in _REMAPPED",
        "op in _REMAPPED or op is aten.tril",
    ),
    "a lower rank is overlooked": (
        LayoutTransform,
        demands.UnequalRanks.check,
        "tensor.dim() != rank_of(node)",
        "tensor.dim() > rank_of(node)",
    ),
    "a permute serves one reader": (
        LayoutTransform,
        layout_plan.plan_layout,
        "not in last, others,",
        "not in last, others[:1],",
    ),
    "an item forgets its layout": (
        LayoutTransform,
        layout_plan.plan_layout,
        "vertex[node.args[0]] if demand is Demand.FREE else ",
        "",
    ),
    "any dequantize matches": (
        FoldQDQ,
        fold_plan.is_matched,
        " and Encoding.of(user) == Encoding.of(node)",
        "",
    ),
    "a requantization is dropped": (
        FoldQDQ,
        fold_rules.SecondEncoding.check,
        "fits = Encoding.of(tensor) == encoding",
        "fits = True",
    ),
    "the last encoding wins": (
        FoldQDQ,
        fold_rules.SecondEncoding.check,
        " and Encoding.of(user) == encoding",
        "",
    ),
    "the scales are divided upside down": (
        FoldQDQ,
        fold_rules._reinterpreted,
        "read.scale / written.scale",
        "written.scale / read.scale",
    ),
    "a requantization drops the sign": (
        FoldQDQ,
        fold_rules._after,
        "_through(x, first)",
        "_through(x, first).relu()",
    ),
}


@contextlib.contextmanager
def edited(function, old, new):
    """Inside the block, the function runs with `old` replaced by `new`, whoever has imported it."""
    source, original = textwrap.dedent(inspect.getsource(function)), function.__code__
    if source.count(old) != 1:
        raise LookupError(f"{function.__qualname__} must hold {old!r} once.")
    module = compile(source.replace(old, new), "<planted>", "exec")
    (function.__code__,) = (
        code
        for code in module.co_consts
        if isinstance(code, CodeType) and code.co_name == original.co_name
    )
    try:
        yield
    finally:
        function.__code__ = original
