"""Lower to Qualcomm's HTP."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch.export import ExportedProgram

from fxmend.diagnostics import Target
from fxmend.lowering.backends.backend import LoweringOptions, PassLog
from fxmend.lowering.toolchain.compat.partitioners import honouring_pins
from fxmend.lowering.toolchain.compat.probes import patched
from fxmend.lowering.worker.wire import input_values
from fxmend.partition.contexts import WEIGHTS_OF_CONTEXT
from fxmend.passes.checking.toolchain import Feature

_MODULE = inspect.signature(qnn.to_edge_transform_and_lower_to_qnn).parameters["module"]
TAKES_PROGRAMS = "ExportedProgram" in str(_MODULE.annotation)
"""Before 1.6 the call takes only modules, and exports them again, which loses the marks."""

with contextlib.suppress(AttributeError):
    # This asks a subprocess for the processor's maker, once. The server pays, and no worker does.
    qnn.disable_mkldnn_on_amd()


def lower(
    programs: dict[str, ExportedProgram], target: Target, options: LoweringOptions
) -> tuple[Any, PassLog]:
    htp = qnn.generate_htp_compiler_spec(
        not target.quantized, use_weight_sharing=options.share_weights
    )
    specs = options.compiler_specs or qnn.generate_qnn_executorch_compiler_spec(
        QcomChipset[target.soc], htp, dump_intermediate_outputs=options.dumps_tensors
    )
    toolchain, log, ends = options.toolchain, PassLog(), options.ends.get(next(iter(programs)))
    limit, inside = options.max_context_bytes or WEIGHTS_OF_CONTEXT, options.state_inside
    # Fewer traces suffice only beside fxmend's own Edge passes.
    shortcuts = [Feature.FEWER_TRACES] if toolchain.has(Feature.EDGE_PASSES) else []
    with (
        patched(toolchain, Feature.PARTITIONER, state_inside=inside, context_bytes=limit),
        patched(toolchain, Feature.EDGE_PASSES, chain=toolchain, target=target, log=log, ends=ends),
        patched(toolchain, Feature.SUPPORT_CHECK, Feature.PAGED_OUT_WEIGHTS, *shortcuts),
    ):
        # Inside the delegate a buffer has no first value, so only those prepared for that go in.
        edge = _to_qnn(programs, specs, skip_mutable_buffer=not toolchain.is_stock)
    if options.xnnpack_fallback:
        edge = edge.to_backend(honouring_pins(XnnpackPartitioner()))
    return edge, log


def _to_qnn(programs: dict[str, ExportedProgram], specs: Any, **options: Any) -> Any:
    if TAKES_PROGRAMS:
        return qnn.to_edge_transform_and_lower_to_qnn(programs, None, specs, **options)
    modules = {name: program.module(check_guards=False) for name, program in programs.items()}
    inputs = {name: tuple(map(_zeros, input_values(each))) for name, each in programs.items()}
    return qnn.to_edge_transform_and_lower_to_qnn(
        modules, inputs, dict.fromkeys(programs, specs), **options
    )


def _zeros(fake: Any) -> Any:
    return torch.zeros(fake.shape, dtype=fake.dtype) if torch.is_tensor(fake) else fake
