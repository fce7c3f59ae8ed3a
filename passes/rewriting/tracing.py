"""A rewrite's function as a small graph: the template that is checked and spliced in."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import default_decompositions
from torch.fx import GraphModule, Node
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from fxmend.passes.graph.draft import ASSERT_METADATA, Draft
from fxmend.passes.graph.ops import aten, overload_of
from fxmend.passes.graph.qdq import operand_of
from fxmend.passes.graph.tensors import is_static
from fxmend.passes.rewriting.rewrite import Declined, Rewrite


@functools.cache
def core_table() -> dict[Any, Any]:
    """The decompositions that ExecuTorch applies, besides those that composite operators bring."""
    # Export runs these in Python in autograd's place, which tracing below autograd would skip.
    in_autograd = (aten.native_batch_norm.default, aten.upsample_bicubic2d.default)
    return dict(default_decompositions().decomp_table) | {
        op: op.py_kernels[torch.DispatchKey.Autograd] for op in in_autograd
    }


def trace(draft: Draft, rewrite: Rewrite) -> GraphModule:
    """The rewrite's function as a graph of its operands."""
    operands = rewrite.operands
    places = {operand: place for place, operand in enumerate(operands)}

    def flat(*tensors: Any) -> Any:
        args, kwargs = map_aggregate(
            rewrite.arguments, lambda a: tensors[places[a]] if isinstance(a, Node | Tensor) else a
        )
        return tree_leaves(rewrite.function(*args, **kwargs))

    fakes = [fake_of(draft, operand) for operand in operands]
    # With oneDNN on, an LSTM decomposes into an operator that only that library has.
    with _no_new_guards(draft, fakes), torch.no_grad(), torch.backends.mkldnn.flags(False):
        with draft.fake_mode:
            fakes = [fake.detach() if isinstance(fake, Tensor) else fake for fake in fakes]
        table = rewrite.decompositions
        function = flat if table is None else torch.func.functionalize(flat)
        tracer = make_fx(
            function, table, "fake", _allow_non_fake_inputs=True, pre_dispatch=table is None
        )
        template: GraphModule = tracer(*fakes)
    for traced in list(template.graph.nodes):
        if traced.target is aten.detach_.default:
            traced.replace_all_uses_with(operand_of(traced))
        if traced.target in (aten.detach_.default, ASSERT_METADATA):
            template.graph.erase_node(traced)
        elif (overload := overload_of(traced.target)) and overload._schema.is_mutable:
            raise Declined(f"it writes in place ({overload})")
    template.graph.eliminate_dead_code()
    return template


@contextlib.contextmanager
def _no_new_guards(draft: Draft, fakes: list[Any]) -> Iterator[None]:
    dynamic = not is_static(fakes) or any(isinstance(fake, torch.SymInt) for fake in fakes)
    shapes: Any = draft.fake_mode.shape_env
    with shapes.error_on_new_guards() if dynamic else contextlib.nullcontext():
        yield


def is_about_a_dynamic_size(error: Exception) -> bool:
    """Whether a trace failed since it needed a fixed number in the place of a dynamic size."""
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    return symbolic_shapes.__file__ in files or "SymInt" in str(error)


def results_of(template: GraphModule) -> list[Node]:
    return list(template.graph.output_node().args[0])  # type: ignore[arg-type]


def fake_of(draft: Draft, operand: Node | Tensor) -> Any:
    if isinstance(operand, Node):
        return operand.meta["val"]
    return draft.fake_mode.from_tensor(operand, static_shapes=True)
