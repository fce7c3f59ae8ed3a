"""Qualcomm's backend, with fxmend's passes inside it. Only the worker imports its modules."""

from typing import Any

from fxmend.diagnostics import Target
from fxmend.lowering.backends.backend import Backend, LoweringOptions
from fxmend.lowering.backends.qnn.caches import with_caches_inside
from fxmend.lowering.backends.qnn.specs import misfits_of
from fxmend.lowering.quantization.ends import Ends
from fxmend.lowering.toolchain import find
from fxmend.lowering.worker.client import Task, submit
from fxmend.lowering.worker.host import Host
from fxmend.passes.fold_qdq.rules import float_regions
from fxmend.passes.forms.blockwise import split_wide_layers
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.qdq import is_quantized
from fxmend.passes.rules.data_dependent import sized_by_data
from fxmend.rounding.weights import WeightStorage, in_sixteenths

_SPEC_SECONDS = 120


class Qnn(Backend):
    executor = Host("the x86 HTP emulator")
    options = "compiler_specs", "xnnpack_fallback", "share_weights", "max_context_bytes", "app_qnn"
    dumps_tensors = True
    weight_storage = WeightStorage(in_sixteenths, ties_tables=False)
    alignment = 256
    schema = "backends/qualcomm/serialization/qc_compiler_spec.fbs"
    extra = "qnn"

    def require_toolchain(self) -> None:
        super().require_toolchain()
        find.require_qnn_libraries()

    def misfits(self, specs: list[Any], target: Target) -> list[tuple[str, str]]:
        return submit(Task("lower", misfits_of, specs, target), _SPEC_SECONDS)

    def prepare(self, draft: Draft) -> None:
        split_wide_layers(draft)
        for node in draft.analysis(sized_by_data):
            Mark.CPU.set(node, Mark.CPU.of(node) or "a shape here depends on the data")
        for node in draft.analysis(float_regions) if draft.analysis(is_quantized) else ():
            Mark.FLOAT.set(node, Mark.FLOAT.of(node) or "it was not quantized")

    def with_state_inside(self, draft: Draft) -> tuple[Draft, tuple[str, ...]]:
        return with_caches_inside(draft)

    def lifts(self, target: Target) -> tuple[Mark, ...]:
        # HTP fails to compile fp16 operators beside weights in blocks.
        has_both = target.numbers.block and target.has_floats
        return (Mark.WIDE,) if has_both else (Mark.WIDE, Mark.FLOAT)

    def with_codes(self, draft: Draft, ends: Ends) -> Draft:
        return draft  # its pipeline tags them

    def last_passes(self, options: LoweringOptions) -> list[Any]:
        if not options.ends:
            return []
        from fxmend.lowering.toolchain.compat.qnn.passes import BuildQuantIo

        return [BuildQuantIo()]

    def quantizer(self, *arguments: Any) -> Any:
        from fxmend.lowering.backends.qnn.quantizer import quantizer

        return quantizer(*arguments)

    def lower(self, programs: Any, target: Target, options: LoweringOptions) -> Any:
        from fxmend.lowering.backends.qnn.pipeline import lower

        # QNN cannot lower unlike methods together, so it gets them so only to share weights.
        groups = [programs] if options.share_weights else [{n: p} for n, p in programs.items()]
        return {
            name: made
            for group in groups
            for made in [lower(group, target, options)]
            for name in group
        }


BACKEND = Qnn()
