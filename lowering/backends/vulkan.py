"""Vulkan, for a phone's GPU."""

from typing import Any

from fxmend.lowering.backends.backend import Backend
from fxmend.lowering.worker.host import Host


class Vulkan(Backend):
    executor = Host(why_not="ExecuTorch's wheel has no Vulkan runtime")
    schema = "backends/vulkan/serialization/schema.fbs"

    def partitioners(self) -> list[Any]:
        from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

        return [VulkanPartitioner()]


BACKEND = Vulkan()
