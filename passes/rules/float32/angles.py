"""The arguments of sines, which may be far larger in the app than in any sample."""

from __future__ import annotations

from torch.fx import Node

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import NoValues, constants, data_operands, sampled_values
from fxmend.passes.graph.ops import CASTS, MOVES, family_of, is_elementwise, ops
from fxmend.passes.graph.qdq import is_qdq
from fxmend.passes.graph.tensors import example_shape, is_float, tensors_of
from fxmend.passes.rules.float32.paths import is_outer_product, upstream

_SINES, _SCALES = ops("sin cos"), ops("mul div outer einsum matmul bmm mm")
_PLAIN = MOVES | CASTS | ops("cat stack outer arange linspace")
# From here on, fp16's step is more than a hundredth of a radian.
_LARGE_ANGLE = 16


def angles(draft: Draft) -> set[Node]:
    """The sines of positions, times and phases, and the nodes that compute their arguments.

    Such an argument comes from inputs, state or sizes by elementwise work alone.
    """
    constant = draft.analysis(constants)
    sines = [n for n in draft.operations if family_of(n.target) in _SINES and n not in constant]
    direct: set[Node] = set()
    for node in draft.operations if sines else ():
        operands = [a for a in data_operands(node) if a not in constant and is_float(a)]
        if _is_plain(node) and all(a.op == "placeholder" or a in direct for a in operands):
            direct.add(node)
    found: set[Node] = set()
    for sine in filter(direct.__contains__, sines):
        behind = upstream([sine], lambda node: node in direct) - constant
        if _may_be_large(draft, sine, behind):
            found |= behind & direct
    return found


def _is_plain(node: Node) -> bool:
    if is_qdq(node) or not tensors_of(node):
        return False
    is_outer = is_outer_product(node) or _is_outer_einsum(node)
    return is_elementwise(node) or family_of(node.target) in _PLAIN or is_outer


def _is_outer_einsum(node: Node) -> bool:
    if family_of(node.target) not in ops("einsum"):
        return False
    operands, arrow, result = str(node.args[0]).partition("->")
    return bool(arrow) and set(filter(str.isalpha, operands)) <= set(result)


def _may_be_large(draft: Draft, sine: Node, behind: set[Node]) -> bool:
    """Only the plain sine of a tensor of small features is taken to stay small."""
    inputs = [node for node in behind if node in draft.inputs and is_float(node)]
    sources = {node for node in behind if node.op == "placeholder" or not is_float(node)}
    if not inputs or sources != set(inputs):
        return True  # it counts, or it is state
    if any(map(_is_one_number_a_row, inputs)) or any(_scales_up(draft, n) for n in behind):
        return True
    values = draft.analysis(sampled_values)
    argument = sine.all_input_nodes[0]
    return not isinstance(values, NoValues) and bool((values[argument].abs() > _LARGE_ANGLE).any())


def _is_one_number_a_row(node: Node) -> bool:
    return all(size == 1 for size in example_shape(node.meta["val"])[1:])


def _scales_up(draft: Draft, node: Node) -> bool:
    """Whether the node multiplies by a frequency: a number, or a table that it broadcasts to."""
    if family_of(node.target) not in _SCALES:
        return False
    if any(isinstance(a, int | float) and abs(a) > 2 for a in node.args):
        return True
    varying = [a for a in node.all_input_nodes if a not in draft.analysis(constants)]
    rows = example_shape(node.meta["val"])
    return len(varying) == 1 and example_shape(varying[0].meta["val"]) != rows
