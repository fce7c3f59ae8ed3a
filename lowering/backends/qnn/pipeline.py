"""Quantize for, and lower to, Qualcomm's HTP."""

from __future__ import annotations

import contextlib
from typing import Any
from unittest import mock

import torch
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch.export import ExportedProgram

from fxmend.diagnostics import Target
from fxmend.lowering.backends.backend import LoweringOptions, Trace
from fxmend.lowering.backends.pinning import honouring_pins
from fxmend.lowering.backends.qnn.refusals import recording_refusals
from fxmend.lowering.backends.shortcuts import fewer_traces
from fxmend.lowering.toolchain.find import is_tested_executorch

if is_tested_executorch():
    from executorch.backends.qualcomm.utils.qnn_sdk_setup import disable_mkldnn_on_amd

    # This asks a subprocess for the processor's maker, once. The server pays, and no worker does.
    disable_mkldnn_on_amd()


def lower(
    method: str, program: ExportedProgram, target: Target, options: LoweringOptions
) -> tuple[Any, Trace]:
    specs = options.compiler_specs or qnn.generate_qnn_executorch_compiler_spec(
        QcomChipset[target.soc], qnn.generate_htp_compiler_spec(use_fp16=not target.quantized)
    )
    if options.stock:
        return _to_qnn(method, program, specs), Trace()
    trace = Trace()
    with contextlib.ExitStack() as stack:
        stack.enter_context(recording_refusals())
        stack.enter_context(mock.patch.object(qnn, "QnnPartitioner", _partitioner))
        if is_tested_executorch():
            from fxmend.lowering.backends.qnn.manager import own_passes

            stack.enter_context(own_passes(trace, options.ends.get(method)))
            stack.enter_context(fewer_traces())
        # Inside the delegate a mutated buffer has no initial value, so it stays outside.
        edge = _to_qnn(method, program, specs, skip_mutable_buffer=True)
    if options.xnnpack_fallback:
        edge = edge.to_backend(honouring_pins(XnnpackPartitioner()))
    return edge, trace


def _to_qnn(method: str, program: ExportedProgram, specs: Any, **options: Any) -> Any:
    if is_tested_executorch():
        return qnn.to_edge_transform_and_lower_to_qnn({method: program}, None, specs, **options)
    # Before 1.6 the call takes only a module, and exports it again.
    nodes = program.graph.find_nodes(op="placeholder")
    values = [n.meta["val"] for n in nodes if n.name in program.graph_signature.user_inputs]
    inputs = tuple(torch.zeros(v.shape, dtype=v.dtype) if torch.is_tensor(v) else v for v in values)
    module = program.module(check_guards=False)
    return qnn.to_edge_transform_and_lower_to_qnn(
        {method: module}, {method: inputs}, {method: specs}, **options
    )


def _partitioner(*args: Any, **kwargs: Any) -> Any:
    return honouring_pins(QnnPartitioner(*args, **kwargs))
