"""Find ExecuTorch and Qualcomm's libraries, without importing either."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

from packaging.version import Version

from fxmend.diagnostics import Target, ToolchainError
from fxmend.diagnostics.target import installed_executorch

# The release whose passes fxmend's own were tested inside.
TESTED_EXECUTORCH = Version("1.6.0")
HOST_LIBRARIES = Path("lib", "x86_64-linux-clang")


def is_tested_executorch() -> bool:
    return Version(Version(installed_executorch() or "0").public) == TESTED_EXECUTORCH


def qnn_libraries() -> Path | None:
    """The folder of the QNN libraries: the user's SDK, else the onnxruntime-qnn wheel's."""
    if sdk := os.environ.get("QNN_SDK_ROOT"):
        return Path(sdk).absolute() / HOST_LIBRARIES
    wheel = importlib.util.find_spec("onnxruntime_qnn")
    return Path(wheel.origin).parent if wheel and wheel.origin else None


def worker_environment(scratch: Path) -> dict[str, str]:
    """The loader reads its path when a process starts, so QNN needs a process of its own."""
    # With QNN_SDK_ROOT unset, ExecuTorch would download an SDK. Empty, it does not.
    environment = {**os.environ, "TMPDIR": str(scratch), "QNN_SDK_ROOT": ""}
    if libraries := qnn_libraries():
        if os.environ.get("QNN_SDK_ROOT"):
            root = libraries.parents[1]
        else:
            root = scratch / "qnn"
            (root / HOST_LIBRARIES).parent.mkdir(parents=True)
            (root / HOST_LIBRARIES).symlink_to(libraries)
        paths = filter(None, (str(libraries), os.environ.get("LD_LIBRARY_PATH")))
        environment |= {"QNN_SDK_ROOT": str(root), "LD_LIBRARY_PATH": os.pathsep.join(paths)}
    return environment


def require_toolchain(target: Target) -> None:
    """Raise what can be known to be missing before any work is done."""
    extra = "qnn" if target.backend == "qnn" else "executorch"
    install = f"Install fxmend's [{extra}] extra: `pip install '.[{extra}]'` in its checkout."
    if installed_executorch() is None:
        raise ToolchainError(f"ExecuTorch is not installed. {install}")
    if target.backend != "qnn":
        return
    libraries = qnn_libraries()
    if libraries is None:
        raise ToolchainError(f"Qualcomm's QNN libraries are not installed. {install}")
    if not (libraries / "libQnnHtp.so").is_file():
        way_out = "Point QNN_SDK_ROOT at a QNN SDK, or unset it to use the [qnn] extra's libraries."
        raise ToolchainError(f"There is no libQnnHtp.so in {libraries}. {way_out}")
