"""Samples beside the user's own, since zeros and repeated values hide bugs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics.errors import summarize
from fxmend.lowering.scenarios.samples import Origin, Sample
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import Runner
from fxmend.passes.graph.ops import op_name
from fxmend.passes.graph.tensors import is_float_tensor, tensors_in


def made_up_samples(draft: Draft, quantized: bool) -> tuple[list[Sample], list[str]]:
    """The example with other values, or a note on why there is none."""
    example, generator = draft.model.inputs or (), torch.Generator().manual_seed(0)
    varied = [
        value if _numbers_images(node) else _varied(value, generator, quantized)
        for node, value in zip(draft.inputs, example, strict=False)
    ]
    floats = [v if is_float_tensor(v) else given for v, given in zip(varied, example, strict=True)]
    # The model may take only some values, as sorted edges or valid lengths.
    for inputs in (varied, floats):
        try:
            results = tensors_in(Runner(draft)(inputs))
        except Exception as error:
            why = f"raises {summarize(error)}"
        else:
            if not any(result.isnan().any() for result in results):
                name = "the example with other values"
                return [Sample(tuple(inputs), name, Origin.VALUES, typical=False)], []
            why = "gives NaN for them."
    return [], [f"Not checked on other values: the model {why}"]


def _numbers_images(node: Node) -> bool:
    """`roi_align` trusts the first column of its boxes, and would read past the last image."""
    return any(op_name(user) == "roi_align" and user.args[1] is node for user in node.users)


def _varied(value: Any, generator: torch.Generator, quantized: bool) -> Any:
    """Other values of the same range."""
    if not isinstance(value, Tensor) or value.is_complex() or not value.numel():
        return value
    flat = value.detach().flatten()
    other = flat[torch.randperm(len(flat), generator=generator)].view(value.shape)
    is_constant = bool(flat.min() == flat.max())
    if not value.is_floating_point():
        # Whatever takes an index or a count takes a smaller one.
        if is_constant and len(flat) > 1:
            other = torch.randint(max(int(flat[0]), 1) + 1, value.shape, generator=generator)
    elif is_constant and not quantized:
        other = value + torch.rand(value.shape, generator=generator)
    elif bool((flat.isfinite() & (flat != flat.round())).any()) and bool(flat.isfinite().all()):
        other = value.lerp(other, 0.7)
    return torch.empty_like(value).copy_(other)
