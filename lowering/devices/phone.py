"""A phone as a place to run in. Names on it are fxmend's own, so no user's text meets its shell."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path

from fxmend.diagnostics import InputError, ToolchainError
from fxmend.diagnostics.needs import qnn_libraries_for
from fxmend.lowering.devices.adb import Adb
from fxmend.lowering.devices.place import Ended, Files, Folder, read_files, write_files
from fxmend.runtime.pte.contents import ProgramFile

HOME = "/data/local/tmp/fxmend"
_DELEGATE = "libqnn_executorch_backend.so"


class Phone:
    def __init__(self, adb: Adb, runner: Path) -> None:
        self.adb, self.runner = adb, runner
        self.model, self.soc = (
            adb.ask(f"getprop {name}") for name in ("ro.product.model", "ro.soc.model")
        )
        self._tools: dict[bool, str] = {}

    @property
    def description(self) -> str:
        return f"{self.model or 'the device'} ({self.adb.serial}, {self.soc or 'chip unknown'})"

    def require_chip(self, wanted: Iterable[str]) -> str | None:
        """The one of `wanted` that it has. Android before 12 does not say, and is believed."""
        chips = list(wanted)
        chip = next((chip for chip in chips if self.soc.upper().startswith(chip)), None)
        if chips and self.soc and not chip:
            raise InputError(
                f"The device {self.adb.serial} has the chip {self.soc}, and the program is for"
                f" {', '.join(chips)}. Lower for the chip that the device has."
            )
        return chip or next(iter(chips), None)

    def folder_for(self, program: ProgramFile) -> Folder:
        return _PhoneFolder(self.adb, self.tools_for(self.require_chip(program.socs)))

    def tools_for(self, chip: str | None) -> str:
        """The folder of the runner and its libraries. Named by content, it is pushed once."""
        if bool(chip) not in self._tools:
            paths = [*self._beside_runner(), *(_qnn_libraries(chip) if chip else ())]
            digest = hashlib.sha256()
            for path in (self.runner, *paths):
                digest.update(hashlib.sha256(path.read_bytes()).digest())
            folder = f"{HOME}/tools-{digest.hexdigest()[:16]}"
            if not self.adb.ask(f"[ ! -e {folder}/runner ] || echo there"):
                self._push_tools(paths, folder)
            self._tools[bool(chip)] = folder
        return self._tools[bool(chip)]

    def _beside_runner(self) -> list[Path]:
        """The QNN delegate lies beside the runner, or where ExecuTorch's build tree has it."""
        trees = (tree / "backends" / "qualcomm" for tree in self.runner.parents[:4])
        paths = (folder / _DELEGATE for folder in (self.runner.parent, *trees))
        return [path for path in paths if path.is_file()][:1]

    def _push_tools(self, libraries: list[Path], folder: str) -> None:
        """The runner comes last, so that it marks a folder that is whole."""
        try:
            self.adb.ask(f"mkdir -p {folder}")
            with tempfile.TemporaryDirectory() as staged:
                write_files(Path(staged), {"runner.part": self.runner.read_bytes()})
                self.adb.push([*libraries, Path(staged, "runner.part")], folder)
            self.adb.ask(f"cd {folder} && chmod 755 runner.part && mv runner.part runner")
        except BaseException:
            _remove(self.adb, folder)
            raise


class _PhoneFolder:
    def __init__(self, adb: Adb, tools: str) -> None:
        self.adb, self.tools, self.runner = adb, tools, f"{tools}/runner"
        self.path = f"{HOME}/run-{secrets.token_hex(8)}"
        adb.ask(f"mkdir -p {self.path}")

    def put(self, files: Files) -> None:
        with tempfile.TemporaryDirectory() as staged:
            write_files(Path(staged), files)
            self.adb.push([Path(staged, name) for name in files], self.path)

    def run(self, script: str, seconds: float) -> Ended:
        paths = f"export LD_LIBRARY_PATH={self.tools} ADSP_LIBRARY_PATH={self.tools}\n"
        self.put({"run.sh": (paths + script).encode()})
        try:
            # adbd gives each shell a process group of its own.
            return self.adb.shell(f"cd {self.path} && echo $$ > group && sh run.sh", seconds)
        except (TimeoutError, KeyboardInterrupt):
            self.adb.ask(f"kill -KILL -$(cat {self.path}/group); true")
            raise

    def get(self, subfolder: str) -> Files:
        with tempfile.TemporaryDirectory() as pulled:
            self.adb.pull(f"{self.path}/{subfolder}", Path(pulled))
            self.adb.ask(f"rm -r {self.path}/{subfolder}")
            return read_files(Path(pulled, subfolder))

    def close(self) -> None:
        _remove(self.adb, self.path)


def _remove(adb: Adb, folder: str) -> None:
    with contextlib.suppress(ToolchainError):
        adb.ask(f"rm -rf {folder}")


def _qnn_libraries(chip: str) -> list[Path]:
    if not (sdk := os.environ.get("QNN_SDK_ROOT")):
        raise ToolchainError(
            "A phone needs QNN's libraries for Android, which the [qnn] extra does not hold."
            " Point QNN_SDK_ROOT at a QNN SDK."
        )
    paths = [Path(sdk, library).absolute() for library in qnn_libraries_for(chip)]
    if missing := [path for path in paths if not path.is_file()]:
        raise ToolchainError(f"There is no {missing[0]}. Point QNN_SDK_ROOT at a whole QNN SDK.")
    return paths
