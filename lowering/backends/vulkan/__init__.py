"""Vulkan, for a phone's GPU."""

import contextlib
from typing import Any

from fxmend.diagnostics import Target
from fxmend.lowering.backends.backend import Backend
from fxmend.lowering.backends.shortcuts import patterns_on_demand
from fxmend.lowering.backends.vulkan.host import VulkanHost
from fxmend.lowering.toolchain.find import is_tested_executorch


class Vulkan(Backend):
    executor = VulkanHost()
    schema = "backends/vulkan/serialization/schema.fbs"

    def partitioners(self, target: Target) -> list[Any]:
        from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

        is_half = target.numbers.float_bits == 16
        return [VulkanPartitioner({"force_fp16": True} if is_half else None)]

    def lower(self, *arguments: Any) -> Any:
        with patterns_on_demand() if is_tested_executorch() else contextlib.nullcontext():
            return super().lower(*arguments)


BACKEND = Vulkan()
