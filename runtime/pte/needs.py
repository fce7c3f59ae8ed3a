"""What an app needs, as read from a program."""

from __future__ import annotations

from collections.abc import Iterator

from fxmend.diagnostics.needs import JAVA_TYPES, AppNeeds, Signature, qnn_libraries_for
from fxmend.runtime.pte.contents import ProgramFile

_BACKENDS = {
    "QnnBackend": "qnn_executorch_backend",
    "VulkanBackend": "vulkan_backend",
    "XnnpackBackend": "xnnpack_backend",
}
_KERNELS = {
    "aten": "portable_ops_lib",
    "dim_order_ops": "portable_ops_lib",
    "llama": "custom_ops",
    "quantized_decomposed": "quantized_ops_lib",
}
# The runtime's core has these, so no selection names them.
_BUILT_IN = ("executorch_prim::", "aten::sym_size", "aten::sym_numel", "aten::_local_scalar_dense")


def needs_of(file: ProgramFile) -> AppNeeds:
    operators = sorted(op for op in file.calls["cpu_kernels"] if not op.startswith(_BUILT_IN))
    spaces = (operator.partition("::")[0] for operator in operators)
    libraries = [_BACKENDS.get(backend, f"the library of {backend}") for backend in file.backends]
    libraries += [_KERNELS.get(space, f"the kernels of {space}") for space in spaces]
    versions = (d.qnn_version for method in file.methods for d in method.delegates)
    return AppNeeds(
        size=file.size,
        external_tensors=len(file.external_keys),
        not_for_java=tuple(_not_for_java(file)),
        backends=file.backends,
        libraries=tuple(dict.fromkeys(libraries)),
        operators=tuple(operators),
        qnn_version=next(filter(None, versions), None),
        qnn_libraries=tuple(dict.fromkeys(p for soc in file.socs for p in qnn_libraries_for(soc))),
        methods=tuple(
            Signature(
                name=method.name,
                inputs=tuple(value.description for value in method.inputs),
                outputs=tuple(value.description for value in method.outputs),
                planned_bytes=method.planned_bytes,
                input_names=method.names.inputs,
                output_names=method.names.outputs,
            )
            for method in file.methods
        ),
    )


def _not_for_java(file: ProgramFile) -> Iterator[str]:
    for method in file.methods:
        for role, values in (("input", method.inputs), ("output", method.outputs)):
            for index, value in enumerate(values):
                if value.kind == "none" or (value.dtype and value.dtype not in JAVA_TYPES):
                    yield f"{role} {value.name or index} of {method.name} is {value.dtype}"
