"""Samples beside the user's own, since zeros and repeated values hide bugs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics.errors import summarize
from fxmend.lowering.verification.samples import Sample
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import Runner
from fxmend.passes.graph.ops import op_name
from fxmend.passes.graph.tensors import dense_like, is_float_tensor, is_static, tensors_in


def made_up_samples(draft: Draft, quantized: bool) -> tuple[list[Sample], list[str]]:
    """Other values, and another size of each dynamic dimension; and notes on what was left out."""
    example, generator = draft.model.inputs or (), torch.Generator().manual_seed(0)
    varied = [
        value if _numbers_images(node) else _varied(value, generator, quantized)
        for node, value in zip(draft.inputs, example, strict=False)
    ]
    floats = [v if is_float_tensor(v) else given for v, given in zip(varied, example, strict=True)]
    resized = resized_inputs(draft)
    choices: dict[str, list[Any]] = {"other values": [varied, floats]}
    choices["another size"] = [resized] if resized else []
    samples, notes = [], {}
    for what, candidates in choices.items():
        # The model may take only some values, as sorted edges or valid lengths.
        for inputs in candidates:
            try:
                Runner(draft)(inputs)
            except Exception as error:
                notes[what] = f"Not checked on {what}: the model raises {summarize(error)}"
            else:
                samples.append(Sample(tuple(inputs), f"the example with {what}", typical=False))
                notes.pop(what, None)
                break
    return samples, list(notes.values())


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


def resized_inputs(draft: Draft) -> tuple[Any, ...] | None:
    """None where no dimension is dynamic."""
    fakes = [node.meta.get("val") for node in draft.inputs]
    if is_static(fakes) or draft.model.inputs is None:
        return None
    other = {}
    for symbol, shapes in symbols_of(fakes).items():
        example = int(shapes.backed_var_to_val[symbol])
        # Smaller where it can be: an unbounded dimension has memory only for the example's size.
        other[symbol] = example + (-1 if example > shapes.var_to_range[symbol].lower else 1)
    return tuple(resized(v, fake, other) for v, fake in zip(draft.model.inputs, fakes, strict=True))


def symbols_of(fakes: Any) -> dict[Any, Any]:
    """The dynamic dimensions of some fake tensors, each with what knows its bounds."""
    sizes: list[Any] = [s for t in tensors_in(fakes) for s in t.shape if not isinstance(s, int)]
    return {symbol: s.node.shape_env for s in sizes for symbol in s.node.expr.free_symbols}


def at_sizes(fake: Any, sizes: Mapping[Any, int]) -> list[int]:
    return [s if isinstance(s, int) else int(s.node.expr.subs(sizes)) for s in fake.shape]


def resized(value: Any, fake: Any, sizes: Mapping[Any, int]) -> Any:
    """`value`, cut or repeated to the shape that `fake` has at these sizes."""
    if not isinstance(value, Tensor):
        return value
    for axis, size in enumerate(at_sizes(fake, sizes)):
        value = value.index_select(axis, torch.arange(size) % max(1, value.shape[axis]))
    return dense_like(value, fake)
