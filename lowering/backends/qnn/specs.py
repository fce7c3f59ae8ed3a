"""Hold a user's compiler specs against the target. The worker does it, since it imports QNN."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fxmend.diagnostics import Target

_SPEC = "generate_qnn_executorch_compiler_spec"


def misfits_of(specs: list[Any], target: Target) -> list[tuple[str, str]]:
    """List what does not fit, each with its way out."""
    from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option

    options = (flatbuffer_to_option(spec.value) for spec in specs if spec.key == "qnn_compile_spec")
    return [misfit for each in options for misfit in _misfits(each, target)]


def _misfits(options: Any, target: Target) -> Iterator[tuple[str, str]]:
    htp = options.backend_options.htp_options
    if (soc := options.soc_info.soc_model.name) != target.soc:
        yield (
            f"the compiler specs build for {soc}, and the rules were checked for {target.soc}",
            "Name the same chip in both.",
        )
    if htp is None:
        yield "the compiler specs are not for the HTP", "Use generate_htp_compiler_spec."
        return
    if (is_half := htp.precision.name == "kHtpFp16") == target.quantized:
        yield (
            f"the compiler specs have use_fp16={is_half}, and the target is {target.precision}",
            f"Pass use_fp16={not is_half} to generate_htp_compiler_spec.",
        )
    if options.shared_buffer:
        yield (
            "the compiler specs ask for shared buffers, and the program plans its own inputs"
            " and outputs, so each call copies them",
            f"Leave shared_buffer out of {_SPEC}.",
        )
    if htp.use_multi_contexts and not htp.max_sf_buf_size:
        yield (
            "the compiler specs have several contexts share a spill-fill buffer of no size",
            "Set max_sf_buf_size in the HTP options, or leave use_multi_contexts out.",
        )
    if options.online_prepare:
        yield (
            "the compiler specs leave compiling to the device, which the emulator cannot check",
            f"Ship libQnnHtpPrepare.so too, or leave online_prepare out of {_SPEC}.",
        )
