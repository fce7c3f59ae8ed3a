"""Jobs that do to a worker what the world outside might."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass
class WhoAmI:
    ballast: bytes = b""
    stage = "execute"

    def run(self):
        return os.getpid()


@dataclass
class SignalOnce:
    """The first worker to run this gets the signal in the middle of the job."""

    sign: int
    sent: Path
    stage = "execute"

    def run(self):
        if not self.sent.exists():
            self.sent.touch()
            os.kill(os.getpid(), self.sign)
        return os.getpid()


@dataclass
class Spin:
    """Writes the worker's process id to a file, and never ends."""

    file: Path
    stage = "execute"

    def run(self):
        self.file.with_suffix(".new").write_text(str(os.getpid()))
        self.file.with_suffix(".new").rename(self.file)
        while True:
            pass
