"""Vulkan, for a phone's GPU."""

import contextlib
from typing import Any

from torch.export import ExportedProgram

from fxmend.diagnostics import Target
from fxmend.lowering.backends.backend import Backend
from fxmend.lowering.backends.shortcuts import patterns_on_demand
from fxmend.lowering.backends.vulkan.host import VulkanHost
from fxmend.lowering.toolchain.find import is_tested_executorch
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import arguments_of, aten, family_of
from fxmend.passes.rules.vulkan.newer import GridSampleMode, is_unfit_grid_sample


class Vulkan(Backend):
    executor = VulkanHost()
    schema = "backends/vulkan/serialization/schema.fbs"

    def prepare(self, draft: Draft) -> None:
        super().prepare(draft)
        for node in draft.operations:
            if node.target is aten.pow.Tensor_Tensor:
                Mark.CPU.set(node, "Vulkan has no power of a negative base")
            elif family_of(node.target) in GridSampleMode().ops and is_unfit_grid_sample(
                arguments_of(node)
            ):
                Mark.CPU.set(node, "the runtime may lack this way to sample a grid")

    def own_partitioners(self, target: Target) -> list[Any]:
        return list(map(_with_state_outside, super().own_partitioners(target)))

    def partitioners(self, target: Target) -> list[Any]:
        from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

        is_half = target.numbers.float_bits == 16
        return [VulkanPartitioner({"force_fp16": True} if is_half else None)]

    def lower(self, *arguments: Any) -> Any:
        with patterns_on_demand() if is_tested_executorch() else contextlib.nullcontext():
            return super().lower(*arguments)


def _with_state_outside(partitioner: Any) -> Any:
    """Inside the delegate a buffer is not always written back, and methods cannot share it."""
    partition = partitioner.partition

    def without_state(program: ExportedProgram) -> Any:
        result, signature = partition(program), program.graph_signature
        for node in program.graph.find_nodes(op="placeholder"):
            if signature.inputs_to_buffers.get(node.name) in signature.buffers_to_mutate.values():
                node.meta.pop("delegation_tag", None)
        return result

    partitioner.partition = without_state
    return partitioner


BACKEND = Vulkan()
