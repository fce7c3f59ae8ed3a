"""XNNPACK, for a phone's CPU."""

from typing import Any

from fxmend.diagnostics import Target
from fxmend.lowering.backends.backend import Backend


class Xnnpack(Backend):
    schema = "backends/xnnpack/serialization/schema.fbs"

    def partitioners(self) -> list[Any]:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return [XnnpackPartitioner()]

    def quantizer(self, target: Target, stock: bool) -> Any:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

        config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
        return xnnpack.XNNPACKQuantizer().set_global(config)


BACKEND = Xnnpack()
