"""XNNPACK, for a phone's CPU."""

import dataclasses
from typing import Any

from torch.export import ExportedProgram

from fxmend.diagnostics import Target
from fxmend.lowering.backends.backend import Backend, LoweringOptions
from fxmend.lowering.backends.xnnpack.attention import use_attention_kernel, without_first_values
from fxmend.lowering.backends.xnnpack.partitions import join_partitions, with_inferred_sizes
from fxmend.lowering.toolchain.compat.probes import patched
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.graph.draft import Draft, state_of
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import CONVOLUTIONS, aten, family_of, op_name
from fxmend.rounding import blocks
from fxmend.rounding.weights import WeightStorage, in_bfloat16


class Xnnpack(Backend):
    schema = "backends/xnnpack/serialization/schema.fbs"
    clips = True
    weight_storage = WeightStorage(in_bfloat16)

    def prepare(self, draft: Draft) -> None:
        blocks.gather_before_scaling(draft)
        super().prepare(draft)
        if state_of(draft) and not _has_fixed_ranges(draft):
            join_partitions(draft)

    def lower(self, programs: Any, target: Target, options: LoweringOptions) -> Any:
        for program in programs.values():
            use_attention_kernel(program)
        upsamples = any("upsample" in str(program.graph) for program in programs.values())
        shortcuts = [Feature.FEWER_TRACES, *[Feature.QUICK_SHAPES] * target.numbers.dynamic]
        with (
            patched(options.toolchain, Feature.QUANTIZED_SCALARS, *shortcuts),
            patched(options.toolchain, Feature.NO_DEAD_PATTERNS, upsamples=upsamples),
        ):
            return super().lower(programs, target, options)

    def edge_passes(self, program: ExportedProgram) -> list[Any]:
        return [with_inferred_sizes] if program.range_constraints else []

    def last_passes(self, options: LoweringOptions) -> list[Any]:
        return [without_first_values]

    def lifts(self, target: Target) -> tuple[Mark, ...]:
        return (Mark.WIDE, Mark.FLOAT) if target.numbers.weight_bits == 4 else (Mark.FLOAT,)

    def needs_pt2e(self, draft: Draft, target: Target) -> bool:
        return not target.numbers.dynamic or any(map(_is_convolution, draft.operations))

    def quantize_further(self, draft: Draft, target: Target, keep: blocks.Keep) -> None:
        if target.numbers.dynamic:
            blocks.quantize_products(draft, target.numbers, keep)
        blocks.quantize_tables(draft, keep)

    def partitioners(self, target: Target) -> list[Any]:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return [XnnpackPartitioner()]

    def quantizer(self, target: Target, stock: bool, clips: bool = True) -> Any:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
        from torchao.quantization.pt2e import PerChannelMinMaxObserver

        from fxmend.lowering.quantization.observers import RangeWithHeadroom, RangeWithoutOutliers

        numbers, made = target.numbers, xnnpack.XNNPACKQuantizer()
        most = 7 if stock and numbers.weight_bits == 4 else 127
        config = xnnpack.get_symmetric_quantization_config(
            True, is_dynamic=numbers.dynamic, weight_qmin=-most - (most == 7), weight_qmax=most
        )
        if numbers.dynamic and not stock:
            made.set_filter_function(lambda node: family_of(node.target) is not aten.linear)
        elif not stock:
            observer = (RangeWithoutOutliers if clips else RangeWithHeadroom).with_args(eps=2**-16)
            spec = dataclasses.replace(config.input_activation, observer_or_fake_quant_ctr=observer)
            config = dataclasses.replace(config, input_activation=spec, output_activation=spec)
        if not stock:
            # By default no scale is under 2^-12, which leaves a channel of small weights few codes.
            observer = PerChannelMinMaxObserver.with_args(eps=2**-16)
            spec = dataclasses.replace(config.weight, observer_or_fake_quant_ctr=observer)
            config = dataclasses.replace(config, weight=spec)
            # PT2E folds batch norms away first, and these patterns cost twelve exports each time.
            made.SUPPORTED_PATTERNS = [p for p in made.SUPPORTED_PATTERNS if "_bn" not in p.name]
        return made.set_global(config)


def _has_fixed_ranges(draft: Draft) -> bool:
    return any(op_name(node) == "quantize_per_tensor" for node in draft.operations)


def _is_convolution(node: Any) -> bool:
    return family_of(node.target) in CONVOLUTIONS


BACKEND = Xnnpack()
