"""Where a graph shows that it has NaN or infinity: it tests for them, writes them or makes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import NoValues, constants, data_operands, sampled_values
from fxmend.passes.graph.ops import aten, family_of, ops
from fxmend.passes.graph.tensors import is_float, is_float_tensor
from fxmend.passes.rules.float32.paths import is_light, upstream

_REMOVERS = ops("nan_to_num nansum nanmean fmax fmin")
INFINITY_TESTS = ops("isinf isposinf isneginf")
_TESTS = _REMOVERS | INFINITY_TESTS | ops("isnan isfinite")
_CHOICES = ops("where masked_fill")
# These give NaN or infinity for some finite operands.
_PARTIAL = ops("div reciprocal sqrt rsqrt log log2 log10 log1p logit acos asin acosh atanh pow")


@dataclass(frozen=True)
class Nans:
    sources: frozenset[Node] = frozenset()
    """The inputs that may hold NaN, and the nodes that write or make it."""
    carriers: frozenset[Node] = frozenset()
    """The tensors that pass it on to a test, a choice, an output or the state."""
    readers: frozenset[Node] = frozenset()
    """The operators that write or read those, and so need IEEE arithmetic."""


def is_nan_test(node: Node) -> bool:
    op = family_of(node.target)
    is_test = op in _TESTS or (op in ops("ne eq") and node.args[0] is node.args[1])
    return is_test and is_float(node.all_input_nodes[0])


def nans(draft: Draft) -> Nans:
    """NaN is followed through light operators and one linear layer, which a fix can bypass."""
    tests = list(filter(is_nan_test, draft.operations))
    sources = {*_written(draft), *_tested(draft, tests), *_in_samples(draft)}
    if not sources:
        return Nans()
    layers = dict.fromkeys(sources, 0)
    told = set(tests)
    for node in draft.operations:
        operands = data_operands(node)
        if not is_float(node) and told.intersection(operands):
            told.add(node)
        carried = [layers[a] for a in operands if a in layers]
        is_chosen = family_of(node.target) in _CHOICES and told.intersection(operands)
        is_removed = family_of(node.target) in _REMOVERS or (is_chosen and len(carried) == 1)
        if carried and is_float(node) and not is_removed and node not in sources:
            if is_light(node):
                layers[node] = max(carried)
            elif _is_layer(draft, node) and not max(carried):
                layers[node] = 1
    readers = {user for node in layers for user in node.users if node in data_operands(user)}
    ends = {
        node
        for node in readers
        if node.op == "output"
        or node.target is aten.copy_.default
        or (node not in layers and (is_light(node) or node in tests))
    }
    carriers = upstream(ends, lambda node: node in layers or node in ends) & layers.keys()
    operators = {n for n in carriers | ends if n.op == "call_function"} - draft.analysis(constants)
    kept = (node for node in operators if node.target is not aten.copy_.default)
    return Nans(frozenset(sources & carriers), frozenset(carriers), frozenset(kept))


def _is_layer(draft: Draft, node: Node) -> bool:
    weights = set(node.all_input_nodes[1:])
    return family_of(node.target) is aten.linear and weights <= draft.analysis(constants)


def _holds(draft: Draft, node: Node, is_odd: Callable[[Tensor], Tensor], number: Callable) -> bool:
    """Whether a stored tensor other than a weight, or a literal argument, has such a value."""
    if node.op != "placeholder":
        literals = (a for a in tree_leaves((node.args, node.kwargs)) if isinstance(a, float))
        return is_float(node) and any(map(number, literals))
    value: Any = draft.stored.get(node)
    is_plain = type(value) is Tensor and is_float_tensor(value) and not value.is_meta
    return is_plain and bool(is_odd(value).any())


def _written(draft: Draft) -> Iterator[Node]:
    return (node for node in draft.graph.nodes if _holds(draft, node, Tensor.isnan, math.isnan))


def _tested(draft: Draft, tests: list[Node]) -> Iterator[Node]:
    """Whatever may give a test something to find."""
    if not tests:
        return
    depth: dict[Node, int] = {}
    for node in draft.graph.nodes:
        below = max((depth[a] for a in node.all_input_nodes), default=0)
        is_heavy = node.op == "call_function" and not (is_light(node) or node in tests)
        depth[node] = below + (is_heavy and node not in draft.analysis(constants))
    for node in upstream(tests, lambda node: is_light(node) or node in tests):
        if _is_partial(node) or _holds(draft, node, Tensor.isinf, math.isinf):
            yield node
    near = upstream([test for test in tests if depth[test] <= 1], lambda _: True)
    yield from (node for node in draft.inputs if node in near and is_float(node))


def _is_partial(node: Node) -> bool:
    op = family_of(node.target)
    if op is aten.div and not isinstance(node.args[1], Node):
        return False
    is_whole_power = op is aten.pow and isinstance(node.args[1], int) and node.args[1] >= 0
    return op in _PARTIAL and is_float(node) and not is_whole_power


def _in_samples(draft: Draft) -> Iterator[Node]:
    """The inputs and operators whose NaN or infinity reaches an output on the samples."""
    for place, node in enumerate(draft.inputs):
        given = (inputs[place] for inputs in draft.model.samples if is_float(node))
        if any(not value.is_meta and value.isnan().any() for value in given):
            yield node
    results = [node for node in draft.output.all_input_nodes if is_float(node)]
    partial = set(filter(_is_partial, upstream(results, is_light))) - draft.analysis(constants)
    if partial and not isinstance(values := draft.analysis(sampled_values), NoValues):
        odd = {node for node, seen in values.items() if not seen.isfinite().all()}
        yield from partial & odd & upstream(odd.intersection(results), odd.__contains__)
