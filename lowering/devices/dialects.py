"""The flags and files of ExecuTorch's two runners.

A script makes some calls in order on one loaded method. Each call's inputs lie in the files that
`input_name` names, and its outputs go to those of `output_name` in the folder `RESULTS`.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from fxmend.lowering.devices.place import Files
from fxmend.runtime.pte.contents import Method

PROGRAM, RESULTS = "model.pte", "results"


def input_name(call: int, index: int) -> str:
    return f"input_{call}_{index}.raw"


def output_name(call: int, index: int) -> str:
    return f"output_{call}_{index}.raw"


class Dialect(Protocol):
    kinds: tuple[str, ...]
    """The kinds of input that it takes."""

    def script(self, runner: str, method: Method, calls: int) -> str: ...

    def milliseconds(self, log: str, results: Files) -> float | None:
        """What the runner measured for a call."""


class ExecutorRunner:
    kinds: tuple[str, ...] = ("tensor", "int", "float", "bool", "none")

    def script(self, runner: str, method: Method, calls: int) -> str:
        inputs = [f"in-{index}" for index in range(len(method.inputs))]
        flags = {"model_path": PROGRAM, "method_name": method.name, "output_file": "out"}
        command = _command(runner, flags | {"inputs": ",".join(inputs), "print_output": "none"})
        outputs = [index for index, value in enumerate(method.outputs) if value.shape is not None]

        def give(call: int) -> list[str]:
            return [f"cp {input_name(call, index)} {name}" for index, name in enumerate(inputs)]

        def take(call: int) -> list[str]:
            return [f"mv out-{index}.bin {RESULTS}/{output_name(call, index)}" for index in outputs]

        if calls == 1:
            return _lines([*give(0), f"{command} || exit", *take(0)])
        # It executes once for each line that it reads. A build without logging does not say when it
        # is done, but once the last output's file is there, the inputs have been read.
        wait = f"until [ -e out-{outputs[-1]}.bin ]; do [ ! -e ended ] || exit; sleep 0.01; done"
        feed = [line for call in range(calls) for line in (*give(call), "echo", wait, *take(call))]
        serve = f"{command} --server_mode; status=$?; : > ended; exit $status"
        return _lines(["rm -f ended", "{", *feed, f"}} | {{ {serve}; }}"])

    def milliseconds(self, log: str, results: Files) -> float | None:
        found = re.search(r"executed successfully 1 time\(s\) in ([\d.]+) ms", log)
        return float(found[1]) if found else None


class QnnExecutorRunner:
    kinds: tuple[str, ...] = ("tensor",)

    def script(self, runner: str, method: Method, calls: int) -> str:
        places = range(len(method.inputs))
        listed = [" ".join(input_name(call, index) for index in places) for call in range(calls)]
        flags = {"model_path": PROGRAM, "method_index": str(method.index)}
        flags |= {"input_list_path": "inputs.txt", "output_folder_path": RESULTS}
        return _lines(
            [
                ": > inputs.txt",
                *(f"echo {line} >> inputs.txt" for line in listed),
                f"{_command(runner, flags)} || exit",
                f"mv inference_speed.txt {RESULTS}",
            ]
        )

    def milliseconds(self, log: str, results: Files) -> float | None:
        return float(results["inference_speed.txt"])


def dialect_of(runner: Path) -> Dialect:
    """A binary for a phone cannot be asked here, but it holds the names of its flags."""
    is_qnn = "qnn_executor" in runner.name or b"input_list_path" in runner.read_bytes()
    return QnnExecutorRunner() if is_qnn else ExecutorRunner()


def _command(runner: str, flags: dict[str, str]) -> str:
    return shlex.join([runner, *(f"--{name}={value}" for name, value in flags.items())])


def _lines(lines: Sequence[str]) -> str:
    return "\n".join([f"mkdir -p {RESULTS}", *lines, ""])
