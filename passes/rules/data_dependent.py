"""Shapes and loops that depend on the data."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import QNN, Rule, Scope, Violation
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import compute, value_of
from fxmend.passes.graph.ops import Ops, aten, family_of, is_elementwise, is_kept_whole, ops
from fxmend.passes.graph.tensors import depends_on_data, example_shape, is_static, tensors_of
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rules.boxes import Suppression

_MOST_STEPS = 256
_BY_ROWS = ops("linear index index_select unsqueeze reshape view chunk split slice matmul mm")


def sized_by_data(draft: Draft) -> list[Node]:
    """The operations that make or read a tensor whose shape depends on the data."""
    return [
        node
        for node in draft.operations
        if any(depends_on_data(near.meta.get("val")) for near in (node, *node.all_input_nodes))
    ]


def _routed(x: Tensor, expert: Any) -> Tensor:
    (rows,) = torch.where(x[:, 0] > 0)
    return x.relu().index_add(0, rows, expert(x[rows]))


class RoutedRows(Rule):
    """The rows that a condition picks are worked on and added back, as by a mixture of experts.

    Their number depends on the data, which QNN refuses. The fix works on all rows and adds those
    that were picked, so each expert does the work of all tokens.
    """

    code: str = "DAT001"
    ops: Ops = ops("index_add")
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "works on all rows, and adds those that were picked"
    exact: bool = False
    witness = Witness(_routed, (6, 4), expert=lambda: torch.nn.Linear(4, 4))

    def check(self, call: Call) -> Violation | None:
        if not (region := _region_of(call)):
            return None
        effect = Effect.CRASH if any(map(is_kept_whole, region)) else Effect.CPU_FALLBACK
        return Violation("the number of rows that index_add gets depends on the data", effect)

    def rewrite(self, call: Call) -> Rewrite:
        region = _region_of(call)
        picker = call.producer("index").producer().node
        outside = list(
            dict.fromkeys(a for n in region for a in n.all_input_nodes if a not in region)
        )
        outside.remove(picker)
        steps = _Region(call["source"], picker, outside)
        return Rewrite(steps, call["input"], picker.args[0], call.alpha, outside)


def _region_of(call: Call) -> list[Node]:
    """The nodes between `where(condition)` and the sum, if each works on its rows one by one."""
    index = call["index"]
    picker = index.args[0] if index.target is operator.getitem and index.args[1] == 0 else None
    if (
        call.dim
        or picker is None
        or picker.target not in (aten.where.default, aten.nonzero_numpy.default)
    ):
        return []
    condition = picker.args[0].meta["val"]
    if not is_static(condition) or len(condition) != len(call.input):
        return []
    region, count = [call["source"]], str(call.index.shape[0])
    for node in region:
        op = family_of(node.target)
        is_rowwise = op in _BY_ROWS or is_elementwise(node) or node.target is operator.getitem
        if not is_rowwise or any(str(t.shape[0]) != count for t in tensors_of(node)):
            return []
        operands = [a for a in node.all_input_nodes if a is not picker and a not in region]
        region += [a for a in operands if depends_on_data(a.meta.get("val"))]
    return region if all(tensors_of(node) for node in region) else []


class _Region:
    def __init__(self, last: Node, picker: Node, outside: list[Node]) -> None:
        self.last, self.picker, self.outside = last, picker, outside

    def __call__(self, x: Tensor, condition: Tensor, alpha: float, operands: list[Any]) -> Tensor:
        places = torch.meshgrid(*map(torch.arange, condition.shape), indexing="ij")
        known = dict(zip(self.outside, operands, strict=True))
        known[self.picker] = [axis.reshape(-1) for axis in places]
        rows = value_of(self.last, known, compute, lambda node: node.all_input_nodes)
        rows = torch.where(condition.reshape(-1, *[1] * (rows.dim() - 1)).bool(), rows, 0.0)
        added = rows.reshape(len(x), -1, *x.shape[1:]).sum(1) if condition.dim() > 1 else rows
        return x + (added if alpha == 1 else added * alpha)


class ShapeFromData(Rule):
    """QNN refuses a tensor whose shape depends on the data, as after `nonzero` or a boolean index.

    `fxmend lower` runs that region on the CPU, and delegates the rest.
    """

    code: str = "DAT002"
    effect: Effect = Effect.CPU_FALLBACK
    scope: Scope = QNN
    help: str = "Keep the shape fixed with torch.where or topk, or accept the CPU."
    witness = Witness(lambda x: x.masked_select(x > 0), (3, 4))

    def check(self, call: Call) -> Violation | None:
        if call.node is not call.analysis(_worst_sized_by_data):
            return None
        effect = Effect.CRASH if is_kept_whole(call.node) else None
        return Violation(f"{call.name} has a shape that depends on the data", effect)


def _worst_sized_by_data(draft: Draft) -> Node | None:
    shown = (n for n in draft.analysis(sized_by_data) if tensors_of(n) and n.users)
    calls = (n for n in shown if n.target is not operator.getitem)
    return max(calls, key=is_kept_whole, default=None)


class IndicesByColumn(Rule):
    """torch traces `nonzero` as stored by columns, and ExecuTorch's kernel writes it by rows.

    The indices come out mixed, or a kernel that reads them stops at "different dim orders".
    """

    code: str = "DAT004"
    ops: Ops = ops("nonzero nonzero_numpy argwhere where")
    effect: Effect = Effect.WRONG_RESULT
    handled_by: Feature | None = Feature.NONZERO_BY_ROWS
    help: str = "Use `fxmend lower`, which traces it by rows."
    witness = Witness(lambda x: x.relu().nonzero(), (3, 4), target="portable")

    def check(self, call: Call) -> Violation | None:
        if not depends_on_data(call.result) or len(call.node.args) > 1:
            return None
        message = f"the indices of {call.name} are traced in another order than they are written"
        if not isinstance(call.result, Tensor):
            return Violation(message, Effect.CRASH)
        return Violation(message) if call.input.dim() > 1 else None


def _refined(x: Tensor) -> Tensor:
    return torch.while_loop(
        lambda n, _: n < 3, lambda n, y: (n + 1, y.tanh()), (torch.tensor(0), x)
    )[1]


class WhileLoop(Rule):
    """ExecuTorch cannot emit `while_loop`.

    One that counts to a fixed number of at most 256 is written out. The fix gives the same values,
    and is not compared with the loop on made-up operands.
    """

    code: str = "DAT003"
    effect: Effect = Effect.CRASH
    remedy: str = "writes its steps out"
    exact: bool = False
    help: str = "Count to a fixed number and mask the later steps, or loop in the app."
    witness = Witness(_refined, (2, 4))

    def check(self, call: Call) -> Violation | None:
        is_loop = call.node.target is torch.ops.higher_order.while_loop
        return Violation("ExecuTorch has no while_loop") if is_loop else None

    def rewrite(self, call: Call) -> Rewrite:
        arguments: Any = call.node.args
        condition, body = map(call.draft.attribute, arguments[:2])
        carried, fixed = list(arguments[2]), list(arguments[3])
        operands = [call.at(a) if isinstance(a, Node) else a for a in (*carried, *fixed)]
        known = {at for at, a in enumerate(operands) if not isinstance(a, Call) or a.is_constant}
        results: Any = body.graph.output_node().args[0]
        while lost := {
            at for at in known if at < len(carried) and _reads(body, results[at]) - known
        }:
            known -= lost
        if _reads(condition, condition.graph.output_node()) - known:
            raise Declined("its number of steps depends on the data")
        values = list(map(_any_value, operands))
        for steps in range(_MOST_STEPS + 1):
            if not all(map(bool, tree_leaves(condition(*values)))):
                return Rewrite(_unrolled, body, steps, carried, fixed)
            values[: len(carried)] = body(*values)
        raise Declined(f"it has more than {_MOST_STEPS} steps")


def _any_value(operand: Any) -> Any:
    if not isinstance(operand, Call):
        return operand
    if operand.is_constant:
        return operand.constant()
    return torch.zeros(example_shape(operand.result), dtype=operand.result.dtype)


def _reads(module: GraphModule, result: Node) -> set[int]:
    """The places of the operands that a result depends on."""
    seen = [result]
    for node in seen:
        seen += [operand for operand in node.all_input_nodes if operand not in seen]
    return {at for at, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in seen}


def _unrolled(body: GraphModule, steps: int, carried: list[Any], fixed: list[Any]) -> Any:
    for _ in range(steps):
        carried = body(*carried, *fixed)
    return carried


def _decayed(x: Tensor) -> Any:
    return torch._higher_order_ops.scan(lambda h, row: ((h + row).tanh(), h * row), x[0] * 0, x)


class Scan(Rule):
    """QNN's passes fail on the body of a `scan`. The fix is for a fixed length of up to 256.

    As that of DAT003, it is not compared with the loop on made-up operands.
    """

    code: str = "DAT005"
    effect: Effect = Effect.CRASH
    scope: Scope = QNN
    remedy: str = "writes its steps out"
    exact: bool = False
    help: str = "Give it a fixed length, or loop in the app."
    witness = Witness(_decayed, (5, 4))

    def check(self, call: Call) -> Violation | None:
        is_scan = getattr(call.node.target, "__name__", "") == "scan"
        return Violation("QNN cannot lower a scan") if is_scan else None

    def rewrite(self, call: Call) -> Rewrite:
        arguments: Any = call.node.args
        body, carried, sequences, fixed = arguments[:4]
        steps = sequences[0].meta["val"].shape[0]
        if not isinstance(steps, int) or not 0 < steps <= _MOST_STEPS:
            raise Declined(f"it has {steps} steps")
        return Rewrite(
            _scanned, call.draft.attribute(body), *map(list, (carried, sequences, fixed))
        )


def _scanned(body: GraphModule, carried: list[Any], sequences: list[Any], fixed: list[Any]) -> Any:
    made = []
    for step in range(len(sequences[0])):
        results = list(body(*carried, *(sequence[step] for sequence in sequences), *fixed))
        carried = results[: len(carried)]
        made.append(results[len(carried) :])
    return [*carried, *(torch.stack(each) for each in zip(*made, strict=True))]


class DataDependent(RuleSet):
    preconditions: tuple[Rule, ...] = (
        RoutedRows(),
        Suppression(),
        ShapeFromData(),
        WhileLoop(),
        Scan(),
        IndicesByColumn(),
    )
