"""What an app must link and ship to run a program."""

from __future__ import annotations

from pydantic import BaseModel

from fxmend.diagnostics.target import socs

JAVA_TYPES = ("uint8", "int8", "int32", "int64", "float16", "float32", "float64")
"""The types of the tensors that Android's Java API can make and read."""
JAVA_STAND_INS = {"bool": "uint8", "int16": "int32", "uint16": "int32", "bfloat16": "float32"}
"""For another type, one of those that holds all its values."""


class Signature(BaseModel, frozen=True):
    """A method's flat inputs and outputs, each as in `float32[1, 3]`, and its memory."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    planned_bytes: int
    input_names: tuple[str | None, ...] = ()
    """The model's name for each input, as in `batch.left`; None where the file has none."""
    output_names: tuple[str | None, ...] = ()


class AppNeeds(BaseModel, frozen=True):
    size: int
    """Of the `.pte`, in bytes."""
    backends: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    """ExecuTorch's CMake targets for the backends and the kernels."""
    operators: tuple[str, ...] = ()
    """For a selective build."""
    qnn_version: str | None = None
    """That of the compiler. The app's must be no older."""
    qnn_libraries: tuple[str, ...] = ()
    """By their paths in the QNN SDK."""
    methods: tuple[Signature, ...] = ()
    external_tensors: int = 0
    """How many tensors the program takes from a `.ptd` file."""
    not_for_java: tuple[str, ...] = ()
    """The inputs and outputs that Android's Java API cannot pass."""


def qnn_libraries_for(soc: str) -> tuple[str, ...]:
    if soc not in socs():
        return ()
    htp = socs()[soc].htp
    on_cpu = ("libQnnHtp.so", "libQnnSystem.so", f"libQnnHtpV{htp}Stub.so")
    skeleton = f"lib/hexagon-v{htp}/unsigned/libQnnHtpV{htp}Skel.so"
    return (*(f"lib/aarch64-android/{name}" for name in on_cpu), skeleton)


def is_older(app: str, compiler: str) -> bool:
    """By major and minor version."""
    ours, theirs = ([int(n) for n in v.removeprefix("v").split(".")[:2]] for v in (app, compiler))
    return ours < theirs
