"""Find ExecuTorch and Qualcomm's libraries, without importing either."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

from fxmend.diagnostics.target import installed_executorch
from fxmend.lowering.toolchain.unfit import UnfitToolchain

HOST_LIBRARIES = Path("lib", "x86_64-linux-clang")


def qnn_libraries() -> Path | None:
    """The folder of the QNN libraries: the user's SDK, else the onnxruntime-qnn wheel's."""
    if sdk := os.environ.get("QNN_SDK_ROOT"):
        return Path(sdk).absolute() / HOST_LIBRARIES
    wheel = importlib.util.find_spec("onnxruntime_qnn")
    return Path(wheel.origin).parent if wheel and wheel.origin else None


def worker_environment(scratch: Path) -> dict[str, str]:
    """The loader reads its path when a process starts, so QNN needs a process of its own."""
    # ExecuTorch downloads an SDK unless QNN_SDK_ROOT names a folder. Up to 1.4, "" is not enough.
    root = scratch / "qnn"
    environment = {**os.environ, "TMPDIR": str(scratch), "QNN_SDK_ROOT": str(root)}
    if libraries := qnn_libraries():
        if os.environ.get("QNN_SDK_ROOT"):
            root = libraries.parents[1]
        else:
            (root / HOST_LIBRARIES).parent.mkdir(parents=True)
            (root / HOST_LIBRARIES).symlink_to(libraries)
        paths = filter(None, (str(libraries), os.environ.get("LD_LIBRARY_PATH")))
        environment |= {"QNN_SDK_ROOT": str(root), "LD_LIBRARY_PATH": os.pathsep.join(paths)}
    return environment


def require_executorch(extra: str) -> None:
    if installed_executorch() is None:
        remedy = f"{_install(extra)} `diagnose` and `repair` work without it."
        raise UnfitToolchain("ExecuTorch is not installed.", remedy)


def require_qnn_libraries() -> None:
    libraries = qnn_libraries()
    if libraries is None:
        remedy = f"{_install('qnn')} Or point QNN_SDK_ROOT at a QNN SDK."
        raise UnfitToolchain("Qualcomm's QNN libraries are not installed.", remedy)
    if not (libraries / "libQnnHtp.so").is_file():
        remedy = "Point QNN_SDK_ROOT at a QNN SDK, or unset it to use the [qnn] extra's libraries."
        raise UnfitToolchain(f"There is no libQnnHtp.so in {libraries}.", remedy)


def _install(extra: str) -> str:
    return f"Install fxmend's [{extra}] extra: `pip install '.[{extra}]'` in its checkout."
