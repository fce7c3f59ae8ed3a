"""What a program assumes of the size of later values, as its number formats show."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fxmend.diagnostics import Target
from fxmend.diagnostics.report import Assumption
from fxmend.lowering.scenarios.probes import assumed
from fxmend.lowering.scenarios.samples import Samples
from fxmend.lowering.scenarios.sizes import symbols_of
from fxmend.lowering.verification.fills import fills_of
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import NoValues, constants, finite_range, sampled_values
from fxmend.passes.graph.marks import Mark, origin_of
from fxmend.passes.graph.ops import op_name
from fxmend.passes.graph.precisions import precision_of
from fxmend.passes.graph.qdq import Encoding, is_q, is_qdq
from fxmend.passes.graph.tensors import is_float
from fxmend.runtime.pte.contents import Method

_FP16_MAX, _HEADROOM = torch.finfo(torch.float16).max, 16


def range_assumptions(
    original: Draft, draft: Draft, target: Target, fitted_to: Samples
) -> Iterator[Assumption]:
    """`draft` is what `original` became.

    An input's codes reach past the samples that ranges were `fitted_to`. A later tensor's may not.
    """
    for place, (node, given) in enumerate(zip(draft.inputs, original.inputs, strict=True)):
        encodings = [Encoding.of(user) for user in node.users if is_q(user)]
        if encodings and encodings[0].is_plain:
            low, high = encodings[0].range
            if seen := [end for sample in fitted_to for end in finite_range(sample.inputs[place])]:
                rounding = max(map(abs, seen)) / 100
                low, high = max(low, min(seen) - rounding), min(high, max(seen) + rounding)
            yield assumed(given, f"right for `{given.name}` from {low:.3g} to {high:.3g}")
    if target.numbers.float_bits == 16:
        yield from _near_overflow(draft, target)


def size_assumptions(draft: Draft, in_file: Method) -> Iterator[Assumption]:
    """ExecuTorch plans the memory of a dimension without a maximum for the example's size."""
    for node, value in zip(draft.inputs, in_file.inputs, strict=False):
        symbols = symbols_of(node.meta.get("val")).items()
        if value.shape and not all(env.var_to_range[s].upper.is_Integer for s, env in symbols):
            text = f"takes `{node.name}` up to {list(value.shape)}, since its Dim has no max"
            yield assumed(node, text).model_copy(update={"method": in_file.name})


def _near_overflow(draft: Draft, target: Target) -> Iterator[Assumption]:
    """Of each run of large tensors, the one that is largest."""
    values = draft.analysis(sampled_values)
    if isinstance(values, NoValues):
        return
    sizes = {}
    for node, seen in values.items():
        if seen.numel() and is_float(node) and not (is_qdq(node) or Mark.CPU.of(node)):
            size = max(map(abs, finite_range(seen)))
            if _FP16_MAX / _HEADROOM < size <= _FP16_MAX and not fills_of(seen).any():
                sizes[node] = size
    for node, size in sizes.items():
        is_peak = all(sizes.get(a, 0) < size for a in node.all_input_nodes) and all(
            sizes.get(user, 0) <= size for user in node.users
        )
        is_fill = len(values[node].unique()) <= 2 < len(values[node])
        is_half = precision_of(draft, node, target).float_bits == 16
        if is_peak and is_half and not is_fill and node not in draft.analysis(constants):
            what = op_name(node) if node.op == "call_function" else f"`{origin_of(node)}`"
            yield assumed(
                node,
                f"right while {what} stays below 65,504, the most that fp16 holds;"
                f" the samples reach {size:,.0f}",
            )
