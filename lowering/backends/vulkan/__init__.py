"""Vulkan, for a phone's GPU."""

from typing import Any

from fxmend.diagnostics import Target
from fxmend.lowering.backends.backend import Backend
from fxmend.lowering.backends.vulkan.host import VulkanHost


class Vulkan(Backend):
    executor = VulkanHost()
    schema = "backends/vulkan/serialization/schema.fbs"

    def partitioners(self, target: Target) -> list[Any]:
        from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

        is_half = target.numbers.float_bits == 16
        return [VulkanPartitioner({"force_fp16": True} if is_half else None)]


BACKEND = Vulkan()
