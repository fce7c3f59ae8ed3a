"""Hold a template against the node that it is to replace. Each check raises `Declined`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from fxmend.passes.graph.bounds import proven_bounds
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import compute_stably, constant_value, constants, run, value_of
from fxmend.passes.graph.ops import arguments_of, aten, op_name
from fxmend.passes.graph.qdq import is_qdq, operand_of
from fxmend.passes.graph.tensors import describe, example_shape, example_size, tensors_in
from fxmend.passes.rewriting.rewrite import Declined
from fxmend.passes.rewriting.tracing import results_of

# The operands that an operator takes to be in order.
_RISING = {
    "searchsorted": "sorted_sequence",
    "_grouped_mm": "offs",
    "grouped_mm_fallback": "offs",
}


def _used_places(node: Node) -> list[int]:
    """Which of a node's results are read."""
    if isinstance(node.meta["val"], tuple | list):
        return sorted({user.args[1] for user in node.users if user.users})  # type: ignore[misc]
    return [0]


def check_types(draft: Draft, node: Node, template: GraphModule) -> None:
    before, after = tree_leaves(node.meta["val"]), [r.meta["val"] for r in results_of(template)]
    for place in _used_places(node):
        got = describe(after[place : place + 1]) or "nothing"
        if got != describe(before[place]):
            raise Declined(f"it gives {got} in place of {describe(before[place])}")
        strided = draft.graph.find_nodes(op="call_function", target=aten.as_strided.default)
        if strided and node not in strided and before[place].stride() != after[place].stride():
            raise Declined("it changes strides, which as_strided depends on")


def _run_region(
    draft: Draft, node: Node, operands: list[Node | Tensor], integers: int
) -> tuple[list[Any], Any]:
    """Made-up operands, with integers below a bound, and what the replaced region makes of them."""
    generator = torch.Generator().manual_seed(0)
    samples = {operand: _sample(draft, operand, generator, integers) for operand in operands}
    if (ordered := arguments_of(node).get(_RISING.get(op_name(node), ""))) in samples:
        samples[ordered] = samples[ordered].sort().values
    if op_name(node) == "roi_align" and (boxes := samples.get(node.args[1])) is not None:  # type: ignore[arg-type]
        boxes[:, 0] = 0  # its kernel trusts the number of the image
    known = {operand: value for operand, value in samples.items() if isinstance(operand, Node)}

    def needs(current: Node) -> list[Node]:
        return [] if current in draft.analysis(constants) else current.all_input_nodes

    def step(current: Node, values: Mapping[Node, Any]) -> Any:
        if current.op == "placeholder" or current in draft.analysis(constants):
            return _sample(draft, current, generator, integers)
        inside = is_qdq(current) and not is_qdq(node)
        return values[operand_of(current)] if inside else compute_stably(current, values)

    return list(samples.values()), value_of(node, known, step, needs)


def check_values(
    draft: Draft, node: Node, template: GraphModule, operands: list[Node | Tensor], selects: bool
) -> None:
    if op_name(node).endswith("_backward"):
        raise Declined("its kernel trusts its indices, so it cannot be tried on made-up ones")
    # An integer operand may be an index, and the size of its axis is not known here.
    for integers in (100, 3):
        with contextlib.suppress(IndexError, RuntimeError):
            samples, results = _run_region(draft, node, operands, integers)
            break
    else:
        samples, results = _run_region(draft, node, operands, integers=1)
    replacement = _run(template, samples)
    if selects:
        replacement = [replacement[0][replacement[1]]]
    for place in _used_places(node):
        want, got = tree_leaves(results)[place].double(), replacement[place].double()
        precision = 2e-2 if tensors_in(results)[0].element_size() == 2 else 1e-3
        tolerance = precision * want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
        if not torch.allclose(want, got, rtol=0, atol=tolerance + 1e-6, equal_nan=True):
            raise Declined("it computes something else than the node that it replaces")


def _sample(draft: Draft, operand: Node | Tensor, generator: torch.Generator, integers: int) -> Any:
    if isinstance(operand, Tensor):
        return operand
    if operand in draft.stored or operand in draft.analysis(constants):
        return tree_map_only(Tensor, torch.clone, constant_value(draft, operand))
    value = operand.meta["val"]
    if not isinstance(value, Tensor):
        return example_size(value)
    if value.is_floating_point():
        return torch.randn(example_shape(value), generator=generator).to(value.dtype)
    if value.dtype is torch.bool:
        return torch.randint(2, example_shape(value), generator=generator).bool()
    drawn = torch.randint(integers, example_shape(value), generator=generator)
    # A fix may rely on what is proved of its operand.
    bounds = draft.analysis(proven_bounds).of(operand)
    if bounds and (bounds.low > 0 or bounds.high < integers - 1):
        drawn = bounds.low + drawn % min(integers, bounds.high - bounds.low + 1)
    return drawn.to(value.dtype)


def _run(template: GraphModule, operands: list[Any]) -> list[Any]:
    given = dict(zip(template.graph.find_nodes(op="placeholder"), operands, strict=True))
    given |= {n: getattr(template, n.target) for n in template.graph.find_nodes(op="get_attr")}
    return run(
        template.graph, lambda n, values: given[n] if n in given else compute_stably(n, values)
    )
