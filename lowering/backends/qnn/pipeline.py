"""Quantize for, and lower to, Qualcomm's HTP."""

from __future__ import annotations

import contextlib
import functools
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
from fxmend.lowering.backends.qnn.contexts import WEIGHTS_OF_CONTEXT, within_limit
from fxmend.lowering.backends.qnn.refusals import recording_refusals
from fxmend.lowering.backends.shortcuts import fewer_traces
from fxmend.lowering.toolchain.find import is_tested_executorch
from fxmend.lowering.worker.wire import input_values

if is_tested_executorch():
    from executorch.backends.qualcomm.utils.qnn_sdk_setup import disable_mkldnn_on_amd

    # This asks a subprocess for the processor's maker, once. The server pays, and no worker does.
    disable_mkldnn_on_amd()


def lower(
    programs: dict[str, ExportedProgram], target: Target, options: LoweringOptions
) -> tuple[Any, Trace]:
    htp = qnn.generate_htp_compiler_spec(
        not target.quantized, use_weight_sharing=options.share_weights
    )
    specs = options.compiler_specs or qnn.generate_qnn_executorch_compiler_spec(
        QcomChipset[target.soc], htp, dump_intermediate_outputs=options.dumps_tensors
    )
    if options.stock:
        return _to_qnn(programs, specs), Trace()
    trace = Trace()
    with contextlib.ExitStack() as stack:
        stack.enter_context(recording_refusals())
        stack.enter_context(
            mock.patch.object(qnn, "QnnPartitioner", functools.partial(_partitioner, options))
        )
        if is_tested_executorch():
            from fxmend.lowering.backends.qnn.manager import own_passes, weights_paged_out

            stack.enter_context(own_passes(trace, options.ends.get(next(iter(programs)))))
            stack.enter_context(fewer_traces())
            stack.enter_context(weights_paged_out())
        # Inside the delegate a buffer has no first value, so only those prepared for that go in.
        edge = _to_qnn(programs, specs, skip_mutable_buffer=True)
    if options.xnnpack_fallback:
        edge = edge.to_backend(honouring_pins(XnnpackPartitioner()))
    return edge, trace


def _to_qnn(programs: dict[str, ExportedProgram], specs: Any, **options: Any) -> Any:
    if is_tested_executorch():
        return qnn.to_edge_transform_and_lower_to_qnn(programs, None, specs, **options)
    # Before 1.6 the call takes only modules, and exports them again.
    modules = {name: program.module(check_guards=False) for name, program in programs.items()}
    inputs = {name: tuple(map(_zeros, input_values(each))) for name, each in programs.items()}
    return qnn.to_edge_transform_and_lower_to_qnn(
        modules, inputs, dict.fromkeys(programs, specs), **options
    )


def _zeros(fake: Any) -> Any:
    return torch.zeros(fake.shape, dtype=fake.dtype) if torch.is_tensor(fake) else fake


def _partitioner(options: LoweringOptions, *args: Any, **kwargs: Any) -> Any:
    partitioner = honouring_pins(QnnPartitioner(*args, **kwargs))
    partition, generate = partitioner.partition, partitioner.generate_partitions
    limit = options.max_context_bytes or WEIGHTS_OF_CONTEXT
    partitioner.generate_partitions = lambda each: within_limit(generate(each), each, limit)

    def with_buffers(program: ExportedProgram) -> Any:
        result, signature = partition(program), program.graph_signature
        nodes = {node.name: node for node in program.graph.nodes}
        buffers = {target: nodes[name] for name, target in signature.inputs_to_buffers.items()}
        for name, target in signature.buffers_to_mutate.items():
            # The partitioner takes a buffer that nothing reads for a weight that it has used up.
            buffers[target].meta.pop("delegation_tag", None)
            if target in options.state_inside:
                tags = {n.meta.get("delegation_tag") for n in (nodes[name], *buffers[target].users)}
                if len(tags) == 1 and None not in tags:
                    buffers[target].meta["delegation_tag"] = tags.pop()
        return result

    partitioner.partition = with_buffers
    return partitioner
