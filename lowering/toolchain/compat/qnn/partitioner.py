"""Make QNN's partitioner honour pins, keep state where fxmend chose, and split large contexts."""

from __future__ import annotations

from typing import Any
from unittest import mock

from executorch.backends.qualcomm.utils import utils as qnn
from torch.export import ExportedProgram

from fxmend.lowering.toolchain.compat.partitioners import honouring_pins, with_state_outside
from fxmend.partition.contexts import within_limit


def own_partitioner(state_inside: tuple[str, ...], context_bytes: int) -> Any:
    """While open, `to_edge_transform_and_lower_to_qnn` makes such partitioners."""
    stock = qnn.QnnPartitioner

    def make(*args: Any, **kwargs: Any) -> Any:
        partitioner = with_state_outside(honouring_pins(stock(*args, **kwargs)), state_inside)
        generate = partitioner.generate_partitions

        def generate_within_limit(program: ExportedProgram) -> Any:
            return within_limit(generate(program), program, context_bytes)

        partitioner.generate_partitions = generate_within_limit
        return partitioner

    return mock.patch.object(qnn, "QnnPartitioner", make)
