import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fxmend.diagnostics.needs import qnn_libraries_for
from fxmend.lowering.toolchain.find import HOST_LIBRARIES, qnn_libraries

HERE = Path(__file__).parent
LIBRARIES = ("", "_kernels_optimized", "_kernels_quantized", "_backend_xnnpack", "_backend_qnn")


@pytest.fixture(scope="session")
def runners(tmp_path_factory):
    """A folder with both runners. Its name is one that a shell would act on."""
    folder = tmp_path_factory.mktemp("runners") / "it's $(touch acted) & ü"
    folder.mkdir()
    wheel = Path(importlib.util.find_spec("executorch.exir").origin).parents[1]
    headers = [wheel / "include", wheel / "include/executorch/runtime/core/portable_type/c10"]
    flags = [
        "-std=c++17",
        "-w",
        "-DC10_USING_CUSTOM_GENERATED_MACROS",
        *(f"-I{h}" for h in headers),
    ]
    flags += [f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib,--no-as-needed"]
    flags += [f"-lexecutorch{name}" for name in LIBRARIES]
    binary = folder / "qnn_executor_runner"
    subprocess.run(["g++", HERE / "runner.cpp", *flags, "-o", binary], check=True)
    # fxmend tells the two apart by this flag's name.
    plain = binary.read_bytes().replace(b"input_list_path", b"other_list_path")
    script(folder / "executor_runner", plain)
    return folder


def script(path, content):
    path.write_bytes(content if isinstance(content, bytes) else f"#!/bin/sh\n{content}\n".encode())
    path.chmod(0o755)
    return path


@pytest.fixture
def scripted(tmp_path):
    return lambda content: script(tmp_path / "scripted", content)


@pytest.fixture(scope="session")
def sdk(tmp_path_factory):
    """A QNN SDK whose libraries for Android are empty files."""
    root = tmp_path_factory.mktemp("sdk")
    for path in (root / library for library in qnn_libraries_for("SM8650")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (root / HOST_LIBRARIES).symlink_to(qnn_libraries())
    return root


@pytest.fixture
def phone(tmp_path, monkeypatch):
    """The folder of a stand-in phone with an SM8650."""
    root = tmp_path / "phone"
    (root / "bin").mkdir(parents=True)
    (root / "tmp").mkdir()
    # The emulator stands in for the NPU.
    (root / "vendor").symlink_to(qnn_libraries())
    (root / "devices").write_text("R5C1\tdevice\n")
    script(root / "bin/getprop", '[ "$1" = ro.soc.model ] && echo SM8650 || echo Stand-in')
    script(root / "bin/adb", (HERE / "adb.sh").read_bytes())
    monkeypatch.setenv("PHONE", str(root))
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    # Not through PATH, since a change to that starts the worker anew.
    which = shutil.which
    adb = os.fspath(root / "bin/adb")
    monkeypatch.setattr(
        shutil, "which", lambda name, **k: adb if name == "adb" else which(name, **k)
    )
    return root
