"""Replace fxmend's operator for causal attention with the kernel of ExecuTorch's LLM runner."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from fxmend.lowering.worker.operators import Kernels
from fxmend.passes.forms.attention import ATTEND_TO_CACHE
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten
from fxmend.passes.graph.tensors import values_of

_WHY_CPU = "the attention kernel reads the cache where it lies"


def use_attention_kernel(program: ExportedProgram) -> None:
    nodes = program.graph.find_nodes(op="call_function", target=ATTEND_TO_CACHE)
    if nodes:
        Kernels(frozenset({"llama"})).load()
        for node in nodes:
            _replace(node)
        program.graph_module.recompile()


def without_first_values(module: GraphModule) -> PassResult:
    """Keep out of the file the zeros of each cache whose rows the kernel reads only once filled."""
    for node in module.graph.find_nodes(op="placeholder"):
        views = [view for update in node.users for view in update.users if view.op != "output"]
        if views and all(Mark.CPU.of(view) == _WHY_CPU for view in views):
            node.meta.pop("et_init_buffer", None)
    return PassResult(module, False)


def _replace(node: Node) -> None:
    query, keys, values, positions, scale = arguments = list[Any](node.args)
    fake_mode = arguments[0].meta["val"].fake_mode

    def add(target: Any, *args: Any) -> Node:
        with node.graph.inserting_before(node):
            added = node.graph.call_function(target, args)
        with fake_mode, fake_mode.shape_env.ignore_fresh_unbacked_symbols():
            added.meta = {**node.meta, "val": target(*values_of(args))}
        # In a delegate, the view of a cache would be a copy of it.
        Mark.CPU.set(added, _WHY_CPU)
        return added

    _, heads, room, size = keys.meta["val"].shape
    caches = [add(aten.view.default, cache, [heads, room, 1, size]) for cache in (keys, values)]
    start = add(aten._local_scalar_dense.default, add(aten.select.int, positions, 0, 0))
    kernel = torch.ops.llama.custom_sdpa.default
    node.replace_all_uses_with(add(kernel, query, *caches, start, None, 0.0, True, scale))
    node.graph.erase_node(node)
