"""Execute the plans of LayoutTransform and FoldQDQ. A check says what is broken, or gives None."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from fxmend.diagnostics.errors import summarize
from fxmend.layout.demands import (
    Demand,
    channels_last_order,
    demand_of,
    has_layout,
    laid_out_operands,
)
from fxmend.layout.plan import LayoutPlan
from fxmend.passes.fold_qdq.plan import FoldPlan
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.ops import arguments_of, call_by_name
from fxmend.passes.graph.qdq import Encoding, is_dq, is_q, operand_of
from fxmend.runtime.compare import sqnr
from fxmend.testing.agreement import run


def layout_fault(plan: LayoutPlan, program: ExportedProgram, inputs: Sequence[Any]) -> str | None:
    """Each operand must arrive in its reader's layout, and each node be right in its own."""
    values = _values(Interpreter(program.graph_module, False), program, inputs)
    permutes = {(p.tensor, r): p.to_channels_last for p in plan.permutes for r in p.readers}
    constant = {node.name for node in Draft(capture(program)).analysis(constants)}
    for node in program.graph.nodes:
        is_last, needs_last = (
            node.name in plan.channels_last,
            demand_of(node) is Demand.CHANNELS_LAST,
        )
        if needs_last and not is_last:
            return f"{node.name} must be channels-last, and the plan leaves it in PyTorch's layout"
        for operand in laid_out_operands(node):
            made_last = operand.name in plan.channels_last
            arrives_last = permutes.get((operand.name, node.name), made_last)
            if operand.name not in constant and arrives_last != is_last:
                return f"{operand.name} reaches {node.name} in the wrong layout"
        if is_last and not needs_last and (fault := _fault_in_channels_last(node, values)):
            return f"the plan runs {node.name} channels-last, where it {fault}"
    return None


def _fault_in_channels_last(node: Node, values: dict[Node, Any]) -> str | None:
    if node.op != "call_function" or not has_layout(node):
        return "has no such layout"
    if node.target is operator.getitem:
        return None
    arguments = dict(torch.fx.map_arg(arguments_of(node), values.__getitem__))
    if "pad" in arguments or "padding" in arguments:
        return None  # PyTorch pads only the last axes.
    order = channels_last_order(tree_leaves(values[node])[0].dim())
    for name in arguments.keys() & {"dim", "dims"}:
        arguments[name] = tree_map_only(int, lambda a: order.index(a % len(order)), arguments[name])
    try:
        got = call_by_name(node.target, tree_map_only(Tensor, _channels_last, arguments))
    except (RuntimeError, IndexError) as error:
        return f"raises {summarize(error)}"
    pairs = zip(map(_channels_last, tree_leaves(values[node])), tree_leaves(got), strict=True)
    # A sum in another order differs by a rounding of its terms, however small it is itself.
    is_same = all(
        a.shape == b.shape and (sqnr(a, b) > 60 or torch.allclose(a, b, atol=1e-4))
        for a, b in pairs
    )
    return None if is_same else "computes something else"


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.permute(channels_last_order(tensor.dim())) if tensor.dim() > 2 else tensor


def folding_fault(plan: FoldPlan, program: ExportedProgram, inputs: Sequence[Any]) -> str | None:
    """With each tensor rounded to its encoding in place of the pairs, no bit may change."""
    wanted = _values(Interpreter(program.graph_module, False), program, inputs)
    try:
        got = _values(_Folded(program, plan), program, inputs)
    except Exception as error:
        return f"the folded graph does not run ({summarize(error)})"
    for node in program.graph.nodes:
        # What a tensor with an encoding holds is compared where it is read.
        reads = () if is_q(node) or is_dq(node) else node.all_input_nodes
        for operand in (each for each in reads if isinstance(wanted[each], Tensor)):
            want, have = wanted[operand], got[operand]
            is_used = node.users or node.op == "output"
            if is_used and (want.dtype != have.dtype or not want.allclose(have, 0, 0, True)):
                return f"after folding, {node.name} reads other values from {operand.name}"
    return None


class _Folded(Interpreter):
    def __init__(self, program: ExportedProgram, plan: FoldPlan) -> None:
        super().__init__(program.graph_module, garbage_collect_values=False)
        self.plan, self.nodes = plan, {node.name: node for node in self.graph.nodes}

    def run_node(self, n: Node) -> Any:
        if n.name in self.plan.folded:
            return self.env[self.nodes[self.plan.folded[n.name]]]
        if n.name in self.plan.requantizations:
            return self._rounded(self.env[operand_of(n)], self.plan.requantizations[n.name])
        value, encoding = super().run_node(n), self.plan.encodings.get(n.name)
        return self._rounded(value, encoding) if encoding else value

    def _rounded(self, tensor: Tensor, encoding: Encoding) -> Tensor:
        quantize, dequantize = encoding.operators
        arguments: Any = torch.fx.map_arg(encoding.arguments, self.env.__getitem__)
        return dequantize(quantize(tensor, *arguments), *arguments)


def _values(
    interpreter: Interpreter, program: ExportedProgram, inputs: Sequence[Any]
) -> dict[Node, Any]:
    held, given = {**program.state_dict, **program.constants}, iter(tree_leaves(inputs))
    specs = program.graph_signature.input_specs
    run(interpreter.run, [held[spec.target] if spec.target else next(given) for spec in specs])
    return interpreter.env
