"""A fix may cost only so much more than its operator. Shapes tell, before anything is allocated."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch.fx import GraphModule, Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.ops import op_name
from fxmend.passes.graph.tensors import bytes_of, example_shape, tensors_of
from fxmend.passes.graph.work import multiply_adds, window_elements
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rewriting.tracing import core_table, trace

_MB = 2**20


class Limit(NamedTuple):
    """What any fix may take, and how many times its operator's own cost on top of that."""

    free: int
    times: int

    def given(self, own: int) -> int:
        return self.free + self.times * own


CONSTANT_BYTES = Limit(_MB, 8)
TENSOR_BYTES = Limit(16 * _MB, 16)
MULTIPLY_ADDS = Limit(2**25, 64)


class _Cost(NamedTuple):
    size: int
    """The bytes that an operator reads and writes, or those of a graph's largest tensor."""
    work: int


def check_cost(
    draft: Draft, node: Node, rewrite: Rewrite, template: GraphModule, folded: Collection[Node]
) -> None:
    """Raise `Declined` for a template past the bound. `folded` is what becomes constants."""
    if rewrite.function is node.target and rewrite.decompositions is not None:
        return  # this is the operator itself
    if rewrite.selects:
        return  # shapes do not tell the operator's cost, so the rule sets a limit
    stored = sum(bytes_of(n) for n in folded if any(user not in folded for user in n.users))
    fix, own = _of_graph(template, folded), _of_region(draft, node, rewrite)
    if _excess(stored, fix, own):
        # A composite operator, such as einsum or attention, costs what its parts cost.
        with contextlib.suppress(Exception):
            itself = Rewrite(node.target, *node.args, **node.kwargs)  # type: ignore[arg-type]
            parts = _of_graph(trace(draft, itself.decomposed(core_table())))
            own = _Cost(max(own.size, parts.size), max(own.work, parts.work))
    if reason := _excess(stored, fix, own):
        raise Declined(reason)


def _excess(stored: int, fix: _Cost, own: _Cost) -> str | None:
    operator = f"for an operator that works on {_megabytes(own.size)}"
    if stored > CONSTANT_BYTES.given(own.size):
        return f"it would add {_megabytes(stored)} of constants, {operator}"
    if fix.size > TENSOR_BYTES.given(own.size):
        return f"it would make a tensor of {_megabytes(fix.size)}, {operator}"
    if fix.work > MULTIPLY_ADDS.given(own.work):
        return f"it would take {fix.work:,} multiply-adds, for an operator that takes {own.work:,}"
    return None


def _megabytes(count: int) -> str:
    return f"{count / _MB:,.2f} MB"


def _of_graph(module: GraphModule, folded: Collection[Node] = ()) -> _Cost:
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    largest = max(map(bytes_of, calls), default=0)
    return _Cost(largest, _work(node for node in calls if node not in folded))


def _of_region(draft: Draft, node: Node, rewrite: Rewrite) -> _Cost:
    """The node, and what lies between it and the rewrite's operands."""
    operands = {operand for operand in rewrite.operands if isinstance(operand, Node)}
    constant, region = draft.analysis(constants), [node]
    # Where the rewrite keeps the node, or drops an operand, the way up ends at no operand.
    first, seen = min(operands, default=node), {node, *operands}
    for current in region:
        inside = [a for a in current.all_input_nodes if a not in seen and a not in constant]
        seen.update(inside)
        region += [a for a in inside if a.op == "call_function" and a > first]
    read = (operands | set(node.all_input_nodes)) - {node}
    laid_out = max((window_elements(node) * t.element_size() for t in tensors_of(node)), default=0)
    size = max(sum(map(bytes_of, (node, *read))) + laid_out, *map(bytes_of, region))
    return _Cost(size, _work(region) + sum(map(_elements, read)))


def _work(nodes: Iterable[Node]) -> int:
    """Each element of a result counts as one multiply-add."""
    return sum(max(multiply_adds(n), window_elements(n)) + _elements(n) * _steps(n) for n in nodes)


def _steps(node: Node) -> int:
    """A Fourier transform passes over its data some log n times."""
    return 16 if "fft" in op_name(node) or "stft" in op_name(node) else 1


def _elements(node: Node) -> int:
    return sum(math.prod(example_shape(tensor)) for tensor in tensors_of(node))
