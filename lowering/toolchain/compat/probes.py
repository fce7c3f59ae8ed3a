"""What each patch relies on, and whether the installed torch and ExecuTorch have it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
from dataclasses import dataclass
from typing import Any

from fxmend.diagnostics.errors import summarize
from fxmend.passes.checking.toolchain import Feature, Toolchain


@dataclass(frozen=True)
class Patch:
    """Its probe imports it, and looks up each name that it replaces or overrides."""

    name: str
    """Where it is in this folder, as `module:function`."""
    relies_on: tuple[str, ...]
    """Each as `module:name`. A function is followed by the parameters that it must begin with."""
    backend: str | None = None
    builds_on: Feature | None = None
    is_shortcut: bool = False
    """Whether it only saves time or memory."""

    def load(self) -> Any:
        return pkgutil.resolve_name(f"{__package__}.{self.name}")


_QNN = "executorch.backends.qualcomm"
_MANAGER = f"{_QNN}._passes.qnn_pass_manager:QnnPassManager"
_PARTITIONER = f"{_QNN}.partition.qnn_partitioner"
_XNNPACK_LAYOUT = "executorch.backends.xnnpack._passes:ChannelsLastTaggedReshapePass"
_XNNPACK_GRAPHS = "executorch.backends.xnnpack.partition.graphs"
_VULKAN = "executorch.backends.vulkan.patterns"
PATCHES = {
    Feature.PARTITIONER: Patch(
        "qnn.partitioner:own_partitioner",
        (
            f"{_QNN}.utils.utils:QnnPartitioner",
            f"{_PARTITIONER}:QnnPartitioner.generate_partitions self edge_program",
        ),
        "qnn",
    ),
    Feature.EDGE_PASSES: Patch(
        "qnn.passes:own_passes",
        (
            f"{_QNN}._passes.qnn_pass_manager:_get_backend_pass_manager_map",
            f"{_MANAGER}.get_default_pass_activations",
            f"{_MANAGER}.get_preprocess_passes",
            f"{_MANAGER}.get_passes_dependency_for_capture_program",
            f"{_MANAGER}.get_to_edge_transform_passes self",
            f"{_MANAGER}.transform_for_export_pipeline self exported_program",
            f"{_MANAGER}.transform_for_preprocess_pipeline self exported_program",
            f"{_QNN}._passes:LayoutTransform edge_program insert_permute",
            f"{_QNN}._passes:FoldQDQ edge_program force_fold",
            f"{_QNN}._passes:I64toI32.I64_IN_OPS",
        ),
        "qnn",
        builds_on=Feature.PARTITIONER,
    ),
    Feature.INT64_ON_CPU: Patch(
        "qnn.integers:NarrowOffTheCpu",
        (f"{_QNN}._passes:I64toI32._cast_constant_to_int32 self graph_module",),
        "qnn",
        builds_on=Feature.EDGE_PASSES,
    ),
    Feature.SUPPORT_CHECK: Patch(
        "qnn.support:recording_refusals",
        (f"{_PARTITIONER}:QnnOperatorSupport.is_node_supported self _ node",),
        "qnn",
    ),
    Feature.NO_HADAMARD: Patch(
        "qnn.quantizer:without_hadamard", (f"{_QNN}._passes:RecomposeHadamard.call self",), "qnn"
    ),
    Feature.NONZERO_BY_ROWS: Patch(
        "tracing:nonzero_by_rows", ("torch._subclasses.fake_impls:op_implementations_dict",)
    ),
    Feature.STATE_APART: Patch(
        "emitter:state_apart_from_constants",
        ("executorch.exir.emit._emitter:_Emitter._tensor_spec_to_evalue self spec",),
    ),
    Feature.QUANTIZED_SCALARS: Patch(
        "xnnpack:scalars_without_layout",
        (f"{_XNNPACK_LAYOUT}.is_nhwc_node node", f"{_XNNPACK_LAYOUT}.is_nchw_node node"),
        "xnnpack",
    ),
    Feature.FEWER_TRACES: Patch(
        "tracing:fewer_traces",
        ("torch.export:ExportedProgram.run_decompositions self decomp_table",),
        is_shortcut=True,
    ),
    Feature.FEWER_OVERRIDES: Patch(
        "tracing:fewer_overrides",
        (
            "torch.export.exported_program:_decompose_exported_program ep cia_to_decomp",
            "torch._export.utils:_special_op_to_preserve_cia",
        ),
        is_shortcut=True,
    ),
    Feature.CACHED_OPERATOR_LISTS: Patch(
        "tracing:cached_operator_lists",
        ("torch._export.utils:_collect_all_valid_cia_ops_for_namespace",),
        is_shortcut=True,
    ),
    Feature.CODE_ON_DEMAND: Patch(
        "tracing:code_on_demand", ("torch.fx:GraphModule.recompile self",), is_shortcut=True
    ),
    Feature.CACHED_SIGNATURES: Patch(
        "retracing:cached_signatures",
        (
            "torch.export:ExportGraphSignature.inputs_to_parameters",
            "torch.export:ExportGraphSignature.inputs_to_buffers",
            "torch.export:ExportGraphSignature.inputs_to_lifted_tensor_constants",
        ),
        is_shortcut=True,
    ),
    Feature.NO_IDLE_RETRACES: Patch(
        "retracing:no_idle_retraces",
        (
            "executorch.exir.pass_base:ExportPass.call_submodule self graph_module inputs",
            "executorch.exir.pass_base:_ExportPassBase._fx self kind target args kwargs meta",
            "executorch.exir.pass_base:ProxyValue data proxy",
        ),
        is_shortcut=True,
    ),
    Feature.ONE_SWEEP_FOR_NORMS: Patch(
        "retracing:one_sweep_for_norms",
        ("torchao.quantization.pt2e.utils:fold_bn_weights_into_conv_node conv_node",),
        is_shortcut=True,
    ),
    Feature.QUICK_OBSERVERS: Patch(
        "retracing:quick_observers",
        (
            "torch.ao.quantization.fx.prepare:get_new_attr_name_with_prefix prefix",
            "torchao.quantization.pt2e.prepare:_get_observer_kwargs quant_spec",
        ),
        is_shortcut=True,
    ),
    Feature.PATTERNS_ON_DEMAND: Patch(
        "tracing:patterns_on_demand",
        tuple(f"{_VULKAN}:{verb}_all_fusable_subgraphs" for verb in ("get", "replace")),
        "vulkan",
        is_shortcut=True,
    ),
    Feature.QUICK_SHAPES: Patch(
        "affine:quick_shapes",
        tuple(f"torch:ops.aten.abs.default.{n}" for n in ("_op_dk", "_dispatch_cache")),
        "xnnpack",
        is_shortcut=True,
    ),
    Feature.NO_DEAD_PATTERNS: Patch(
        "xnnpack:without_dead_patterns",
        (f"{_XNNPACK_GRAPHS}.bilinear_2d:get_graphs_dict", f"{_XNNPACK_GRAPHS}.sdpa:get_graphs"),
        "xnnpack",
        is_shortcut=True,
    ),
    Feature.PAGED_OUT_WEIGHTS: Patch(
        "qnn.passes:weights_paged_out",
        (f"{_QNN}.qnn_preprocess:QnnBackend._build_op_wrappers",),
        "qnn",
        is_shortcut=True,
    ),
}


def patched(toolchain: Toolchain, *features: Feature, **arguments: Any) -> contextlib.ExitStack:
    """Apply the patches of those features that the toolchain has, until the result is closed."""
    with contextlib.ExitStack() as stack:
        for feature in filter(toolchain.has, features):
            stack.enter_context(PATCHES[feature].load()(**arguments))
        return stack.pop_all()


@functools.cache
def failed_probes() -> dict[Feature, str]:
    """Say for each patch that does not fit why it does not. Only a worker can import them all."""
    failed: dict[Feature, str] = {}
    for feature, patch in PATCHES.items():
        try:
            for name, *parameters in map(str.split, patch.relies_on):
                found = pkgutil.resolve_name(name)
                actual = list(inspect.signature(found).parameters) if parameters else []
                if actual[: len(parameters)] != parameters:
                    raise TypeError(f"{name} takes {', '.join(actual)}")
            patch.load()
        except Exception as error:
            failed[feature] = summarize(error)
        if patch.builds_on in failed:
            failed.setdefault(feature, failed[patch.builds_on])
    return failed
