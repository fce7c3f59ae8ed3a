"""Put fxmend's LayoutTransform, FoldQDQ and I64toI32 in the places of the stock ones."""

from __future__ import annotations

import functools
from typing import Any
from unittest import mock

from executorch.backends.qualcomm import _passes as stock
from executorch.backends.qualcomm._passes import qnn_pass_manager
from executorch.backends.qualcomm._passes.build_quant_io import BuildQuantIo
from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
from executorch.backends.qualcomm.utils.constants import QCOM_QUANTIZED_IO
from torch.export import ExportedProgram
from torch.fx import Graph
from torch.fx.passes.infra.pass_base import PassResult

from fxmend.diagnostics import Target
from fxmend.layout import LayoutTransform
from fxmend.layout.outputs import order_by_outputs
from fxmend.lowering.backends.backend import PassLog
from fxmend.lowering.backends.qnn.pipeline import TAKES_PROGRAMS
from fxmend.lowering.quantization.ends import Ends, dtype_of
from fxmend.lowering.toolchain.compat.partitioners import disguise_pinned, unmask
from fxmend.lowering.toolchain.compat.probes import PATCHES
from fxmend.lowering.toolchain.compat.qnn.fold import FoldAdapter
from fxmend.lowering.toolchain.compat.qnn.layout import BYTES_PERMUTED, LayoutAdapter
from fxmend.lowering.worker import blame
from fxmend.lowering.worker.shelf import page_out
from fxmend.lowering.worker.wire import inherit_marks
from fxmend.partition.survey import partition_key
from fxmend.passes import FoldQDQ
from fxmend.passes.checking.toolchain import Feature, Toolchain

__all__ = ["BuildQuantIo", "own_passes", "weights_paged_out"]
_HTP = QnnExecuTorchBackendType.kHtpBackend
if not TAKES_PROGRAMS:
    raise ImportError("to_edge_transform_and_lower_to_qnn takes no ExportedProgram")


def own_passes(chain: Toolchain, target: Target, log: PassLog, ends: Ends | None) -> Any:
    """While open, QNN lowers with the toolchain's passes, and `log` is filled in."""
    managers = qnn_pass_manager._get_backend_pass_manager_map()
    base: Any = managers[_HTP]

    def adapted(adapter: type, kind: type) -> type:
        planner = next(each for each in chain.edge_passes if isinstance(each, kind))
        plan = staticmethod(functools.partial(planner.planned, target=target))
        return type(adapter.__name__, (adapter,), {"plan": plan, "records": log.passes})

    replaced = {
        stock.LayoutTransform: adapted(LayoutAdapter, LayoutTransform),
        stock.FoldQDQ: adapted(FoldAdapter, FoldQDQ),
    }
    if chain.has(Feature.INT64_ON_CPU):
        replaced[stock.I64toI32] = PATCHES[Feature.INT64_ON_CPU].load()

    def own(a_pass: Any) -> Any:
        return replaced.get(a_pass, a_pass)

    class Manager(base):
        @classmethod
        def get_default_pass_activations(cls) -> list[Any]:
            return [(own(a_pass), on) for a_pass, on in super().get_default_pass_activations()]

        @classmethod
        def get_preprocess_passes(cls, *args: Any, **kwargs: Any) -> list[Any]:
            return list(map(own, super().get_preprocess_passes(*args, **kwargs)))

        @classmethod
        def get_passes_dependency_for_capture_program(cls) -> dict[Any, list[Any]]:
            order = super().get_passes_dependency_for_capture_program()
            return {own(later): list(map(own, earlier)) for later, earlier in order.items()}

        def transform_for_export_pipeline(self, program: ExportedProgram, **kwargs: Any) -> Any:
            before = list(program.graph.nodes)
            program = super().transform_for_export_pipeline(program, **kwargs)
            inherit_marks(program.graph, before)
            return program

        def get_to_edge_transform_passes(self, *args: Any, **kwargs: Any) -> list[Any]:
            passes = super().get_to_edge_transform_passes(*args, **kwargs)
            # I64toI32 narrows all integers, and must know these to give them int64 indices back.
            disguise = functools.partial(disguise_pinned, but=stock.I64toI32.I64_IN_OPS)
            tags = [_on_graph(functools.partial(_tag_codes, ends))] if ends else []
            return [_on_graph(disguise), *passes, _on_graph(unmask), *tags]

        def transform_for_preprocess_pipeline(self, program: ExportedProgram, **kwargs: Any) -> Any:
            key = partition_key(program.graph_module)
            blame.remember(program.graph)
            module = super().transform_for_preprocess_pipeline(program, **kwargs)
            order_by_outputs(module.graph, len(program.graph_signature.buffers_to_mutate))
            log.bytes_permuted[key] = module.meta[BYTES_PERMUTED]
            return module

    return mock.patch.dict(managers, {_HTP: Manager})


def weights_paged_out() -> Any:
    """While open, the weights leave memory once QNN has its own copy, before it compiles."""
    build = QnnBackend._build_op_wrappers

    def build_and_page_out(*arguments: Any) -> Any:
        operators = build(*arguments)
        page_out()
        return operators

    return mock.patch.object(QnnBackend, "_build_op_wrappers", build_and_page_out)


def _tag_codes(ends: Ends, graph: Graph) -> None:
    """The delegate then converts nothing at these inputs and outputs."""
    placeholders: Any = graph.find_nodes(op="placeholder")
    outputs: Any = graph.output_node().args[0]
    for nodes, encodings in (
        (placeholders[-ends.arguments :], ends.inputs),
        (outputs, ends.outputs),
    ):
        for place, encoding in encodings.items():
            nodes[place].meta[QCOM_QUANTIZED_IO] = dtype_of(encoding)


def _on_graph(change: Any) -> Any:
    def run(module: Any) -> PassResult:
        change(module.graph)
        return PassResult(module, True)

    return run
