"""One Android device, as the `adb` command reaches it."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from fxmend.diagnostics import ToolchainError
from fxmend.lowering.devices.place import Ended, finished
from fxmend.lowering.toolchain.unfit import UnfitToolchain

_ANSWER_SECONDS = 60
_SLOWEST_BYTES_A_SECOND = 1e6
_STATUS = "fxmend-status"
_REMEDIES = {
    "unauthorized": "Unlock it, and allow USB debugging in the dialog that it shows.",
    "offline": "Unplug it and plug it in again, or run `adb reconnect`.",
    "no permissions": "Give your user access to it: a udev rule, and the group plugdev.",
}


@dataclass(frozen=True)
class Adb:
    program: str
    serial: str

    @classmethod
    def find(cls, serial: str | None) -> Adb:
        if not (program := shutil.which("adb")):
            raise ToolchainError("adb is not on PATH. Install Android's platform tools.")
        listing = _answer([program, "devices"], _ANSWER_SECONDS)
        if listing.status:
            raise UnfitToolchain("adb cannot list the devices.", output=listing.log.strip())
        states = dict(re.findall(r"^([^\t\n]+)\t(.+?)\s*$", listing.log, re.MULTILINE))
        serial, attached = serial or os.environ.get("ANDROID_SERIAL"), ", ".join(states)
        if not states:
            raise ToolchainError(
                "adb finds no device. Connect a phone with USB debugging switched on, or leave"
                " the device out, to execute on this machine."
            )
        if not serial and len(states) > 1:
            raise ToolchainError(f"adb finds several devices: {attached}. Name one as adb:SERIAL.")
        if (serial := serial or attached) not in states:
            raise ToolchainError(f"adb finds no device {serial}. It finds {attached}.")
        if (state := states[serial].partition(" (")[0]) != "device":
            remedy = _REMEDIES.get(state, "Start it into Android.")
            raise ToolchainError(f'The device {serial} is in the state "{state}". {remedy}')
        return cls(program, serial)

    def shell(self, script: str, seconds: float) -> Ended:
        """adb's own status does not tell a failed script from a lost device, so a line does."""
        command = f"({script}) 2>&1; echo {_STATUS} $?"
        ended = finished([self.program, "-s", self.serial, "shell", command], seconds)
        if not (last := re.search(rf"{_STATUS} (\d+)\s*\Z", ended.log)):
            raise self._lost(ended)
        return Ended(int(last[1]), ended.log[: last.start()])

    def ask(self, script: str) -> str:
        """The output of a script that is quick and must succeed."""
        try:
            ended = self.shell(script, _ANSWER_SECONDS)
        except TimeoutError:
            raise _silent(_ANSWER_SECONDS) from None
        if ended.status:
            raise self._refused(ended)
        return ended.log.strip()

    def push(self, paths: list[Path], folder: str) -> None:
        size = sum(path.stat().st_size for path in paths)
        self._transfer(["push", *map(str, paths), folder + "/"], size)

    def pull(self, folder: str, into: Path) -> None:
        kilobytes = int(self.ask(f"du -sk {folder}").split()[0])
        self._transfer(["pull", folder, str(into)], 1024 * kilobytes)

    def _transfer(self, arguments: list[str], size: int) -> None:
        seconds = _ANSWER_SECONDS + size / _SLOWEST_BYTES_A_SECOND
        if (ended := _answer([self.program, "-s", self.serial, *arguments], seconds)).status:
            self.ask("true")  # raises where the device is gone
            raise self._refused(ended)

    def _refused(self, ended: Ended) -> ToolchainError:
        if "No space left" in ended.log:
            problem, remedy = f"The storage of {self.serial} is full.", "Free some room on it."
        else:
            problem, remedy = f"A command failed on {self.serial}.", ""
        return UnfitToolchain(problem, remedy, ended.log.strip())

    def _lost(self, ended: Ended) -> ToolchainError:
        remedy = "Check its cable, and whether it has restarted."
        return UnfitToolchain(
            f"The device {self.serial} is gone.", remedy, ended.log.strip()[-300:]
        )


def _answer(command: list[str], seconds: float) -> Ended:
    try:
        return finished(command, seconds)
    except TimeoutError:
        raise _silent(seconds) from None


def _silent(seconds: float) -> ToolchainError:
    return ToolchainError(
        f"adb gave no answer in {seconds:.0f} s. Run `adb kill-server`, and reconnect the device."
    )
