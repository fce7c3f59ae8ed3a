"""XNNPACK, Vulkan and the portable kernels: the backends that need only a partitioner."""

from __future__ import annotations

from typing import Any

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram

from fxmend.diagnostics import Target
from fxmend.lowering.backends import LoweringOptions
from fxmend.lowering.pinning import honouring_pins


def quantizer(target: Target, stock: bool) -> Any:
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    return xnnpack_quantizer.XNNPACKQuantizer().set_global(config)


def lower(
    method: str, program: ExportedProgram, target: Target, options: LoweringOptions
) -> tuple[Any, dict[frozenset[str], int]]:
    partitioners = []
    if target.backend == "xnnpack":
        partitioners = [XnnpackPartitioner()]
    elif target.backend == "vulkan":
        from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

        partitioners = [VulkanPartitioner()]
    if options.stock:
        return to_edge_transform_and_lower({method: program}, partitioner=partitioners), {}
    partitioners = [honouring_pins(p) for p in partitioners]
    # The check refuses operators outside Core ATen even where the runtime has a kernel.
    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower({method: program}, None, partitioners, compile_config=config)
    return edge, {}
