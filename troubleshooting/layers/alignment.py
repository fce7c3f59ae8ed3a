"""Find, for each tensor of the model, the program's.

The model is run node by node on the program's own tensors, so a node that is right has a near match
in the program whatever went wrong before it. A node with none was fused away, or is wrong. It is
wrong if some tensor of the program, put in its place, makes the nodes after it match again.
"""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics.capabilities import Precision
from fxmend.diagnostics.report import Layer
from fxmend.lowering.verification.policy import floors_of
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import compute, constants
from fxmend.passes.graph.ops import aten, op_name
from fxmend.passes.graph.qdq import is_qdq
from fxmend.passes.graph.source import source_of
from fxmend.passes.graph.tensors import is_float_tensor
from fxmend.runtime.compare import sqnr
from fxmend.troubleshooting.layers.dump import Inside
from fxmend.troubleshooting.layers.pool import DumpedTensor, Pool

_LOOKAHEAD, _TRIED, _CLEARLY_DB = 24, 6, 6.0


def values_of_call(draft: Draft, given: Mapping[Node, Any]) -> dict[Node, Any]:
    """Every value of the model, from those of its placeholders."""
    values = dict(given)
    for node in draft.graph.nodes:
        if node.op in ("get_attr", "call_function"):
            values[node] = draft.attribute(node) if node.op == "get_attr" else _step(node, values)
    return values


def aligned(
    draft: Draft, model: dict[Node, Any], inside: Inside, numbers: Precision
) -> list[Layer]:
    """`model` holds the model's own values, and `numbers` says how near a right node comes."""
    return _Alignment(draft, model, inside, numbers).layers()


class _Alignment:
    def __init__(
        self, draft: Draft, model: dict[Node, Any], inside: Inside, numbers: Precision
    ) -> None:
        self.model, self.values, self.pool = model, dict(model), Pool(inside.tensors)
        self.good, self.least, _ = floors_of(numbers)
        self.nodes = [node for node in draft.operations if node not in draft.analysis(constants)]
        outputs: Any = draft.output.args[0]
        self.outputs = dict(zip(outputs[::-1], inside.results[::-1], strict=False))
        self.used: set[int] = set()
        self.own_db: dict[Node, float] = {}
        self.suspects: dict[Node, DumpedTensor] = {}
        """For nodes with no match, the tensor that the program made next."""

    def layers(self) -> list[Layer]:
        for place, node in enumerate(self.nodes):
            value = self.values[node] = _step(node, self.values)
            if isinstance(result := self.outputs.get(node), Tensor):
                self._take(node, result if result.shape == value.shape else value * 0)
            elif _is_compared(node, value) and (match := self._match(place, value)):
                self.used.add(match.place)
                self.suspects.pop(node, None)
                self._take(node, match.like(value))
        for node in [node for node, db in self.own_db.items() if db < self.least]:
            self._blame_what_led_to(node)
        return [self._layer(node) for node in self.nodes if node in self.own_db]

    def _take(self, node: Node, tensor: Tensor) -> None:
        self.own_db[node] = sqnr(self.values[node], tensor)
        self.values[node] = tensor.to(self.values[node].dtype)

    def _match(self, place: int, value: Tensor) -> DumpedTensor | None:
        candidates = self.pool.candidates(value)
        best = max(candidates, key=lambda candidate: candidate.db, default=None)
        if best is None or best.db >= self.good:
            return best
        unused = [each for each in candidates if each.place not in self.used]
        if not unused or (without := self._ahead(place, value, None)) >= self.good:
            return None
        last = max(self.used, default=-1)
        tried = [each for each in unused if each.place > last][:_TRIED] or unused[-_TRIED:]
        self.suspects[self.nodes[place]] = tried[0]
        scores = [(self._ahead(place, c.like(value), c.place), c) for c in (best, *tried)]
        score, chosen = max(scores, key=lambda each: each[0])
        if score >= max(self.least, without + _CLEARLY_DB):
            return chosen
        return best if best.db >= self.least and best.place not in self.used else None

    def _ahead(self, place: int, value: Tensor, taken: int | None) -> float:
        """How well the program matches what follows from the node, if this is its value."""
        changed: MutableMapping[Node, Any] = {self.nodes[place]: value}
        values, follows, best = ChainMap(changed, self.values), set(changed), 0.0
        for node in self.nodes[place + 1 : place + 1 + _LOOKAHEAD]:
            try:
                values[node] = result = _step(node, values)
            except (RuntimeError, IndexError):  # an index that a wrong guess led to
                break
            if follows.isdisjoint(node.all_input_nodes):
                continue
            follows.add(node)
            if _is_compared(node, result) and not _only_moves(result, value):
                others = (c for c in self.pool.candidates(result) if c.place != taken)
                best = max([best, *(c.db for c in others if c.place not in self.used)])
            if best >= self.good:
                break
        return best

    def _blame_what_led_to(self, wrong: Node) -> None:
        """If the program made a tensor before `wrong` that nothing explains, blame that."""
        region, pending = set[Node](), [wrong]
        while pending:
            operands = set(pending.pop().all_input_nodes) - region - self.own_db.keys()
            region |= operands
            pending += operands
        for node, candidate in self.suspects.items():
            is_result = candidate.tensor.shape == self.values[wrong].shape and torch.equal(
                candidate.tensor, self.values[wrong]
            )
            if node in region and candidate.place not in self.used and not is_result:
                self._take(node, candidate.like(self.values[node]))
                self.own_db[node] = min(self.own_db[node], self.own_db.pop(wrong))
                return

    def _layer(self, node: Node) -> Layer:
        owner: Any = node.args[0] if node.target is operator.getitem else node
        return Layer(
            node=owner.name,
            op=op_name(owner),
            source=source_of(owner),
            db=sqnr(self.model[node], self.values[node]),
            own_db=self.own_db[node],
            departs=self.own_db[node] < self.least,
        )


def _step(node: Node, values: Mapping[Node, Any]) -> Any:
    """A write to a buffer is left out, so that a node can be computed again."""
    is_write = node.target is aten.copy_.default
    return values.get(node.args[1]) if is_write else compute(node, values)  # type: ignore[arg-type]


def _is_compared(node: Node, value: Any) -> bool:
    return is_float_tensor(value) and not is_qdq(node) and node.target is not aten.copy_.default


def _only_moves(result: Tensor, value: Tensor) -> bool:
    """The program's own reshape of any tensor would match."""
    return result.numel() == value.numel() and bool(result.abs().max() == value.abs().max())
