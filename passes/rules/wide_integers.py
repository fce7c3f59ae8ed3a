"""Which integer work the NPU cannot do exactly, and the CPU must.

HTP adds, multiplies, compares and moves int32 exactly. It sums and sorts in float32, divides in
fp16, and saturates the narrow types. ExecuTorch cuts every int64 to int32.
"""

from __future__ import annotations

import contextlib
import operator

from torch.fx import Node

from fxmend.passes.graph.bounds import (
    DIVISIONS,
    INT32,
    Bounds,
    is_integer,
    likely_bounds,
    proven_bounds,
)
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import (
    NoValues,
    constants,
    data_operands,
    finite_range,
    sample_values,
)
from fxmend.passes.graph.ops import CASTS, MOVES, aten, family_of, is_elementwise, ops
from fxmend.passes.graph.qdq import is_qdq
from fxmend.passes.graph.tensors import is_float, tensors_of

IN_FLOAT32 = Bounds(-(2**24), 2**24)
_THROUGH_FLOAT32 = ops("sum cumsum topk sort")
_PRODUCTS = ops("matmul mm bmm mv dot linear")
_GROWS = ops("mul sum cumsum prod cumprod pow square __lshift__ bitwise_left_shift")
_READS_HIGH_BITS = DIVISIONS | ops("__rshift__ bitwise_right_shift")
_ROUNDS = ops("floor ceil trunc round floor_divide remainder fmod")
_LIGHT = MOVES | ops("cat stack sum mean amax amin cumsum diff")
# A quarter of what fp16 holds.
_LARGE_FLOAT = 2**14


def cpu_integers(draft: Draft) -> dict[Node, str]:
    """The nodes that must run on the CPU, and why."""
    constant = draft.analysis(constants)
    work = [
        node
        for node in draft.operations
        if node not in constant and tensors_of(node) and not is_qdq(node)
        if node.target is not aten.copy_.default
    ]
    integral = [n for n in work if is_integer(n) or any(map(is_integer, data_operands(n)))]
    if not integral:
        return {}
    exact = _read_exactly(draft, integral)
    found = {n: why for n in integral if (why := _why_not_on_npu(draft, n, n in exact))}
    found |= _rounded_floats(draft, work) | _large_floats(draft, work, integral)
    _spread(draft, found, integral, exact)
    items = (u for node in found for u in node.users if u.target is operator.getitem)
    return found | {item: found[item.all_input_nodes[0]] for item in items}


def long_division(draft: Draft, node: Node) -> int | None:
    """The divisor, where a tensor is divided by one positive number."""
    divisor = draft.analysis(proven_bounds).of(node.args[1])
    if not isinstance(node.args[0], Node) or not divisor or divisor.low != divisor.high:
        return None
    return divisor.low if 0 < divisor.low <= INT32.high else None


def _read_exactly(draft: Draft, integral: list[Node]) -> set[Node]:
    """The integers whose high bits count: they reach an output, state or a division.

    The others end as indices, which must be small, or as floats or truth values.
    """
    exact: set[Node] = set()
    for node in filter(is_integer, reversed(integral)):
        for user in node.users:
            leaves = user is draft.output or user.target is aten.copy_.default
            divided = is_integer(user) and family_of(user.target) in _READS_HIGH_BITS
            if leaves or divided or (user in exact and node in _values_of(user)):
                exact.add(node)
    return exact


def _values_of(node: Node) -> list[Node]:
    """The integer operands that are not indices."""
    operands = data_operands(node)
    if family_of(node.target) in ops("embedding gather index index_select"):
        operands = operands[:1]
    elif family_of(node.target) in ops("index_put index_copy scatter"):
        operands = [operands[0], operands[-1]]
    return list(filter(is_integer, operands))


def indices_of(node: Node) -> set[Node]:
    return set(filter(is_integer, data_operands(node))) - set(_values_of(node))


def _why_not_on_npu(draft: Draft, node: Node, exact: bool) -> str | None:
    op, proven = family_of(node.target), draft.analysis(proven_bounds)
    likely, operands = draft.analysis(likely_bounds), _values_of(node)
    if not all(likely[operand].within(INT32) for operand in operands if likely.unwrapped(operand)):
        return "its integers may pass 32 bits"
    if not is_integer(node):
        return None
    if op in _PRODUCTS:
        return "QNN has no product of integer matrices"
    if op in DIVISIONS:
        fits = all(proven[operand].within(INT32) for operand in operands)
        return None if fits and long_division(draft, node) else "HTP divides integers in fp16"
    held = Bounds.of_type(tensors_of(node)[0].dtype)
    held = held.cut_to(IN_FLOAT32 if op in _THROUGH_FLOAT32 else INT32)
    if op in ops("clamp clamp_min clamp_max"):
        limits = [abs(limit) for limit in node.args[1:] if isinstance(limit, int)]
        if max(limits, default=0) > IN_FLOAT32.high:
            return "HTP rounds the limits of a clamp to float32"
    # Bytes wrap around in everyday use, so their samples prove nothing.
    whole_range = (exact and op in _GROWS) or (held.high < 2**16 and bool(operands))
    bounds = (proven if whole_range else likely).unwrapped(node)
    if bounds is None:
        fits = op not in _GROWS or not exact
    else:
        fits = bounds.within(held) or (op in CASTS and not operands)
    if op in CASTS and held == INT32 and operands:
        fits = True  # the operand fits, or the first test above has spoken
    return None if fits else f"its integers may pass {held.high}, the most that HTP keeps exact"


def _spread(draft: Draft, found: dict[Node, str], integral: list[Node], exact: set[Node]) -> None:
    """Take in the nodes through which more than 32 bits come to those found, or go on from them."""
    proven = draft.analysis(proven_bounds)

    def wide_operands(node: Node) -> list[Node]:
        return [operand for operand in _values_of(node) if not proven[operand].within(INT32)]

    for node in integral:
        if node in exact and (sources := [a for a in wide_operands(node) if a in found]):
            found.setdefault(node, found[sources[0]])
    operations = set(integral)
    for node in reversed(integral):
        for operand in wide_operands(node) if node in found else ():
            if operand in operations:
                found.setdefault(operand, found[node])


def _rounded_floats(draft: Draft, work: list[Node]) -> dict[Node, str]:
    """Integer arithmetic that is written in floats, as `(index / width).long()` is."""
    constant = draft.analysis(constants)
    of_integers: set[Node] = set()
    for node in work:
        operands = [operand for operand in data_operands(node) if operand not in constant]
        plain = is_float(node) and (is_elementwise(node) or family_of(node.target) in MOVES)
        if plain and operands and all(is_integer(a) or a in of_integers for a in operands):
            of_integers.add(node)
    found: dict[Node, str] = {}
    for node in reversed(work):
        op = family_of(node.target)
        rounds = node in of_integers and (op in _ROUNDS or bool(node.kwargs.get("rounding_mode")))
        casts = op in CASTS and is_integer(node) and node.args[0] in of_integers
        if rounds or casts or (node in of_integers and any(user in found for user in node.users)):
            found[node] = "it computes integers in floats, and fp16 holds them only up to 2048"
    return found


def _large_floats(draft: Draft, work: list[Node], integral: list[Node]) -> dict[Node, str]:
    """Integers that become floats too large for fp16, and the arithmetic that makes them small."""
    likely = draft.analysis(likely_bounds)
    casts = [
        node
        for node in integral
        if is_float(node) and is_elementwise(node)
        if any(likely[operand].reach > _LARGE_FLOAT for operand in _values_of(node))
    ]
    reached = set(casts)
    for node in work if casts else ():
        light = is_elementwise(node) or family_of(node.target) in _LIGHT
        if light and reached.intersection(data_operands(node)):
            reached.add(node)
    found: dict[Node, str] = {}
    with contextlib.suppress(NoValues):
        sources = {operand for node in casts for operand in _values_of(node)}
        values = sample_values(draft, reached | sources) if casts else {}
        large = {n for n, v in values.items() if max(map(abs, finite_range(v))) > _LARGE_FLOAT}
        for node in filter(reached.__contains__, work):
            operands = large.intersection(data_operands(node))
            if operands & sources if node in casts else operands & found.keys():
                found[node] = "its integers become floats that are too large for fp16"
    return found
