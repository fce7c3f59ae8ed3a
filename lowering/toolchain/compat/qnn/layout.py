"""Write a layout plan as the metadata and permutes that QNN's builders read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from executorch.backends.qualcomm.builders.utils import (
    get_parameter,
    is_mutable_buffer_input,
    is_parameter,
)
from executorch.backends.qualcomm.utils.constants import (
    QCOM_AXIS_ORDER,
    QCOM_INSERTED_PERMUTE,
    QCOM_QUANT_ATTRS,
)
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass, PassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from fxmend.diagnostics.report import PassRecord
from fxmend.layout.demands import (
    Demand,
    channels_last_order,
    demand_of,
    has_layout,
    laid_out_operands,
    pytorch_order,
)
from fxmend.layout.plan import LayoutPlan, Permute
from fxmend.passes.graph.tensors import rank_of

BYTES_PERMUTED = "fxmend_bytes_permuted"


class LayoutAdapter(ExportPass):
    """Runs on the whole graph before partitioning, and with `insert_permute` on each partition."""

    plan: Callable[..., tuple[LayoutPlan, PassRecord]]
    records: list[PassRecord]

    def __init__(self, edge_program: ExportedProgram, insert_permute: bool = False) -> None:
        super().__init__()
        self.program, self.insert_permute = edge_program, insert_permute

    def call(self, module: GraphModule) -> Any:
        if self.insert_permute:
            self._lay_out(module)
            return PassResult(module, True)
        # Earlier passes leave wrong shapes behind, and count on this one to trace the graph again.
        module = super().call(module).graph_module
        # Support depends on the layout only where a node has no choice of it.
        for node in module.graph.nodes:
            _tag(node, demand_of(node) is Demand.CHANNELS_LAST)
        return PassResult(module, True)

    def _is_constant(self, node: Node) -> bool:
        return is_parameter(node, self.program) and not is_mutable_buffer_input(node, self.program)

    def _lay_out(self, module: GraphModule) -> None:
        plan, record = self.plan(module.graph, self._is_constant)
        self.records.append(record)
        nodes = {node.name: node for node in module.graph.nodes}
        for node in nodes.values():
            _tag(node, node.name in plan.channels_last)
        for permute in plan.permutes:
            _insert(module, permute, nodes)
        for node in nodes.values():
            if has_layout(node) and len(node.users) > 1 and self._is_constant(node):
                self._copy_for_channels_last(module, node)
        module.meta[BYTES_PERMUTED] = plan.bytes_permuted

    def _copy_for_channels_last(self, module: GraphModule, constant: Node) -> None:
        """A builder lays a constant out for its first reader, and hands that to the others."""
        readers = [
            user
            for user in constant.users
            if QCOM_AXIS_ORDER in user.meta and constant in laid_out_operands(user)
        ]
        if 0 < len(readers) < len(constant.users):
            name = f"{constant.name}_channels_last"
            module.register_buffer(name, get_parameter(constant, self.program).detach())
            with module.graph.inserting_before(min(readers)):
                copy = module.graph.get_attr(name)
            copy.meta = dict(constant.meta)
            for reader in readers:
                reader.replace_input_with(constant, copy)


def _tag(node: Node, channels_last: bool) -> None:
    node.meta.pop(QCOM_AXIS_ORDER, None)
    if channels_last:
        node.meta[QCOM_AXIS_ORDER] = channels_last_order(rank_of(node))


def _insert(module: GraphModule, permute: Permute, nodes: dict[str, Node]) -> None:
    tensor, readers = nodes[permute.tensor], [nodes[name] for name in permute.readers]
    order = (channels_last_order if permute.to_channels_last else pytorch_order)(rank_of(tensor))
    with module.graph.inserting_before(readers[0]):
        node = module.graph.call_function(ops.edge.aten.permute_copy.default, (tensor, order))
    # Values stay in PyTorch's layout: the builders permute them by the tags.
    node.meta = {
        "val": tensor.meta["val"],
        QCOM_QUANT_ATTRS: tensor.meta.get(QCOM_QUANT_ATTRS),
        QCOM_INSERTED_PERMUTE: True,
    }
    for reader in readers:
        reader.replace_input_with(tensor, node)
