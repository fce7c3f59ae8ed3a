"""Where a runner runs: a folder and a shell. This machine is the first such place."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fxmend.diagnostics import ToolchainError
from fxmend.lowering.toolchain.find import worker_environment
from fxmend.lowering.worker.scratch import scratch
from fxmend.passes.graph.isolation import waiting
from fxmend.runtime.pte.contents import ProgramFile

Files = Mapping[str, bytes]
"""Contents by plain file name."""


@dataclass(frozen=True)
class Ended:
    status: int
    log: str


class Folder(Protocol):
    """A scratch folder, and the path by which a script in it starts the runner."""

    runner: str

    def put(self, files: Files) -> None: ...

    def run(self, script: str, seconds: float) -> Ended:
        """Past `seconds` all that it started is ended, and `TimeoutError` raised."""

    def get(self, subfolder: str) -> Files: ...

    def close(self) -> None: ...


class Place(Protocol):
    @property
    def description(self) -> str: ...

    def folder_for(self, program: ProgramFile) -> Folder: ...


@dataclass(frozen=True)
class Here:
    runner: Path

    @property
    def description(self) -> str:
        return f"this machine, by {self.runner.name}, not on a device"

    def folder_for(self, program: ProgramFile) -> Folder:
        return _LocalFolder(self.runner)


class _LocalFolder:
    def __init__(self, runner: Path) -> None:
        self.runner, self.scratch = str(runner), tempfile.TemporaryDirectory(dir=scratch())
        self.path = Path(self.scratch.name)
        self.environment = worker_environment(self.path)

    def put(self, files: Files) -> None:
        write_files(self.path, files)

    def run(self, script: str, seconds: float) -> Ended:
        self.put({"run.sh": os.fsencode(script)})
        return finished(["sh", "run.sh"], seconds, self.path, self.environment)

    def get(self, subfolder: str) -> Files:
        files = read_files(self.path / subfolder)
        shutil.rmtree(self.path / subfolder)
        return files

    def close(self) -> None:
        self.scratch.cleanup()


def write_files(folder: Path, files: Files) -> None:
    try:
        for name, content in files.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise ToolchainError(
            f"Cannot write to {folder.parent}: {error.strerror}. Set TMPDIR to a folder with room."
        ) from None


def read_files(folder: Path) -> Files:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@waiting()
def finished(
    command: Sequence[str],
    seconds: float,
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> Ended:
    """The log goes to a file: adb's first call leaves a server behind that would hold a pipe."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=folder,
            env=environment,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        return Ended(status, log.read().decode(errors="replace"))
