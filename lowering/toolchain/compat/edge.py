"""The private names of ExecuTorch that no lowering can do without, imported when first used."""

from __future__ import annotations

import copy
import importlib
import subprocess
from collections.abc import Mapping
from typing import Any
from unittest import mock

from torch import Tensor
from torch.fx import GraphModule

Buffers = Mapping[str, tuple[str, Tensor]]
"""For a method's buffers by name, the name that all methods know, and the first value."""


def edge_ops() -> Any:
    """Give the operators of the Edge dialect."""
    return importlib.import_module("executorch.exir.dialects._ops").ops.edge


def unchecked_edge() -> Any:
    """Give the configuration that takes operators outside Core ATen, which may have kernels."""
    return importlib.import_module("executorch.exir").EdgeCompileConfig(_check_ir_validity=False)


def edge_manager(programs: Mapping[str, Any], constants: Mapping[str, Any]) -> Any:
    exir = importlib.import_module("executorch.exir")
    return exir.EdgeProgramManager(programs, constants or None, unchecked_edge())


def add_named_data(edge: Any, key: str, data: bytes) -> None:
    edge._named_data_store.add_named_data(key, data)


def copy_of(edge: Any, method: str, buffers: Buffers) -> Any:
    """Copy a method's `EdgeProgramManager`, with its buffers renamed. It shares the weights."""
    program = copy.copy(edge.exported_program(method))
    module = program._graph_module = GraphModule(program.graph_module, copy.deepcopy(program.graph))
    module.meta = dict(edge.exported_program(method).graph_module.meta)
    signature = program._graph_signature = copy.deepcopy(program.graph_signature)
    for spec in (*signature.input_specs, *signature.output_specs):
        spec.target = buffers[spec.target][0] if spec.target in buffers else spec.target
    program._state_dict, program._constants = (
        dict(buffers.get(name, (name, value)) for name, value in tensors.items())
        for tensors in (program.state_dict, program.constants)
    )
    return edge_manager({method: program}, {})


def pte_serializer() -> Any:
    """Give the module with `serialize_pte_binary` and `deserialize_pte_binary`."""
    return importlib.import_module("executorch.exir._serialize._program")


def run_flatc(arguments: list[str]) -> str:
    """Run flatc as ExecuTorch does, and return its path. Releases differ in where they look."""
    with mock.patch.object(subprocess, "run", wraps=subprocess.run) as start:
        importlib.import_module("executorch.exir._serialize._flatbuffer")._run_flatc(arguments)
    return str(start.call_args.args[0][0])
