"""A draft with no regions and no writes in place, so that any node can be replaced by itself.

`run_decompositions({})` would do this too, but it costs two exports and respells operators that the
quantizer matches. It serves only for the writes that the table of views below cannot undo.
"""

from __future__ import annotations

import dataclasses
import operator
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from fxmend.passes.graph.capture import Model
from fxmend.passes.graph.draft import Draft, writes_in_place, written_placeholders
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import (
    CASTS,
    IDENTITIES,
    PERMUTES,
    RESHAPES,
    SPLITS,
    arguments_of,
    aten,
    family_of,
    op_name,
    ops,
    overload_of,
)
from fxmend.passes.graph.tensors import is_float, is_static, tensors_of, values_of

WRITE, IN_PLACE_TARGET, AUTOCAST = "fxmend_write", "fxmend_in_place_target", "fxmend_autocast"
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
_REGIONS = (_AUTOCAST, torch.ops.higher_order.wrap_with_set_grad_enabled)


class Write(Enum):
    """How the user's graph wrote what a node now computes out of place."""

    WHOLE = "a whole tensor"
    VIEW = "a view"


class _NeedsTracing(Exception):
    pass


def open_draft(model: Model) -> Draft:
    """A functional draft. Only a last `copy_` to each mutated buffer or input writes in place."""
    try:
        draft = _functional(model)
    except _NeedsTracing:
        program = model.program.run_decompositions({})
        draft = _functional(dataclasses.replace(model, program=program))
    return draft


def as_given(draft: Draft) -> torch.export.ExportedProgram:
    """A copy of the program that `draft` was opened from, node for node."""
    plain = Draft(draft.model)
    written = {node.name for node in written_placeholders(draft)}
    written_placeholders(plain).update(node for node in plain.specs if node.name in written)
    return plain.finish()


def mark_origins(draft: Draft) -> None:
    for node in draft.operations:
        Mark.ORIGIN.set(node, node.name)


def _functional(model: Model) -> Draft:
    draft = Draft(model)
    if any(map(_is_vmap, draft.operations)):
        raise _NeedsTracing
    make_functional(draft)
    return draft


def _is_vmap(node: Node) -> bool:
    """Export leaves `vmap` as it is, in nodes that can be neither saved nor computed one by one."""
    return getattr(node.target, "__name__", "") in ("_add_batch_dim", "flat_apply")


def make_functional(draft: Draft) -> None:
    while regions := [node for node in draft.operations if node.target in _REGIONS]:
        for region in regions:
            _inline(draft, region)
    _unwrap_weights(draft)
    if any(map(writes_in_place, draft.operations)):
        _Functionalizer(draft).run()
    _write_back_mutation_outputs(draft)
    _name_squeezed_axes(draft)
    draft.forget()
    _hold_shared_state(draft)


def _name_squeezed_axes(draft: Draft) -> None:
    """Export takes it that a dynamic axis is never squeezed, but the kernel drops one of size 1."""
    for node in [node for node in draft.operations if family_of(node.target) is aten.squeeze]:
        given = arguments_of(node)
        if not is_static(x := given["input"].meta["val"]):
            named = tree_leaves(given.get("dim", list(range(x.dim()))))
            ones = [axis for axis in named if statically_known_true(x.shape[axis] == 1)]
            node.target, node.args, node.kwargs = aten.squeeze.dims, (given["input"], ones), {}


def _hold_shared_state(draft: Draft) -> None:
    """A buffer that another method writes is no constant. Writing it to itself says so."""
    shared, written = draft.model.shared, written_placeholders(draft)
    for node in [node for node in draft.stored if draft.specs[node].target in shared]:
        draft.stored[node] = shared[str(draft.specs[node].target)]
        if node not in written and node.users:
            with draft.graph.inserting_before(draft.output):
                copy = draft.add(min(node.users), aten.copy_.default, node, node)
            copy.meta.pop("custom", None)
            Mark.CPU.set(copy, "another method writes the buffer")
    draft.forget()


def _unwrap_weights(draft: Draft) -> None:
    """A weight that torchao quantized is a tensor subclass. Its codes and scales are stored."""
    inner: dict[tuple[Any, ...], Node] = {}
    wrapped = []
    for node in draft.operations:
        if op_name(node) == "access_subclass_inner_tensor" and node.args[0] in draft.stored:
            weight: Any = node.args[0]
            if node.args not in inner:
                inner[node.args] = draft.store(getattr(draft.stored[weight], str(node.args[1])))
            node.replace_all_uses_with(inner[node.args])
            wrapped.append(node)
    draft.sweep(wrapped)


def copy_body(draft: Draft, body_node: Node, operands: Any) -> Any:
    """Copy the graph that a `get_attr` node names to the insertion point, and give its results."""
    body = draft.attribute(body_node).graph
    copies: dict[Node, Any] = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
    results = draft.graph.graph_copy(body, copies)
    for node in body.find_nodes(op="get_attr"):
        copies[node].target = f"{body_node.target}.{node.target}"
    return results


def _inline(draft: Draft, region: Node) -> None:
    arguments: Any = region.args
    body_node, *operands = arguments[next(i for i, a in enumerate(arguments) if _is_node(a)) :]
    node = region.prev
    with draft.graph.inserting_before(region):
        results = copy_body(draft, body_node, operands)
    while (node := node.next) is not region:
        # A region without gradients may lie inside one of autocast.
        if region.target is _AUTOCAST or AUTOCAST in region.meta:
            node.meta[AUTOCAST] = True
            _cast_as_autocast_did(draft, node)
    for user in list(region.users):
        user.replace_all_uses_with(results[user.args[1]])
        draft.graph.erase_node(user)
    if _is_node(results):
        region.replace_all_uses_with(results)
    draft.graph.erase_node(region)
    draft.graph.erase_node(body_node)


def _cast_as_autocast_did(draft: Draft, node: Node) -> None:
    """The recorded result has the type that autocast gave the operands."""
    if overload_of(node.target) is None or writes_in_place(node) or not is_float(node):
        return
    dtype = node.meta["val"].dtype
    unlike = [a for a in node.all_input_nodes if is_float(a) and a.meta["val"].dtype != dtype]
    if unlike and family_of(node.target) not in CASTS:
        with draft.graph.inserting_before(node):
            for operand in unlike:
                node.replace_input_with(operand, draft.add(node, aten.to.dtype, operand, dtype))


def _is_node(argument: object) -> bool:
    return isinstance(argument, Node)


def _write_back_mutation_outputs(draft: Draft) -> None:
    """Spell a functional program's mutations as an exported module spells them."""
    by_target = {spec.target or node.name: node for node, spec in draft.specs.items()}
    results: Any = draft.output.args[0]
    kept = []
    with draft.graph.inserting_before(draft.output):
        for spec, result in zip(draft.output_specs, results, strict=True):
            if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.USER_INPUT_MUTATION):
                draft.add(result, aten.copy_.default, by_target[str(spec.target)], result)
            else:
                kept.append((spec, result))
    draft.output_specs = [spec for spec, _ in kept]
    draft.output.args = (tuple(result for _, result in kept),)


class _Functionalizer:
    """One walk. `latest` holds each tensor's current value, and views of it are made again."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.latest: dict[Node, Node] = {}
        self.same: dict[Node, Node] = {}
        self.parent: dict[Node, Node] = {}
        self.views: dict[Node, list[Node]] = {}
        self.stale: set[Node] = set()

    def run(self) -> None:
        graph = self.draft.graph
        writes = []
        for node in list(graph.nodes):
            operands = [self.same.get(a, a) for a in node.all_input_nodes]
            with graph.inserting_before(node):
                args, kwargs = map_arg((node.args, node.kwargs), self.read)
                if writes_in_place(node) and torch.Tag.inplace_view not in node.target.tags:
                    self.write(node, operands[0], self.out_of_place(node, args, kwargs))
                    writes.append(node)
                    continue
            if writes_in_place(node):
                node.target = _functional_overload(node)
            node.args, node.kwargs = args, kwargs
            if operands and _may_alias(node, operands[0] in self.parent):
                self.parent[node] = operands[0]
                self.views.setdefault(operands[0], []).append(node)
        self.write_back({t: value for t, value in self.latest.items() if t.op == "placeholder"})
        for node in reversed(writes):
            operands = node.all_input_nodes
            graph.erase_node(node)
            self.draft.sweep(
                o for o in operands if o.op != "placeholder" and not writes_in_place(o)
            )

    def write_back(self, written: dict[Node, Node]) -> None:
        """What still shows a written tensor's old values is copied before the first write."""
        add, output = self.draft.add, self.draft.output

        def safe(value: Node) -> Node:
            base = value
            while base.op == "call_function" and _may_alias(base, True):
                base = base.all_input_nodes[0]
            return add(value, aten.clone.default, value) if base in written else value

        with self.draft.graph.inserting_before(output):
            output.args = map_arg(output.args, safe)
            for tensor, value in [(tensor, safe(value)) for tensor, value in written.items()]:
                add(value, aten.copy_.default, tensor, value)

    def read(self, node: Node) -> Node:
        node = self.same.get(node, node)
        path = []
        view = node
        while view in self.stale:
            path.append(view)
            view = self.parent[view]
        for view in reversed(path):
            self.stale.discard(view)
            if _aliases(view):
                base = self.latest.get(self.parent[view], self.parent[view])
                target = aten.reshape.default if view.target is aten.view.default else view.target
                args = base, *view.args[1:]
                self.latest[view] = self.draft.add_known(
                    view, view.meta["val"], target, args, view.kwargs
                )
        return self.latest.get(node, node)

    def out_of_place(self, node: Node, args: Any, kwargs: Any) -> Node:
        add, before = self.draft.add, args[0].meta["val"]
        if node.target in (aten.copy_.default, aten.fill_.Tensor):
            value = args[1]
        elif node.target in (aten.fill_.Scalar, aten.zero_.default):
            value = add(node, aten.full_like.default, args[0], (*args, 0)[1])
        else:
            target = _functional_overload(node)
            types = {t.dtype for operand in node.all_input_nodes for t in tensors_of(operand)}
            # Running an operator on fake tensors is slow, and only mixed types change its result.
            known = (
                types == {before.dtype}
                and before.is_floating_point()
                and family_of(target) in _KEEP_TYPE
            )
            value = (
                self.draft.add_known(node, node.meta["val"], target, args, kwargs)
                if known
                else add(node, target, *args, **kwargs)
            )
            value.meta |= {WRITE: Write.WHOLE, IN_PLACE_TARGET: node.target}
        if value.meta["val"].dtype != before.dtype:
            value = add(node, aten.to.dtype, value, before.dtype)
        if str(value.meta["val"].shape) != str(before.shape):
            value = add(node, aten.expand.default, value, self.sizes(node, args[0]))
        return value

    def write(self, node: Node, tensor: Node, value: Node) -> None:
        self.same[node] = tensor
        while tensor in self.parent and _aliases(tensor):
            base = self.parent[tensor]
            if tensor.target is operator.getitem:
                base = self.parent[base]
            whole = self.scatter(node, tensor, self.read(base), value)
            if whole is not value:
                whole.meta[WRITE] = Write.VIEW
            tensor, value = base, whole
        self.latest[tensor] = value
        pending = list(self.views.get(tensor, ()))
        while pending:
            view = pending.pop()
            if view not in self.stale and _aliases(view):
                self.stale.add(view)
                pending += self.views.get(view, ())

    def scatter(self, like: Node, view: Node, base: Node, value: Node) -> Node:
        """`base` with the part that `view` shows replaced by `value`."""
        add, op, given = self.draft.add, family_of(view.target), arguments_of(view)
        if op in IDENTITIES | CASTS:
            return value
        if op in RESHAPES and "dtype" not in given:
            return add(like, aten.reshape.default, value, self.sizes(like, base))
        if op in PERMUTES:
            order = permutation_of(view)
            return add(like, aten.permute.default, value, sorted(order, key=order.__getitem__))
        if op in (aten.slice, aten.select, aten.diagonal):
            scatter = getattr(aten, f"{op.__name__}_scatter").default
            args = base, value, *list(given.values())[1:]
            return self.draft.add_known(like, base.meta["val"], scatter, args, {})
        if op is operator.getitem:
            pieces: Any = view.args[0]
            place: Any = view.args[1]
            dim = arguments_of(pieces).get("dim", 0)
            if family_of(pieces.target) is aten.unbind:
                return add(like, aten.select_scatter.default, base, value, dim, place)
            if family_of(pieces.target) in SPLITS:
                sizes = [piece.shape[dim] for piece in pieces.meta["val"][: place + 1]]
                span = sum(sizes[:-1]), sum(sizes)
                return add(like, aten.slice_scatter.default, base, value, dim, *span)
        raise _NeedsTracing

    def sizes(self, like: Node, tensor: Node) -> list[Any]:
        return [
            size if isinstance(size, int) else self.draft.add(like, aten.sym_size.int, tensor, dim)
            for dim, size in enumerate(tensor.meta["val"].shape)
        ]


def permutation_of(node: Node) -> list[int]:
    """The axis order of a permute, transpose or movedim."""
    rank = node.meta["val"].dim()
    probe = torch.empty(list(range(rank)), device="meta")
    return list(node.target(probe, *node.args[1:], **node.kwargs).shape)  # type: ignore[operator]


def _functional_overload(node: Node) -> Any:
    """The overload that takes the same arguments and returns what `node` would write."""
    target: Any = node.target
    first, *rest = target._schema.arguments
    if first.alias_info and first.alias_info.is_write and not any(a.alias_info for a in rest):
        family = family_of(target)
        wanted = [str(a.type) for a in target._schema.arguments]
        for overload in (getattr(family, name) for name in family.overloads()):
            schema = overload._schema
            if not schema.is_mutable and [str(a.type) for a in schema.arguments] == wanted:
                return overload
    raise _NeedsTracing


def _may_alias(node: Node, of_a_view: bool) -> bool:
    if node.target is operator.getitem:
        return of_a_view
    overload = overload_of(node.target)
    return overload is not None and (overload.is_view or family_of(overload) in _HAND_BACK)


_ALWAYS_VIEWS = PERMUTES | SPLITS | ops("slice select view unbind") | {operator.getitem}
_KEEP_TYPE = ops("add sub mul div relu silu hardswish hardtanh sigmoid clamp")
_HAND_BACK = frozenset({aten.dropout, aten.feature_dropout, aten.type_as})


def _aliases(view: Node) -> bool:
    """Whether the result really shares memory: `reshape`, `to` and others may copy instead."""
    if "fxmend_aliases" not in view.meta:
        shares = True
        if family_of(view.target) not in _ALWAYS_VIEWS:
            args, kwargs = values_of(view.args), values_of(view.kwargs)
            with args[0].fake_mode:
                result = view.target(*args, **kwargs)  # type: ignore[operator]
            if isinstance(result, Tensor):
                shares = torch._C._is_alias_of(result, args[0])  # type: ignore[attr-defined]
        view.meta["fxmend_aliases"] = shares
    return bool(view.meta["fxmend_aliases"])
