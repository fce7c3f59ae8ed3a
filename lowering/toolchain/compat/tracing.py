"""Patches of torch's tracing, which apply only in the worker.

All but `nonzero_by_rows` skip work that a lowering repeats, with no change to the result.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram, exported_program
from torch.fx import GraphModule

_listed: dict[Any, Any] = {}


def nonzero_by_rows() -> Any:
    """While open, `nonzero` is traced as ExecuTorch's kernel writes it: by rows."""
    table = torch._subclasses.fake_impls.op_implementations_dict
    by_columns = table[torch.ops.aten.nonzero.default]

    def by_rows(*arguments: Any) -> Any:
        indices = by_columns(*arguments)
        return indices.new_empty(indices.shape)

    return mock.patch.dict(table, {torch.ops.aten.nonzero.default: by_rows})


def cached_operator_lists() -> Any:
    """torch lists all its composite operators anew for each trace. The worker adds none."""
    listing = torch._export.utils._collect_all_valid_cia_ops_for_namespace
    cached = _listed.setdefault(listing, functools.cache(listing))
    return mock.patch.object(torch._export.utils, listing.__name__, cached)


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
        traced.append(run_decompositions(program, table, **options))
        return traced[-1]

    with mock.patch.object(ExportedProgram, "run_decompositions", only_if_needed):
        yield


@contextlib.contextmanager
def fewer_overrides() -> Iterator[None]:
    """torch re-registers some 600 composite operators for a trace, whether or not they occur."""
    decompose = exported_program._decompose_exported_program
    keep_whole = torch._export.utils._special_op_to_preserve_cia

    def with_those_present(program: Any, *, cia_to_decomp: dict[Any, Any], **rest: Any) -> Any:
        modules = (m for m in program.graph_module.modules() if isinstance(m, GraphModule))
        present = {node.target for module in modules for node in module.graph.nodes}
        # One that is kept whole may also come out of another's decomposition.
        decomposes = any(how is not keep_whole for how in cia_to_decomp.values())
        table = {
            op: how
            for op, how in cia_to_decomp.items()
            if op in present or (decomposes and how is keep_whole)
        }
        return decompose(program, cia_to_decomp=table, **rest)

    with mock.patch.object(exported_program, decompose.__name__, with_those_present):
        yield


@contextlib.contextmanager
def code_on_demand() -> Iterator[None]:
    """Each of some fifty passes generates the graph's Python code, which nothing then runs."""
    recompile = GraphModule.recompile

    def later(module: GraphModule) -> Any:
        def forward(itself: GraphModule, *args: Any, **kwargs: Any) -> Any:
            recompile(itself)
            return itself.forward(*args, **kwargs)

        if type(codegen := module.graph._codegen) is not torch.fx.graph.CodeGen:
            # Code that unpacks containers has a signature, which export reads.
            call = getattr(codegen, "pytree_info", None)
            if not call or call.in_spec is not getattr(module, "_in_spec", None):
                return recompile(module)
            functools.update_wrapper(forward, inspect.unwrap(type(module).forward))
        type(module).forward = forward
        module._code = ""
        return None

    with mock.patch.object(GraphModule, "recompile", later):
        yield


@contextlib.contextmanager
def patterns_on_demand() -> Iterator[None]:
    """Vulkan exports two rotary embeddings to look for. Each has a `cat` and four products."""
    from executorch.backends.vulkan import patterns

    def guarded(search: Any) -> Any:
        def only_if_needed(*arguments: Any) -> Any:
            names = [getattr(node.target, "__name__", "") for node in arguments[-1].graph.nodes]
            may_match = "aten.cat.default" in names and names.count("aten.mul.Tensor") >= 4
            with contextlib.ExitStack() as stack:
                for entry in () if may_match else patterns.fusable_patterns.values():
                    stack.enter_context(mock.patch.object(entry, "get_graphs_fn", None))
                return search(*arguments)

        return only_if_needed

    searches = ("get_all_fusable_subgraphs", "replace_all_fusable_subgraphs")
    with mock.patch.multiple(patterns, **{s: guarded(getattr(patterns, s)) for s in searches}):
        yield
