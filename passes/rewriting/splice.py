"""The one mechanism that changes a graph: replace a node by a traced PyTorch function."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from fxmend.diagnostics.errors import summarize
from fxmend.passes.graph.draft import Draft, writes_in_place
from fxmend.passes.graph.evaluate import (
    NoValues,
    compute,
    constant_value,
    constants,
    is_random,
    value_of,
)
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import BROADCASTS, FILLS, MOVES, aten, family_of
from fxmend.passes.graph.qdq import is_dq, is_q, is_qdq, is_quantized, operand_of
from fxmend.passes.graph.tensors import depends_on_data, describe, is_static, tensors_in
from fxmend.passes.rewriting.bound import check_cost
from fxmend.passes.rewriting.encodings import encode_new_tensors
from fxmend.passes.rewriting.equivalence import check_types, check_values
from fxmend.passes.rewriting.rewrite import SMALL_CONSTANT, Declined, Rewrite
from fxmend.passes.rewriting.sharing import share
from fxmend.passes.rewriting.tracing import is_about_a_dynamic_size, results_of, trace


@contextlib.contextmanager
def editing(draft: Draft) -> Iterator[None]:
    """Around some rewrites. At its end their new tensors are encoded and shared."""
    before = draft.edits
    yield
    if draft.edits != before:
        _drop_counted_only(draft)
        encode_new_tensors(draft)
        share(draft, draft.added_constants)
        draft.forget()


def apply(draft: Draft, node: Node, rewrite: Rewrite, exact: bool = True) -> list[Node]:
    """Carry out a rewrite whole and return the new nodes, or raise `Declined`."""
    node = rewrite.node or node
    operands = rewrite.operands
    if depends_on_data(node.meta.get("val")) and not rewrite.selects:
        raise Declined("its shape depends on the data")
    try:
        template = _checked_template(draft, node, rewrite, operands, exact)
        folded = _fold(draft, template, operands) if rewrite.folds else {}
        encodes = rewrite.encodes and _is_among_qdq(node)
        if encodes and not draft.model.samples and _computes(template, folded):
            raise Declined("its new tensors need example inputs to be calibrated on")
    except (Declined, NoValues) as reason:
        raise Declined(str(reason)) from None
    except Exception as error:
        if is_about_a_dynamic_size(error):
            raise Declined("it would specialize a dynamic dimension") from error
        raise Declined(f"it cannot be traced ({summarize(error)})") from error
    added = _splice(draft, node, template, operands, folded, rewrite)
    if not rewrite.shares:
        draft.private.update(added)
    elif not draft.unencoded:
        # Not only at the end, so that the copies are never all in memory.
        share(draft, added)
    return [new for new in added if not new._erased]


def _drop_counted_only(draft: Draft) -> None:
    """Export's checks of a size that depends on the data would keep its tensor alive."""
    checks = draft.graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
    if not checks:
        return
    needed = {draft.output}
    for node in reversed(draft.graph.nodes):
        if writes_in_place(node) or needed.intersection(node.users):
            needed.add(node)
    for check in checks:
        sources = check.all_input_nodes
        for node in sources:
            sources += node.all_input_nodes if not tensors_in(node.meta.get("val")) else []
        tensors = [operand_of(n) if n.target is operator.getitem else n for n in sources]
        if any(depends_on_data(n.meta.get("val")) and n not in needed for n in tensors):
            draft.sweep([check])


def _checked_template(
    draft: Draft, node: Node, rewrite: Rewrite, operands: list[Node | Tensor], exact: bool
) -> GraphModule:
    """Layers repeat, so each distinct rewrite is traced and checked once."""
    places = {operand: place for place, operand in enumerate(operands)}

    def outline(argument: Any) -> Any:
        if isinstance(argument, Node | Tensor):
            value = argument.meta.get("val") if isinstance(argument, Node) else argument
            return places.get(argument), describe(value) or str(value)
        return argument

    replaced = map_aggregate((node.args, node.kwargs), outline)
    key = rewrite.function, node.target, repr((map_aggregate(rewrite.arguments, outline), replaced))
    if key not in draft.templates:
        template = trace(draft, rewrite)
        if not rewrite.selects:
            check_types(draft, node, template)
        check_cost(draft, node, rewrite, template, _constant_part(draft, template, operands)[0])
        if exact and node not in operands and not is_random(node):
            check_values(draft, node, template, operands, rewrite.selects)
        draft.templates[key] = template
    return draft.templates[key]


def _constant_part(
    draft: Draft, template: GraphModule, operands: list[Node | Tensor]
) -> tuple[set[Node], dict[Node, Node | Tensor]]:
    """The template's nodes that become new constants, and what its constant leaves stand for."""
    constant = draft.analysis(constants)
    given = zip(template.graph.find_nodes(op="placeholder"), operands, strict=True)
    leaves = {place: o for place, o in given if isinstance(o, Tensor) or o in constant}
    leaves |= {n: getattr(template, n.target) for n in template.graph.find_nodes(op="get_attr")}
    folded = set(leaves)
    for traced in template.graph.nodes:
        if traced.op == "call_function" and _is_foldable(traced, folded):
            folded.add(traced)
    # An operand that is passed on as it came stays the node that it is.
    return {traced for traced in folded if not isinstance(leaves.get(traced), Node)}, leaves


def _fold(draft: Draft, template: GraphModule, operands: list[Node | Tensor]) -> dict[Node, Any]:
    """The values of the template's nodes that depend on constants alone."""
    folded, leaves = _constant_part(draft, template, operands)
    known: dict[Node, Any] = {}

    def step(traced: Node, values: Mapping[Node, Any]) -> Any:
        leaf = leaves.get(traced)
        if isinstance(leaf, Node):
            return constant_value(draft, leaf)
        return compute(traced, values) if leaf is None else leaf

    return {n: value_of(n, known, step, lambda node: node.all_input_nodes) for n in folded}


def _is_foldable(traced: Node, folded: set[Node]) -> bool:
    value = traced.meta.get("val")
    if not tensors_in(value) or not folded.issuperset(traced.all_input_nodes) or is_random(traced):
        return False
    grows = family_of(traced.target) in BROADCASTS | FILLS and value.numel() > SMALL_CONSTANT  # type: ignore[union-attr]
    return is_static(value) and not grows


def _computes(template: GraphModule, folded: dict[Node, Any]) -> bool:
    calls = [n for n in template.graph.nodes if n.op == "call_function" and n not in folded]
    return any(family_of(node.target) not in MOVES | {aten.pad} for node in calls[:-1])


def _is_among_qdq(node: Node) -> bool:
    items = [user for user in node.users if user.target is operator.getitem]
    readers = [reader for result in (node, *items) for reader in result.users]
    near = any(map(is_dq, node.all_input_nodes)) or any(map(is_q, readers))
    return near and not Mark.FLOAT.of(node)


def _splice(
    draft: Draft,
    node: Node,
    template: GraphModule,
    operands: list[Node | Tensor],
    folded: dict[Node, Any],
    rewrite: Rewrite,
) -> list[Node]:
    placeholders = template.graph.find_nodes(op="placeholder")
    copies = {p: o for p, o in zip(placeholders, operands, strict=True) if isinstance(o, Node)}
    constant = draft.analysis(constants)
    added: list[Node] = []

    def copy_of(traced: Node) -> Node:
        if traced not in folded:
            return copies[traced]
        # One copy for each use: the backend lays a constant out for its first reader.
        added.append(draft.store(folded[traced]))
        constant.add(added[-1])
        return added[-1]

    encode = draft.analysis(is_quantized) and _is_among_qdq(node) and not is_qdq(node)
    with draft.graph.inserting_before(node.next if node in operands else node):
        for traced in template.graph.nodes:
            if traced.op == "call_function" and traced not in folded:
                args, kwargs = map_arg((traced.args, traced.kwargs), copy_of)
                value = traced.meta.get("val")
                copies[traced] = draft.add_known(node, value, traced.target, args, kwargs)
                added.append(copies[traced])
        results = results_of(template)
        if rewrite.selects:
            picked = copy_of(results[0]), [copy_of(results[1])]
            added.append(draft.add_known(node, node.meta["val"], aten.index.Tensor, picked, {}))
            # Its readers know the length by the node's symbol.
            added[-1].meta["unbacked_bindings"] = node.meta["unbacked_bindings"]
            copies[results[0]] = added[-1]
            draft.sweep(_checks_of_length(node))
    readers = list(node.users) if isinstance(node.meta["val"], tuple | list) else [node]
    for reader in readers:
        if reader.users:
            place: Any = 0 if reader is node else reader.args[1]
            replacement = copy_of(results[place])
            for user in [user for user in reader.users if user not in added]:
                user.replace_input_with(reader, replacement)
    draft.sweep([*readers, node, *added])
    draft.edits += 1
    added = [new for new in added if not new._erased]
    if encode and rewrite.encodes:
        draft.unencoded += [*added, *(o for o in operands if isinstance(o, Node) and _is_bare(o))]
    return added


def _checks_of_length(node: Node) -> list[Node]:
    """Export's assertions on it. torchvision promises two boxes, though one may be left."""
    sizes = [user for user in node.users if user.target is aten.sym_size.int]
    readers = (reader for size in sizes for test in size.users for reader in test.users)
    return [reader for reader in readers if reader.target is aten._assert_scalar.default]


def _is_bare(operand: Node) -> bool:
    """A float operand that the quantizer left out, though its reader is quantized."""
    return not operand._erased and not is_dq(operand)
