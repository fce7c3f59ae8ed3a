"""Write a fold plan as the encodings and conversions that QNN's builders read."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from executorch.backends.qualcomm import _passes as stock
from executorch.backends.qualcomm._passes.utils import get_quant_attrs
from executorch.backends.qualcomm.builders.utils import is_parameter
from executorch.backends.qualcomm.utils.constants import (
    QCOM_BYPASS_NODE,
    QCOM_QUANT_ATTRS,
    QCOM_REQUANTIZE,
)
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass, PassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from fxmend.diagnostics.report import PassRecord
from fxmend.lowering.toolchain.compat.partitioners import lookalike_of
from fxmend.passes.fold_qdq.plan import FoldPlan, apply_fold
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.qdq import Encoding, is_blockwise, is_dq, is_qdq, operand_of
from fxmend.passes.graph.tensors import is_float

_BOUNDARY = "fxmend_float_boundary"


class FoldAdapter(ExportPass):
    """Runs on the whole graph, and with `force_fold` on each partition.

    The first run keeps the weights' dequantize nodes, which an operator on the CPU needs.
    """

    plan: Callable[..., tuple[FoldPlan, PassRecord]]
    records: list[PassRecord]

    def __init__(self, edge_program: ExportedProgram, force_fold: bool = False) -> None:
        super().__init__()
        self.program, self.force_fold = edge_program, force_fold

    def call(self, module: GraphModule) -> Any:
        graph = module.graph
        plan, record = self.plan(graph, lambda node: is_parameter(node, self.program))
        if not self.force_fold:
            self.records.append(record)
        self._write_encodings(plan, {node.name: node for node in graph.nodes})
        nodes = apply_fold(graph, plan, self._requantization)
        for weight in (nodes[name] for name in plan.weights):
            if self.force_fold:
                weight.replace_all_uses_with(operand_of(weight))
            else:
                for node in (weight, *weight.all_input_nodes):
                    node.meta[QCOM_BYPASS_NODE] = True
        for node in list(graph.nodes):
            if self.force_fold and _BOUNDARY in node.meta:
                _make_explicit(node)
            elif not self.force_fold and Mark.FLOAT.of(node) and not is_qdq(node):
                _fence_float(node)
        graph.eliminate_dead_code()
        # Block-wise encodings, which the plan does not know, are left to the stock pass.
        if any(map(is_blockwise, graph.nodes)):
            return stock.FoldQDQ(self.program, self.force_fold).call(module)
        return PassResult(module, True)

    def _write_encodings(self, plan: FoldPlan, nodes: dict[str, Node]) -> None:
        # The plan makes requantizations explicit, where the stock passes keep them by node name.
        for node in nodes.values():
            node.meta.pop(QCOM_REQUANTIZE, None)
        # QNN has no float copy of a tensor beside a quantized one, so the widest encoding serves.
        widest: dict[Node, Node] = {}
        for name in (*plan.folded, *plan.requantizations):
            quantize = nodes[name]
            if not is_dq(quantize) and not is_dq(tensor := operand_of(quantize)):
                widest[tensor] = max(widest.get(tensor, quantize), quantize, key=_span)
        for tensor, quantize in widest.items():
            tensor.meta[QCOM_QUANT_ATTRS] = get_quant_attrs(self.program, quantize)
            if tensor.target is operator.getitem:
                operand_of(tensor).meta[QCOM_QUANT_ATTRS] = tensor.meta[QCOM_QUANT_ATTRS]

    def _requantization(self, tensor: Node, quantize: Node) -> Node:
        encoding = get_quant_attrs(self.program, quantize)
        if Encoding.of(quantize).is_plain and tensor.meta.get(QCOM_QUANT_ATTRS) == encoding:
            return tensor
        node = quantize.graph.call_function(ops.edge.aten._to_copy.default, (tensor,))
        node.meta = {**quantize.meta, "val": tensor.meta["val"], QCOM_QUANT_ATTRS: encoding}
        return node


def _fence_float(node: Node) -> None:
    """Convert at the edges of an operator that is kept in float, so that it sees no encoding."""
    for operand in node.all_input_nodes:
        if operand.meta.get(QCOM_QUANT_ATTRS) and is_float(operand) and not Mark.FLOAT.of(operand):
            with node.graph.inserting_before(node):
                node.replace_input_with(operand, _boundary(operand, None))
    encoding = node.meta.pop(QCOM_QUANT_ATTRS, None)
    readers = [user for user in node.users if not Mark.FLOAT.of(user) and user.op != "output"]
    if encoding and readers and is_float(node):
        with node.graph.inserting_after(node):
            quantized = _boundary(node, encoding)
        for reader in readers:
            reader.replace_input_with(node, quantized)


def _boundary(tensor: Node, encoding: dict[str, Any] | None) -> Node:
    """A copy, until the partition is made: a real q or dq would change the traced types."""
    node = tensor.graph.call_function(ops.edge.aten._to_copy.default, (tensor,))
    node.meta = {"val": tensor.meta["val"], QCOM_BYPASS_NODE: True, _BOUNDARY: True}
    if encoding:
        node.meta[QCOM_QUANT_ATTRS] = encoding
    return node


def _make_explicit(node: Node) -> None:
    family = ops.edge.quantized_decomposed
    if encoding := node.meta.get(QCOM_QUANT_ATTRS):
        node.target = family.quantize_per_tensor.default
        names = ("scale", "zero_point", "quant_min", "quant_max", "dtype")
        node.args = (node.args[0], *(encoding[name] for name in names))
    else:
        # Builders look through a dequantize node, but not through a lookalike.
        dequantize = family.dequantize_per_tensor.default
        node.target = lookalike_of(dequantize, dequantize.__name__)
    node.kwargs = {}


def _span(quantize: Node) -> tuple[float, int]:
    encoding = Encoding.of(quantize)
    low, high = encoding.range if encoding.is_plain else (0.0, 0.0)
    return float(f"{high - low:.2g}"), encoding.quant_max - encoding.quant_min
