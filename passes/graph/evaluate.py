"""Run a draft eagerly, and what is known of its values: constants and ranges."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map_only

from fxmend.diagnostics.errors import summarize
from fxmend.passes.graph.coded import LARGE_MODEL, WEIGHT_PLACES, CodedWeight, coded_weights
from fxmend.passes.graph.direct import direct_form
from fxmend.passes.graph.domain import Run
from fxmend.passes.graph.draft import Draft, state_of, written_placeholders
from fxmend.passes.graph.isolation import OwnRandomNumbers, may_draw
from fxmend.passes.graph.ops import FILLS_LIKE, arguments_of, aten, family_of, ops, overload_of
from fxmend.passes.graph.qdq import is_blockwise, is_dq
from fxmend.passes.graph.tensors import is_static, tensors_in

Step = Callable[[Node, Mapping[Node, Any]], Any]
# The place of the operand of which an operator reads only the shape and type.
_SHAPE_ONLY = dict.fromkeys(FILLS_LIKE, 0) | dict.fromkeys(
    ops("expand_as view_as reshape_as type_as"), 1
)
_EMPTY = ops("empty empty_like new_empty empty_strided")
_PARTS_AT_A_TIME = 8
_AS_IT_IS = contextlib.nullcontext()


class NoValues(Exception):
    """An analysis needs real values, and there are none. The message says why."""


def compute(node: Node, values: Mapping[Node, Any]) -> Any:
    """What `node` gives for the `values` of its operands."""
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is aten.view.default:
        return aten.reshape.default(*args)  # rewrites do not keep strides
    draws = may_draw(node.target) and is_random(node)
    no_grad = torch.no_grad() if torch.is_grad_enabled() else _AS_IT_IS
    with no_grad, OwnRandomNumbers() if draws else _AS_IT_IS:
        place = WEIGHT_PLACES.get(node.target)
        if place is not None and args[place:] and isinstance(weight := args[place], CodedWeight):
            return weight.apply(node.target, args)
        target: Any = node.target if kwargs else direct_form(node.target)
        value = target(*args, **kwargs)
    # Whatever lay in that memory, NaN too, would become a constant of the program.
    return value.zero_() if getattr(node.target, "overloadpacket", None) in _EMPTY else value


def is_unstable_sort(node: Node) -> bool:
    """PyTorch leaves the order of its ties open, and past 16 items no program can foresee it."""
    return family_of(node.target) in ops("sort argsort") and not node.kwargs.get("stable")


def compute_stably(node: Node, values: Mapping[Node, Any]) -> Any:
    """As `compute`, with the ties of each sort in the order that fxmend's programs give."""
    if not is_unstable_sort(node):
        return compute(node, values)
    sort: Any = torch.sort if family_of(node.target) is aten.sort else torch.argsort
    return sort(**map_arg(arguments_of(node), values.__getitem__) | {"stable": True})


def run(graph: Graph, step: Step) -> list[Any]:
    """The graph's outputs, where `step(node, values)` gives each node's value."""
    values: dict[Node, Any] = {}
    readers = {node: len(node.users) for node in graph.nodes}
    *nodes, output = graph.nodes
    for node in nodes:
        values[node] = step(node, values)
        for operand in node.all_input_nodes:
            readers[operand] -= 1
            if not readers[operand]:
                del values[operand]
    return list(map_arg(output.args[0], values.__getitem__))


def value_of(
    node: Node, known: dict[Node, Any], step: Step, needs: Callable[[Node], Iterable[Node]]
) -> Any:
    """One node's value. What it `needs` and is not yet `known` is computed, and added there."""
    pending = [node]
    while pending:
        current = pending[-1]
        if current not in known and (missing := [a for a in needs(current) if a not in known]):
            pending += missing
        elif pending.pop() not in known:
            known[current] = step(current, known)
    return known[node]


class Runner:
    """Runs a draft call after call, on its own copy of the buffers and inputs that are written.

    `step` computes each operation. `observe(node, value)` sees each value, and returns the one to
    go on with; a large quantized weight stays in its codes, and neither sees it. A call gives the
    inputs that were written and then the outputs, as a program does.
    """

    def __init__(
        self,
        draft: Draft,
        observe: Callable[[Node, Any], Any] = lambda _, value: value,
        step: Step = compute,
    ) -> None:
        self.draft, self.observe, self.step = draft, observe, step
        self.written = written_placeholders(draft)
        self.coded = draft.analysis(coded_weights)
        self._has_room = sum(w.codes.numel() for w in self.coded.values()) <= LARGE_MODEL
        self.restored: dict[Node, Any] = {}
        self.calls = 0
        self.reset()

    def reset(self) -> None:
        self.start_from({})

    def start_from(self, buffers: Mapping[str, Tensor]) -> None:
        """Start anew, with copies of these buffers in place of the first values."""
        self.state = {n: self._own(n, value) for n, value in self.draft.stored.items()}
        for name, node in state_of(self.draft).items() if buffers else ():
            if name in buffers:
                self.state[node] = buffers[name].clone()

    def play(self, runs: Iterable[Run]) -> None:
        """Make all the calls, for `observe` to see."""
        for each in runs:
            self.start_from(each.state)
            for inputs in each.calls:
                self(inputs)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        nodes = self.draft.inputs
        given = self.state | {n: self._own(n, v) for n, v in zip(nodes, inputs, strict=True)}

        def step(node: Node, values: Mapping[Node, Any]) -> Any:
            if node.op == "get_attr":
                return self.draft.attribute(node)
            if node in self.coded:
                return self._coded_weight(node)
            if node.op == "placeholder":
                value = given[node]
            elif (value := self.restored.get(node)) is None:
                value = self.step(node, values)
                # Restoring a weight costs more than a step of a language model does with it.
                if self.calls == 1 and self.step is compute and self._restores_weight(node):
                    self.restored[node] = value
            seen = self.observe(node, value)
            return value if node in self.written else seen

        # Doing this once spares `compute` doing it for each node.
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.step is not compute):
            outputs = run(self.draft.graph, step)
        self.calls += 1
        results = [*(given[node] for node in nodes if node in self.written), *outputs]
        return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), results)

    def _coded_weight(self, node: Node) -> Any:
        """Restore a weight once for a run of many calls, if the whole model has room in float."""
        gains = self._has_room and not self.coded[node].scales_results
        if self.calls and self.step is compute and gains and node not in self.restored:
            self.restored[node] = self.coded[node].rows(slice(None))
        return self.restored.get(node, self.coded[node])

    def _restores_weight(self, node: Node) -> bool:
        operands = node.all_input_nodes
        is_fixed = all(a in self.state and a not in self.written for a in operands)
        return is_fixed and (is_dq(node) or is_blockwise(node))

    def _own(self, node: Node, value: Any) -> Any:
        return value.detach().clone() if node in self.written else value


def as_planned(node: Node, value: Any) -> Any:
    """Raise, as a program does, where a fixed shape does not hold: `x[:2]` may have one row."""
    is_fixed = isinstance(value, Tensor) and is_static(node.meta["val"])
    return value.reshape(node.meta["val"].shape) if is_fixed else value


def data_operands(node: Node) -> list[Node]:
    """The operands whose values, not just shapes, the node reads."""
    place = _SHAPE_ONLY.get(family_of(node.target)) if node.op == "call_function" else None
    if place is None or not is_static(node.meta.get("val")):
        return node.all_input_nodes
    return [a for i, a in enumerate(node.args) if i != place and isinstance(a, Node)]


def constants(draft: Draft) -> set[Node]:
    """The nodes whose values do not depend on the inputs. Weights in blocks are never folded."""
    written = written_placeholders(draft)
    found = {n for n, v in draft.stored.items() if isinstance(v, Tensor) and n not in written}
    for node in draft.operations:
        value = node.meta.get("val")
        if all(operand in found for operand in data_operands(node)) and tensors_in(value):
            overload = overload_of(node.target)
            if is_static(value) and not (overload and (is_random(node) or is_blockwise(node))):
                found.add(node)
    return found


def is_random(node: Node) -> bool:
    """Dropout and attention are tagged as random, but are so only in training."""
    overload, family = overload_of(node.target), family_of(node.target)
    if family in ops("dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout"):
        return bool(node.args[1] and node.args[2])
    if family is aten.scaled_dot_product_attention:
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    if family in ops("lstm gru rnn_tanh rnn_relu rrelu"):
        return False
    return overload is not None and torch.Tag.nondeterministic_seeded in overload.tags


def constant_value(draft: Draft, node: Node) -> Any:
    """The value of a node that does not depend on the inputs."""

    def step(current: Node, known: Mapping[Node, Any]) -> Any:
        if current not in draft.stored:
            unread = {a: _blank(a.meta["val"]) for a in current.all_input_nodes if a not in known}
            return compute(current, ChainMap(unread, known))  # type: ignore[arg-type]
        if draft.stored[current].is_meta:
            raise NoValues("the weights are on the meta device")
        return draft.stored[current].detach()

    return value_of(node, draft.analysis(_known_values), step, data_operands)


def _known_values(_draft: Draft) -> dict[Node, Any]:
    return {}


def _blank(like: Tensor) -> Tensor:
    return torch.zeros((), dtype=like.dtype).expand(like.shape)


def sampled_values(draft: Draft) -> dict[Node, Tensor] | NoValues:
    """`sample_values` of the whole graph, or why there are none."""
    try:
        return sample_values(draft, draft.graph.nodes)
    except NoValues as reason:
        return reason


def sample_values(draft: Draft, nodes: Iterable[Node]) -> dict[Node, Tensor]:
    """Some of each tensor's values over the calibration data, its finite extremes among them."""
    samples, wanted = draft.model.samples, set(nodes)
    if not samples:
        raise NoValues("there are no example inputs")
    if any(tensor.is_meta for tensor in tensors_in([samples, list(draft.stored.values())])):
        raise NoValues("the model is on the meta device")
    seen: dict[Node, list[Tensor]] = {}

    def record(node: Node, value: Any) -> Any:
        varies = node not in draft.stored or node in runner.written
        if node in wanted and isinstance(value, Tensor) and varies:
            (parts := seen.setdefault(node, [])).append(thinned(value))
            if len(parts) == _PARTS_AT_A_TIME:
                parts[:] = [thinned(torch.cat(parts))]
        return value

    runner = Runner(draft, record)
    try:
        runner.play(draft.model.runs)
    except Exception as error:
        raise NoValues(f"the model does not run on its inputs ({summarize(error)})") from error
    return {n: thinned(torch.cat(parts)) if parts[1:] else parts[0] for n, parts in seen.items()}


def thinned(tensor: Tensor, count: int = 2048) -> Tensor:
    """About `count` of a tensor's values as a flat float tensor, with its extremes and a NaN."""
    if tensor.is_complex():
        tensor = tensor.abs()
    flat = tensor.detach().flatten().float()
    if len(flat) <= count:
        return flat.clone()
    extremes = torch.stack(flat.aminmax())
    if not extremes.isfinite().all():
        extremes = torch.cat([extremes, torch.tensor(finite_range(flat))])
    return torch.cat([flat[:: len(flat) // count | 1], extremes])


def finite_range(tensor: Tensor) -> tuple[float, float]:
    if not tensor.numel():
        return 0.0, 0.0
    values = tensor.detach().float()
    low, high = map(float, values.aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        low, high = map(float, values.nan_to_num(0.0, 0.0, 0.0).aminmax())
    return low, high
