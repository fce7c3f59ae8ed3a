"""Jobs that do to a worker what the world outside might."""

import os
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from fxmend.lowering.toolchain.compat.probes import PATCHES, failed_probes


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


class ProbeWithChanges:
    """Probes once for each name that a patch relies on, with that name gone or changed."""

    stage = "lower"

    def run(self):
        outcomes = []
        for feature, patch in PATCHES.items():
            for name, *parameters in map(str.split, patch.relies_on):
                owner, _, last = name.replace(":", ":.").rpartition(".")
                owner = pkgutil.resolve_name(owner.replace(":.", ":"))
                with mock.patch.object(owner, last, lambda other: None):
                    if not parameters:
                        delattr(owner, last)
                    outcomes.append((feature, failed_probes.__wrapped__()))
                    setattr(owner, last, None)
        return outcomes
