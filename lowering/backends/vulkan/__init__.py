"""Vulkan, for a phone's GPU."""

from typing import Any

from fxmend.diagnostics import Target
from fxmend.lowering.backends.backend import Backend, LoweringOptions
from fxmend.lowering.backends.vulkan.host import VulkanHost
from fxmend.lowering.toolchain.compat.partitioners import with_state_outside
from fxmend.lowering.toolchain.compat.probes import patched
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import arguments_of, aten, family_of
from fxmend.passes.rules.vulkan.newer import GridSampleMode, is_unfit_grid_sample


class VulkanBackend(Backend):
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
        return list(map(with_state_outside, super().own_partitioners(target)))

    def partitioners(self, target: Target) -> list[Any]:
        from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

        is_half = target.numbers.float_bits == 16
        return [VulkanPartitioner({"force_fp16": True} if is_half else None)]

    def lower(self, programs: Any, target: Target, options: LoweringOptions) -> Any:
        with patched(options.toolchain, Feature.PATTERNS_ON_DEMAND):
            return super().lower(programs, target, options)


BACKEND = VulkanBackend()
