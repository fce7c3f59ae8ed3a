"""Skip work that torch and ExecuTorch repeat while lowering, with no change to the result.

These reach into private names, so they apply only in the worker and on the tested release.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram, exported_program
from torch.fx import GraphModule


def cache_operator_lists() -> None:
    """torch lists all its composite operators anew for each trace. The worker adds none."""
    utils = torch._export.utils
    listing = functools.cache(utils._collect_all_valid_cia_ops_for_namespace)
    utils._collect_all_valid_cia_ops_for_namespace = listing  # type: ignore[assignment]


@contextlib.contextmanager
def fewer_traces() -> Iterator[None]:
    """ExecuTorch traces a graph three times on the way to Edge. One trace does all of it."""
    run_decompositions = ExportedProgram.run_decompositions
    traced: list[ExportedProgram] = []

    def only_if_needed(program: ExportedProgram, table: Any = None, **options: Any) -> Any:
        if program in traced and table and not any(n.target in table for n in program.graph.nodes):
            return program
        if table is not None and not table:
            return program
        with _overriding_only({node.target for node in program.graph.nodes}):
            traced.append(run_decompositions(program, table, **options))
        return traced[-1]

    with mock.patch.object(ExportedProgram, "run_decompositions", only_if_needed):
        yield


def _overriding_only(present: set[Any]) -> Any:
    """torch re-registers each composite operator for a trace, even to do what it does anyway."""
    override = exported_program._override_composite_implicit_decomp
    keep_whole = torch._export.utils._special_op_to_preserve_cia

    def override_fewer(table: dict[Any, Any]) -> Any:
        return override(
            {op: how for op, how in table.items() if op in present or how is keep_whole}
        )

    return mock.patch.object(exported_program, override.__name__, override_fewer)


@contextlib.contextmanager
def code_on_demand() -> Iterator[None]:
    """Each of some fifty passes generates the graph's Python code, which nothing then runs."""
    recompile = GraphModule.recompile

    def forward(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        recompile(module)
        return module.forward(*args, **kwargs)

    def later(module: GraphModule) -> Any:
        if type(module.graph._codegen) is not torch.fx.graph.CodeGen:
            return recompile(module)
        type(module).forward = forward
        module._code = ""
        return None

    with mock.patch.object(GraphModule, "recompile", later):
        yield
