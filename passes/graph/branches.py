"""`torch.cond`, whose branches are graphs of their own, out of the reach of rules and fixes."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import is_random
from fxmend.passes.graph.functional import copy_body, make_functional
from fxmend.passes.graph.ops import aten, family_of, ops
from fxmend.passes.graph.tensors import describe

BOTH_BRANCHES = "Both branches of torch.cond are computed, and the condition picks the result."
_IN_BRANCH = "fxmend_in_branch"
# The condition may be what keeps these from raising.
_MAY_RAISE = ops(
    "embedding gather index index_put index_select index_copy index_add scatter scatter_add take"
    " floor_divide remainder fmod item _local_scalar_dense _assert_async _assert_scalar"
)


def conditions(draft: Draft) -> list[Node]:
    return list(draft.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond))


def is_in_branch(node: Node) -> bool:
    return _IN_BRANCH in node.meta


def flatten_branches(draft: Draft, only_safe: bool = True) -> bool:
    """Compute both branches and select, wherever that gives the same. True if any was flattened.

    Without `only_safe` every branch comes into the graph, which then serves only to be checked.
    """
    flattened = False
    while chosen := [n for n in conditions(draft) if not only_safe or _is_safe(draft, n)]:
        for node in chosen:
            _flatten(draft, node)
        flattened = True
        draft.edits += 1
    if flattened:
        make_functional(draft)
    return flattened


def _is_safe(draft: Draft, node: Node) -> bool:
    condition, *sides = node.all_input_nodes[:3]
    graphs = [draft.attribute(side).graph for side in sides if side.op == "get_attr"]
    if len(graphs) < 2 or not isinstance(condition.meta.get("val"), torch.Tensor):
        return False
    first, second = ([r.meta["val"] for r in g.output_node().args[0]] for g in graphs)
    modules = [module for side in sides for module in draft.attribute(side).modules()]
    inside = [n for module in modules for n in module.graph.nodes if n.op == "call_function"]
    is_risky = any(family_of(n.target) in _MAY_RAISE or is_random(n) for n in inside)
    return describe(first) == describe(second) and not is_risky


def _flatten(draft: Draft, node: Node) -> None:
    arguments: Any = node.args
    condition, *sides, operands = arguments
    before = node.prev
    with draft.graph.inserting_before(node):
        results = [copy_body(draft, side, operands) for side in sides]
        copied = before.next
        while copied is not node:
            copied.meta[_IN_BRANCH] = True
            copied = copied.next
        for user in list(node.users):
            place: Any = user.args[1]
            user.replace_all_uses_with(
                _select(draft, node, condition, *(side[place] for side in results))
            )
            draft.graph.erase_node(user)
    for spent in (node, *sides):
        draft.graph.erase_node(spent)


def _select(draft: Draft, like: Node, condition: Any, *sides: Node) -> Node:
    value = condition.meta["val"] if isinstance(condition, Node) else None
    alike = len({describe(side.meta["val"]) for side in sides}) == 1
    if not isinstance(value, torch.Tensor) or not alike:
        return draft.add_known(like, sides[0].meta["val"], _either, sides, {})
    if value.dtype is not torch.bool:
        condition = draft.add(like, aten.ne.Scalar, condition, 0)
    if value.dim():
        condition = draft.add(like, aten.reshape.default, condition, [])
    return draft.add(like, aten.where.self, condition, *sides)


def _either(first: Any, _second: Any) -> Any:
    """Keeps both branches read, in a graph that is only checked."""
    return first
