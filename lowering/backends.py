"""What each backend's module provides, and the last step that they share."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any, Protocol

from torch.export import ExportedProgram

from fxmend.diagnostics import Target


@dataclass(frozen=True)
class LoweringOptions:
    stock: bool = False
    """Unmodified ExecuTorch: the baseline of tests, benchmarks and campaigns."""
    xnnpack_fallback: bool = False
    compiler_specs: Any = None


class Backend(Protocol):
    def quantizer(self, target: Target, stock: bool) -> Any: ...

    def lower(
        self, method: str, program: ExportedProgram, target: Target, options: LoweringOptions
    ) -> tuple[Any, dict[frozenset[str], int]]:
        """The `EdgeProgramManager`, and the bytes permuted in each partition."""


def backend_of(target: Target) -> Backend:
    """This imports ExecuTorch."""
    module: Any = importlib.import_module(
        "fxmend.lowering.qnn.pipeline" if target.backend == "qnn" else "fxmend.lowering.generic"
    )
    return module


def merged(edges: dict[str, Any]) -> Any:
    """One `EdgeProgramManager` of several. QNN cannot lower unlike methods together."""
    from executorch.exir import EdgeCompileConfig, EdgeProgramManager

    if len(edges) == 1:
        return next(iter(edges.values()))
    programs = {name: edge.exported_program(name) for name, edge in edges.items()}
    return EdgeProgramManager(programs, compile_config=EdgeCompileConfig(_check_ir_validity=False))


def to_bytes(edges: dict[str, Any], options: LoweringOptions) -> bytes:
    from executorch.exir import ExecutorchBackendConfig

    edge = merged(edges)
    for name in () if options.stock else edges:
        program = edge.exported_program(name)
        signature = program.graph_signature
        mutated = set(signature.buffers_to_mutate.values())
        for node in program.graph.find_nodes(op="placeholder"):
            if signature.inputs_to_buffers.get(node.name) in mutated:
                # Without this, only the buffer's shape is stored.
                node.meta["et_init_buffer"] = True
    return bytes(edge.to_executorch(ExecutorchBackendConfig()).buffer)
