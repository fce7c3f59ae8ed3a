"""The doctor's jobs. Each tries one part of the toolchain in the worker, and describes it."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import ClassVar

from fxmend.diagnostics import Target
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.toolchain.compat.edge import run_flatc
from fxmend.lowering.worker.failure import Stage


@dataclass(frozen=True)
class CheckJob:
    stage: ClassVar[Stage] = "lower"
    target: Target

    def run(self) -> str:
        raise NotImplementedError


class LoadRuntime(CheckJob):
    def run(self) -> str:
        import executorch.exir  # noqa: F401  (the compiler, which needs torchao)
        from executorch.runtime import Runtime

        backends = sorted(Runtime.get().backend_registry.registered_backend_names)
        return f"ExecuTorch's native code loads beside this torch. It has {', '.join(backends)}."


class CompileSchema(CheckJob):
    def run(self) -> str:
        package, _, name = str(backend_of(self.target).schema).rpartition("/")
        schema = files(f"executorch.{package.replace('/', '.')}") / name
        with tempfile.TemporaryDirectory() as folder:
            flatc = run_flatc(["--binary", "--schema", "-o", folder, str(schema)])
        version = subprocess.run([flatc, "--version"], capture_output=True, text=True).stdout
        return f"{shutil.which(flatc)} ({version.strip()}) compiles the delegate's schema."


class ReadQnnVersion(CheckJob):
    def run(self) -> str:
        from executorch.backends.qualcomm.python import PyQnnManagerAdaptor

        folder = Path(os.environ["QNN_SDK_ROOT"], "lib", "x86_64-linux-clang").resolve()
        version = PyQnnManagerAdaptor.GetQnnSdkBuildId(str(folder / "libQnnHtp.so"))
        return f"QNN {version}, from {folder}."


class ListSocs(CheckJob):
    """Their names, separated by spaces."""

    def run(self) -> str:
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

        return " ".join(QcomChipset.__members__)


class OpenQnn(CheckJob):
    def run(self) -> str:
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
        from executorch.backends.qualcomm.utils import utils as qnn
        from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext

        options = qnn.generate_htp_compiler_spec(use_fp16=not self.target.quantized)
        specs = qnn.generate_qnn_executorch_compiler_spec(QcomChipset[self.target.soc], options)
        with QnnManagerContext({"forward": specs}):
            mapped = Path("/proc/self/maps").read_text().splitlines()
        names = {line.rpartition("/")[2] for line in mapped}
        loaded = sorted(name for name in names if name.startswith(("libQnn", "libHtp")))
        return f"This ExecuTorch opens the HTP backend, which loads {', '.join(loaded)}."
