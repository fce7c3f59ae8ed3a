"""QNN's own quantizer, with fxmend's choice of bits, scales and ranges."""

from __future__ import annotations

import dataclasses
from typing import Any

from executorch.backends.qualcomm.quantizer.observers.concat_observer import ConcatObserver
from executorch.backends.qualcomm.quantizer.quantizer import ModuleQConfig, QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from torch.fx import GraphModule, Node

import fxmend.lowering.backends.qnn.pipeline  # noqa: F401  (sets QNN up)
from fxmend.diagnostics import Target
from fxmend.lowering.quantization.observers import Headroom, RangeWithHeadroom, RangeWithoutOutliers
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten, family_of, ops

_BLOCKS_SINCE, _WIDE_PRODUCTS_SINCE = 69, 73
_LARGE_TABLE, _LARGE_TIED_TABLE = 2**23, 2**20


class _Quantizer(QnnQuantizer):
    block: int | None = None
    has_headroom = False

    def annotate(self, model: GraphModule) -> Any:
        if block := self.block:
            fitting = (node for node in model.graph.nodes if _takes_blocks(node, block))
            self.set_block_size_map({node.name: (1, block) for node in fitting})
        module = super().annotate(model)
        for node in model.graph.nodes if self.has_headroom else ():
            _give_concatenation_headroom(node.meta.get("quantization_annotation"))
        return module


class _ConcatWithHeadroom(Headroom, ConcatObserver):
    pass


def _give_concatenation_headroom(annotation: Any) -> None:
    """Its annotator chooses an observer of its own."""
    spec = annotation and annotation.output_qspec
    partial = getattr(getattr(spec, "observer_or_fake_quant_ctr", None), "p", None)
    if partial and partial.func is ConcatObserver:
        observer = _ConcatWithHeadroom.with_args(**partial.keywords)
        annotation.output_qspec = dataclasses.replace(spec, observer_or_fake_quant_ctr=observer)


def quantizer(target: Target, stock: bool, clips: bool = False) -> Any:
    made, numbers = _Quantizer(soc_model=QcomChipset[target.soc]), target.numbers
    if stock:
        made.set_default_quant_config(QuantDtype[f"use_{numbers.name}"], is_conv_per_channel=True)
        return made
    made.has_headroom = not clips
    options = {"is_conv_per_channel": True, "is_linear_per_channel": True}

    def config(name: str, **more: bool) -> Any:
        dtype = QuantDtype[f"use_{name}"]
        return ModuleQConfig(dtype, act_observer=RangeWithHeadroom, **options, **more)

    observer = RangeWithoutOutliers if clips else RangeWithHeadroom
    usual = QuantDtype[f"use_{numbers.activation_bits}a8w"]
    made.set_default_quant_config(usual, act_observer=observer, **options)
    htp = target.chip.htp if target.chip else 0
    exceptions = [(_is_wide_product, config("16a16w"))] if htp >= _WIDE_PRODUCTS_SINCE else []

    def has_rows(node: Node) -> bool:
        return _reads_large_table(node) and (numbers.activation_bits == 16 or Mark.WIDE.of(node))

    exceptions.append((has_rows, config("16a8w", is_embedding_per_channel=True)))
    exceptions.append((Mark.WIDE.of, config("16a8w")))
    if numbers.weight_bits == 4:
        exceptions.append((_has_narrow_weight, config("16a4w_block")))
        made.block = numbers.block if htp >= _BLOCKS_SINCE else None
    made.set_submodule_qconfig_list(exceptions)
    return made


def _is_wide_product(node: Node) -> bool:
    """With 8-bit weights, the second operand of a matmul has 8 bits too."""
    return bool(Mark.WIDE.of(node)) and family_of(node.target) in ops("matmul bmm")


def _reads_large_table(node: Node) -> bool:
    """By default a table has the 16 bits of an activation. A large one gets 8, row by row.

    QNN stores a tied table a second time for the head, so it counts as large much sooner.
    """
    if node.target is not aten.embedding.default:
        return False
    table = node.all_input_nodes[0]
    is_tied = any(user.target is aten.linear.default for user in table.users)
    least = _LARGE_TIED_TABLE if is_tied else _LARGE_TABLE
    return table.op == "get_attr" and table.meta["val"].numel() >= least


def _has_narrow_weight(node: Node) -> bool:
    return family_of(node.target) in ops("linear conv1d conv2d") and not Mark.WIDE.of(node)


def _takes_blocks(node: Node, block: int) -> bool:
    if node.target is not aten.linear.default or not _has_narrow_weight(node):
        return False
    weight = node.all_input_nodes[1]
    features = weight.meta["val"].shape[-1]
    return weight.op == "get_attr" and features > block and features % block == 0
