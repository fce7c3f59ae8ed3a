"""Post-training quantization of a flat program."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils._pytree import tree_map_only

from fxmend.lowering.quantization.ranges import Ranges, ignore_saturated_values, settle_ranges
from fxmend.lowering.worker.wire import dynamic_shapes_of, inherit_marks, input_values
from fxmend.passes.graph.domain import Run
from fxmend.passes.graph.lifting import is_liftable, lifted
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.tensors import dense_like, example_shape, is_static, tensors_in


def quantize(
    program: ExportedProgram, quantizer: Any, runs: Sequence[Run], given: Ranges, is_stock: bool
) -> tuple[ExportedProgram, Ranges]:
    """Calibrate and convert, but for nodes with `Mark.FLOAT`. `given` ranges are kept."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = _copied(quantizer)
    transform = quantizer.transform_for_annotation

    def transform_and_exclude(module: GraphModule) -> GraphModule:
        before = list(module.graph.nodes)
        module = transform(module)
        inherit_marks(module.graph, before)
        if kept := {node.name for node in module.graph.nodes if Mark.FLOAT.of(node)}:
            _exclude(quantizer, kept)
        return module

    quantizer.transform_for_annotation = transform_and_exclude
    prepared = prepare_pt2e(program.module(check_guards=False), quantizer)
    ignore_saturated_values(prepared)
    _calibrate(prepared, _own_buffers(program, prepared), runs)
    ranges = settle_ranges(prepared, given)
    converted = convert_pt2e(prepared)
    # Tracing takes a dynamic dimension of size 1 for a fixed one.
    example = tuple(map(_at_example_size, runs[0].calls[0], input_values(program)))
    if not is_stock and is_liftable(converted, program):
        return lifted(converted, example, program), ranges
    sizes = dynamic_shapes_of(program)
    return torch.export.export(converted, example, dynamic_shapes=sizes), ranges


def _calibrate(prepared: GraphModule, buffers: set[str], runs: Sequence[Run]) -> None:
    first = {name: prepared.get_buffer(name).clone() for name in buffers}
    if not all(
        t.isfinite().all() for run in runs for t in tensors_in([run.calls, dict(run.state)])
    ):
        # A NaN that nothing reads later may still pass a quantized tensor, and is no range.
        for node in prepared.graph.find_nodes(op="call_module"):
            observer = prepared.get_submodule(str(node.target))
            observer.register_forward_pre_hook(lambda _, given: given[0].nan_to_num(0, 0, 0))
    with torch.no_grad():
        for run in (*runs, Run(())):
            for name, value in first.items():
                prepared.get_buffer(name).copy_(run.state.get(name, value))
            for inputs in run.calls:
                prepared(*tree_map_only(Tensor, torch.clone, inputs))
            # Only the user's run counts. Later ones widen the ranges, and take no headroom away.
            for observer in prepared.children() if run is runs[0] else ():
                observer.counts = False  # type: ignore[assignment]


def _at_example_size(value: Any, fake: Any) -> Any:
    return value if is_static(fake) else dense_like(value.new_zeros(example_shape(fake)), fake)


def _own_buffers(program: ExportedProgram, prepared: GraphModule) -> set[str]:
    """Name the model's own buffers, which calibration may write to."""
    return set(program.graph_signature.buffers) & dict(prepared.named_buffers()).keys()


def _copied(quantizer: Any) -> Any:
    """Copy a quantizer and those that it is composed of, since it may be the user's."""
    twin = copy.copy(quantizer)
    if hasattr(twin, "quantizers"):
        twin.quantizers = list(map(_copied, twin.quantizers))
    return twin


def _exclude(quantizer: Any, names: set[str]) -> None:
    if hasattr(quantizer, "quantizers"):
        for part in quantizer.quantizers:
            _exclude(part, names)
    elif hasattr(quantizer, "add_discard_nodes") and not getattr(quantizer, "recipe", None):
        quantizer.add_discard_nodes(names | quantizer.discard_nodes)
    elif hasattr(quantizer, "set_filter_function"):
        accepts = quantizer.filter_fn or (lambda _: True)
        quantizer.set_filter_function(lambda node: node.name not in names and accepts(node))
    else:
        quantizer.annotate = functools.partial(_annotate_but, quantizer.annotate, names)


def _annotate_but(annotate: Any, names: set[str], module: GraphModule) -> GraphModule:
    """Drop annotations where a quantizer has no filter, or its `QuantRecipe` overrules that."""
    module = annotate(module) or module
    for node in module.graph.nodes:
        if node.name in names:
            node.meta.pop("quantization_annotation", None)
    return module
