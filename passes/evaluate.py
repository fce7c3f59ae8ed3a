"""Run a draft eagerly, and what is known of its values: constants and ranges."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map_only

from fxmend.diagnostics.errors import summarize
from fxmend.passes.draft import Draft, written_placeholders
from fxmend.passes.ops import FILLS_LIKE, aten, family_of, ops, overload_of
from fxmend.passes.tensors import is_static, tensors_in

Observer = Callable[[Node, Any], Any]
# The place of the operand of which an operator reads only the shape and type.
_SHAPE_ONLY = dict.fromkeys(FILLS_LIKE, 0) | dict.fromkeys(
    ops("expand_as view_as reshape_as type_as"), 1
)


class NoValues(Exception):
    """An analysis needs real values, and there are none. The message says why."""


def compute(node: Node, values: Mapping[Node, Any]) -> Any:
    """What `node` gives for the `values` of its operands."""
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is aten.view.default:
        return aten.reshape.default(*args)  # rewrites do not keep strides
    with torch.no_grad():
        return node.target(*args, **kwargs)  # type: ignore[operator]


class Runner:
    """Runs a draft call after call, on its own copy of the buffers and inputs that are written.

    `observe(node, value)` sees each value, and returns the one to go on with.
    """

    def __init__(self, draft: Draft, observe: Observer = lambda _, value: value) -> None:
        self.draft, self.observe = draft, observe
        self.written = written_placeholders(draft)
        self.state = {n: v.clone() if n in self.written else v for n, v in draft.stored.items()}

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.draft.inputs, inputs, strict=True))
        values: dict[Node, Any] = {}
        readers: dict[Node, int] = {}
        for node in self.draft.graph.nodes:
            if node.op == "output":
                break
            if node in given:
                value = given[node].clone() if node in self.written else given[node]
            elif node.op == "placeholder":
                value = self.state[node]
            elif node.op == "get_attr":
                value = self.draft.attribute(node)
            else:
                value = compute(node, values)
            seen = self.observe(node, value)
            values[node] = value if node in self.written else seen
            readers[node] = len(node.users)
            for operand in node.all_input_nodes:
                readers[operand] -= 1
                if not readers[operand]:
                    del values[operand]
        outputs = map_arg(self.draft.output.args[0], values.__getitem__)
        return list(tree_map_only(Tensor, lambda t: t.detach().clone(), tuple(outputs)))  # type: ignore[arg-type]


def data_operands(node: Node) -> list[Node]:
    """The operands whose values, not just shapes, the node reads."""
    place = _SHAPE_ONLY.get(family_of(node.target)) if node.op == "call_function" else None
    if place is None or not is_static(node.meta.get("val")):
        return node.all_input_nodes
    return [a for i, a in enumerate(node.args) if i != place and isinstance(a, Node)]


def constants(draft: Draft) -> set[Node]:
    """The nodes whose values do not depend on the inputs."""
    written = written_placeholders(draft)
    found = {n for n, v in draft.stored.items() if isinstance(v, Tensor) and n not in written}
    for node in draft.calls:
        value = node.meta.get("val")
        if all(operand in found for operand in data_operands(node)) and tensors_in(value):
            overload = overload_of(node.target)
            if is_static(value) and not (overload and is_random(node)):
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
    known = draft.analysis(_known_values)
    pending = [node]
    while pending:
        current = pending[-1]
        if current in draft.stored:
            if draft.stored[current].is_meta:
                raise NoValues("the weights are on the meta device")
            known[current] = draft.stored[current].detach()
        elif current not in known:
            if missing := [a for a in data_operands(current) if a not in known]:
                pending += missing
                continue
            operands = {
                a: known[a] if a in known else _blank(a.meta["val"])
                for a in current.all_input_nodes
            }
            known[current] = compute(current, operands)
        pending.pop()
    return known[node]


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
    samples, wanted = draft.subject.samples, set(nodes)
    if not samples:
        raise NoValues("there are no example inputs")
    if any(tensor.is_meta for tensor in tensors_in([samples, list(draft.stored.values())])):
        raise NoValues("the model is on the meta device")
    seen: dict[Node, Tensor] = {}

    def record(node: Node, value: Any) -> Any:
        if node in wanted and isinstance(value, Tensor) and node not in draft.stored:
            values = thinned(value)
            seen[node] = thinned(torch.cat([seen[node], values])) if node in seen else values
        return value

    run = Runner(draft, record)
    try:
        for sample in samples:
            run(sample)
    except Exception as error:
        raise NoValues(f"the model does not run on its inputs ({summarize(error)})") from error
    return seen


def thinned(tensor: Tensor, count: int = 2048) -> Tensor:
    """About `count` of a tensor's values as a flat float tensor, with its finite extremes."""
    if tensor.is_complex():
        tensor = tensor.abs()
    flat = tensor.detach().flatten().float()
    if len(flat) <= count:
        return flat.clone()
    return torch.cat([flat[:: len(flat) // count | 1], torch.tensor(finite_range(flat))])


def finite_range(tensor: Tensor) -> tuple[float, float]:
    if not tensor.numel():
        return 0.0, 0.0
    values = tensor.detach().float()
    low, high = values.aminmax()
    if not (low.isfinite() and high.isfinite()):
        low, high = values.nan_to_num(0.0, 0.0, 0.0).aminmax()
    return low.item(), high.item()
