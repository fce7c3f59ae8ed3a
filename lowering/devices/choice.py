"""From the user's `device` and `runner` to an executor."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from fxmend.diagnostics import InputError, Target
from fxmend.lowering.devices.adb import Adb
from fxmend.lowering.devices.phone import Phone
from fxmend.lowering.devices.place import Here
from fxmend.lowering.devices.runner import DeviceRunner
from fxmend.runtime.dialects import dialect_of

_FORMS = "A device is runner:PATH, adb or adb:SERIAL."


def runner_on(device: Any, runner: Any, target: Target | None = None) -> DeviceRunner | None:
    """None where no device is named. A phone that is unfit for `target` is refused at once."""
    kind, _, rest = device.partition(":") if isinstance(device, str) else (device, "", "")
    if runner is not None and kind != "adb":
        raise InputError(f"runner is the binary for a phone, and the device is not adb. {_FORMS}")
    if device is None:
        return None
    if kind == "runner" and rest:
        if not os.access(path := _binary(rest), os.X_OK):
            raise InputError(f"The runner {path} is not executable. Run chmod +x on it.")
        return DeviceRunner(Here(path), dialect_of(path))
    if kind != "adb":
        raise InputError(f"Unknown device {device!r}. {_FORMS}")
    adb = Adb.find(rest or None)
    if not isinstance(runner, str | os.PathLike):
        raise InputError(
            "A phone needs a runner: give the path of an executor_runner or a qnn_executor_runner"
            " that was built for Android."
        )
    phone = Phone(adb, _binary(runner))
    if target:
        phone.tools_for(phone.require_chip(filter(None, [target.soc])))
    return DeviceRunner(phone, dialect_of(phone.runner))


def _binary(given: str | os.PathLike[str]) -> Path:
    path = Path(given).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"There is no runner at {path}. Check the path.")
    return path
