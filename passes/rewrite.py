"""The one mechanism that changes a graph: replace a node by a traced PyTorch function."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from fxmend.diagnostics.errors import summarize
from fxmend.passes.draft import ASSERT_METADATA, Draft
from fxmend.passes.evaluate import NoValues, compute, constant_value, constants, is_random
from fxmend.passes.marks import Mark
from fxmend.passes.ops import BROADCASTS, FILLS, MOVES, aten, family_of, overload_of
from fxmend.passes.qdq import is_dq, is_q, is_qdq, is_quantized, operand_of
from fxmend.passes.tensors import describe, example_shape, example_size, is_static, tensors_in

# A broadcast of a constant to more elements than this is left to the backend.
SMALL_CONSTANT = 2**16


class Declined(Exception):
    """A rewrite cannot be made. The message says why, and the graph is as it was."""


class Rewrite:
    """A plan to replace a node by `function(*args, **kwargs)`.

    Nodes among the arguments reach the function as tensors. They may lie any distance upstream,
    and then the whole region between them and the node is replaced. What the function computes from
    constants alone becomes a stored constant.
    """

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.function, self.arguments = function, (args, kwargs)
        self.node: Node | None = None
        self.decompositions: dict[Any, Callable[..., Any]] | None = None

    @property
    def operands(self) -> list[Node | Tensor]:
        found: list[Any] = []
        map_aggregate(self.arguments, found.append)
        return list(dict.fromkeys(a for a in found if isinstance(a, Node | Tensor)))

    def at(self, node: Node) -> Rewrite:
        """Replace `node`, not the node that was checked."""
        self.node = node
        return self

    def decomposed(self, table: dict[Any, Callable[..., Any]]) -> Rewrite:
        """Trace below autograd, through these decompositions."""
        self.decompositions = table
        return self


def apply(draft: Draft, node: Node, rewrite: Rewrite, exact: bool = True) -> list[Node]:
    """Carry out a rewrite whole and return the new nodes, or raise `Declined`."""
    node = rewrite.node or node
    operands = rewrite.operands
    try:
        template = _checked_template(draft, node, rewrite, operands, exact)
        folded = _fold(draft, template, operands)
        if _is_among_qdq(node) and not draft.subject.samples and _computes(template, folded):
            raise Declined("its new tensors need example inputs to be calibrated on")
    except (Declined, NoValues) as reason:
        raise Declined(str(reason)) from None
    except Exception as error:
        if not is_static([_fake(draft, operand) for operand in [node, *operands]]):
            raise Declined("it would specialize a dynamic dimension") from error
        raise Declined(f"it cannot be traced ({summarize(error)})") from error
    return _splice(draft, node, template, operands, folded)


def _fake(draft: Draft, operand: Node | Tensor) -> Any:
    if isinstance(operand, Node):
        return operand.meta["val"]
    return draft.fake_mode.from_tensor(operand, static_shapes=True)


def _checked_template(
    draft: Draft, node: Node, rewrite: Rewrite, operands: list[Node | Tensor], exact: bool
) -> GraphModule:
    """Layers repeat, so each distinct rewrite is traced and checked once."""
    places = {operand: place for place, operand in enumerate(operands)}

    def outline(argument: Any) -> Any:
        if isinstance(argument, Node | Tensor):
            value = argument.meta["val"] if isinstance(argument, Node) else argument
            return places.get(argument), describe(value) or str(value)
        return argument

    replaced = map_aggregate((node.args, node.kwargs), outline)
    key = rewrite.function, node.target, repr((map_aggregate(rewrite.arguments, outline), replaced))
    if key not in draft.templates:
        template = trace(draft, rewrite)
        _check_types(draft, node, template)
        if exact and node not in operands and not is_random(node):
            _check_values(draft, node, template, operands)
        draft.templates[key] = template
    return draft.templates[key]


def trace(draft: Draft, rewrite: Rewrite) -> GraphModule:
    """The rewrite's function as a graph of its operands."""
    operands = rewrite.operands
    places = {operand: place for place, operand in enumerate(operands)}

    def flat(*tensors: Any) -> Any:
        args, kwargs = map_aggregate(
            rewrite.arguments, lambda a: tensors[places[a]] if isinstance(a, Node | Tensor) else a
        )
        return tree_leaves(rewrite.function(*args, **kwargs))

    fakes = [_fake(draft, operand) for operand in operands]
    # With oneDNN on, an LSTM decomposes into an operator that only that library has.
    with _no_new_guards(draft, fakes), torch.no_grad(), torch.backends.mkldnn.flags(False):
        with draft.fake_mode:
            fakes = [fake.detach() if isinstance(fake, Tensor) else fake for fake in fakes]
        table = rewrite.decompositions
        function = flat if table is None else torch.func.functionalize(flat)
        tracer = make_fx(
            function, table, "fake", _allow_non_fake_inputs=True, pre_dispatch=table is None
        )
        template: GraphModule = tracer(*fakes)
    for traced in list(template.graph.nodes):
        if traced.target is aten.detach_.default:
            traced.replace_all_uses_with(operand_of(traced))
        if traced.target in (aten.detach_.default, ASSERT_METADATA):
            template.graph.erase_node(traced)
        elif (overload := overload_of(traced.target)) and overload._schema.is_mutable:
            raise Declined(f"it writes in place ({overload})")
    template.graph.eliminate_dead_code()
    return template


@contextlib.contextmanager
def _no_new_guards(draft: Draft, fakes: list[Any]) -> Iterator[None]:
    dynamic = not is_static(fakes) or any(isinstance(fake, torch.SymInt) for fake in fakes)
    shapes: Any = draft.fake_mode.shape_env
    with shapes.error_on_new_guards() if dynamic else contextlib.nullcontext():
        yield


def _results(template: GraphModule) -> list[Node]:
    return list(template.graph.output_node().args[0])  # type: ignore[arg-type]


def _used_places(node: Node) -> list[int]:
    """Which of a node's results are read."""
    if isinstance(node.meta["val"], tuple | list):
        return sorted({user.args[1] for user in node.users if user.users})  # type: ignore[misc]
    return [0]


def _check_types(draft: Draft, node: Node, template: GraphModule) -> None:
    before, after = tree_leaves(node.meta["val"]), [r.meta["val"] for r in _results(template)]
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
    values = {operand: value for operand, value in samples.items() if isinstance(operand, Node)}
    pending = [node]
    while pending:
        current = pending[-1]
        if current.op == "placeholder" or current in draft.analysis(constants):
            values.setdefault(current, _sample(draft, current, generator, integers))
        if missing := [
            a for a in current.all_input_nodes if a not in values and current not in values
        ]:
            pending += missing
        elif pending.pop() not in values:
            inside = is_qdq(current) and not is_qdq(node)
            values[current] = values[operand_of(current)] if inside else compute(current, values)
    return list(samples.values()), values[node]


def _check_values(
    draft: Draft, node: Node, template: GraphModule, operands: list[Node | Tensor]
) -> None:
    # An integer operand may be an index, and the size of its axis is not known here.
    for integers in (100, 3, 1):
        with (
            contextlib.suppress(IndexError, RuntimeError)
            if integers > 1
            else contextlib.nullcontext()
        ):
            samples, results = _run_region(draft, node, operands, integers)
            break
    replacement = _run(template, samples)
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
        return constant_value(draft, operand).clone()
    value = operand.meta["val"]
    if not isinstance(value, Tensor):
        return example_size(value)
    if value.is_floating_point():
        return torch.randn(example_shape(value), generator=generator).to(value.dtype)
    count = 2 if value.dtype is torch.bool else integers
    return torch.randint(count, example_shape(value), generator=generator).to(value.dtype)


def _run(template: GraphModule, operands: list[Any]) -> list[Any]:
    values = dict(zip(template.graph.find_nodes(op="placeholder"), operands, strict=True))
    for traced in template.graph.nodes:
        if traced.op == "get_attr":
            values[traced] = getattr(template, traced.target)
        elif traced.op == "call_function":
            values[traced] = compute(traced, values)
    return [values[result] for result in _results(template)]


@dataclass
class _Folded:
    """The template's nodes that depend on constants alone, with their values on demand."""

    values: dict[Node, Any]
    nodes: set[Node]


def _fold(draft: Draft, template: GraphModule, operands: list[Node | Tensor]) -> _Folded:
    given = dict(zip(template.graph.find_nodes(op="placeholder"), operands, strict=True))
    constant = draft.analysis(constants)
    folded = _Folded({}, {p for p, o in given.items() if isinstance(o, Tensor) or o in constant})
    folded.values = {p: o for p, o in given.items() if isinstance(o, Tensor)}
    for traced in template.graph.nodes:
        if traced.op == "get_attr":
            folded.values[traced] = getattr(template, traced.target)
            folded.nodes.add(traced)
        elif traced.op == "call_function" and _is_foldable(traced, folded.nodes):
            for operand in traced.all_input_nodes:
                if operand not in folded.values:
                    folded.values[operand] = constant_value(draft, given[operand])  # type: ignore[arg-type]
            folded.values[traced] = compute(traced, folded.values)
            folded.nodes.add(traced)
    # An operand that is passed on as it came stays the node that it is.
    folded.nodes -= {place for place, operand in given.items() if isinstance(operand, Node)}
    return folded


def _is_foldable(traced: Node, folded: set[Node]) -> bool:
    value = traced.meta.get("val")
    if not tensors_in(value) or not folded.issuperset(traced.all_input_nodes) or is_random(traced):
        return False
    grows = family_of(traced.target) in BROADCASTS | FILLS and value.numel() > SMALL_CONSTANT  # type: ignore[union-attr]
    return is_static(value) and not grows


def _computes(template: GraphModule, folded: _Folded) -> bool:
    calls = [n for n in template.graph.nodes if n.op == "call_function" and n not in folded.nodes]
    return any(family_of(node.target) not in MOVES | {aten.pad} for node in calls[:-1])


def _is_among_qdq(node: Node) -> bool:
    items = [user for user in node.users if user.target is operator.getitem]
    readers = [reader for result in (node, *items) for reader in result.users]
    near = any(map(is_dq, node.all_input_nodes)) or any(map(is_q, readers))
    return near and not Mark.FLOAT.of(node)


def _splice(
    draft: Draft, node: Node, template: GraphModule, operands: list[Node | Tensor], folded: _Folded
) -> list[Node]:
    placeholders = template.graph.find_nodes(op="placeholder")
    copies = {p: o for p, o in zip(placeholders, operands, strict=True) if isinstance(o, Node)}
    constant = draft.analysis(constants)
    added: list[Node] = []

    def copy_of(traced: Node) -> Node:
        if traced not in folded.nodes:
            return copies[traced]
        # One copy for each use: the backend lays a constant out for its first reader.
        added.append(draft.store(folded.values[traced]))
        constant.add(added[-1])
        return added[-1]

    encode = draft.analysis(is_quantized) and _is_among_qdq(node) and not is_qdq(node)
    with draft.graph.inserting_before(node.next if node in operands else node):
        for traced in template.graph.nodes:
            if traced.op == "call_function" and traced not in folded.nodes:
                args, kwargs = map_arg((traced.args, traced.kwargs), copy_of)
                value = traced.meta.get("val")
                copies[traced] = draft.add_known(node, value, traced.target, args, kwargs)
                added.append(copies[traced])
    results = _results(template)
    readers = list(node.users) if isinstance(node.meta["val"], tuple | list) else [node]
    for reader in readers:
        if reader.users:
            place: Any = 0 if reader is node else reader.args[1]
            replacement = copy_of(results[place])
            for user in [user for user in reader.users if user not in added]:
                user.replace_input_with(reader, replacement)
    draft.sweep([*readers, node, *added])
    draft.changed = True
    added = [new for new in added if not new._erased]
    if encode:
        draft.unencoded += [*added, *(o for o in operands if isinstance(o, Node) and _is_bare(o))]
    return added


def _is_bare(operand: Node) -> bool:
    """A float operand that the quantizer left out, though its reader is quantized."""
    return not operand._erased and not is_dq(operand)
