"""Whether ExecuTorch's Python runtime executes Vulkan programs here, and on which device."""

from __future__ import annotations

import ctypes
import functools
import os

from fxmend.lowering.worker.client import Task, submit
from fxmend.lowering.worker.host import Host

_SECONDS = 120
_NO_RUNTIME = (
    "this ExecuTorch has no Vulkan runtime. Build ExecuTorch from source with"
    " EXECUTORCH_BUILD_VULKAN=ON, or name such a build's executor_runner as the device"
)
_NO_DEVICE = "Vulkan finds no device. Install a driver; Mesa's software one needs no GPU"
# VkPhysicalDeviceType, as ExecuTorch prefers them: discrete, integrated, virtual, other, CPU.
_PREFERRED = (2, 1, 3, 0, 4)


class VulkanHost(Host):
    @property
    def description(self) -> str:
        return f"Vulkan on this machine's {_device()}, not on a device"

    @property
    def why_not(self) -> str | None:
        return _NO_RUNTIME if _device() is None else None if _device() else _NO_DEVICE


@functools.cache
def _device() -> str | None:
    return submit(Task("execute", _find_device), _SECONDS)


def _find_device() -> str | None:
    """Name the device that ExecuTorch takes: empty for none, and None without a runtime."""
    from executorch.runtime import Runtime

    if "VulkanBackend" not in Runtime.get().backend_registry.registered_backend_names:
        return None
    try:
        devices = _devices(ctypes.CDLL("libvulkan.so.1"))
    except OSError:
        return ""
    by_index = {str(index): device for index, device in enumerate(devices)}
    best = min(devices, key=lambda device: _PREFERRED.index(device.kind), default=None)
    chosen = by_index.get(os.environ.get("ETVK_DEVICE_INDEX", ""), best)
    return chosen.name.decode(errors="replace") if chosen else ""


class _Properties(ctypes.Structure):
    """VkPhysicalDeviceProperties."""

    _fields_ = (
        ("versions_and_ids", ctypes.c_uint32 * 4),
        ("kind", ctypes.c_uint32),
        ("name", ctypes.c_char * 256),
        ("limits", ctypes.c_uint64 * 128),
    )


def _devices(vulkan: ctypes.CDLL) -> list[_Properties]:
    # A VkInstanceCreateInfo that holds only its type.
    request, instance = (ctypes.c_uint32 * 16)(1), ctypes.c_void_p()
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    handles, count = (ctypes.c_void_p * 16)(), ctypes.c_uint32(16)
    failed = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0
    devices = [] if failed else [_Properties() for _ in range(count.value)]
    for handle, device in zip(handles, devices, strict=False):
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), ctypes.byref(device))
    vulkan.vkDestroyInstance(instance, None)
    return devices
