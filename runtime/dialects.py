"""The flags and files of ExecuTorch's two runners.

A script makes some calls in order on one loaded method. Each call's inputs lie in the files that
`input_name` names, and its outputs go to those of `output_name` in the folder `RESULTS`.
"""

from __future__ import annotations

import re
import shlex
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from fxmend.runtime.pte.contents import Method

PROGRAM, WEIGHTS, RESULTS = "model.pte", "model.ptd", "results"
TIMED_CALLS = 3
Shapes = Sequence[Sequence[int]]


def input_name(call: int, index: int) -> str:
    return f"input_{call}_{index}.raw"


def output_name(call: int, index: int) -> str:
    return f"output_{call}_{index}.raw"


class Dialect(Protocol):
    kinds: tuple[str, ...]
    """The kinds of input that it takes."""
    is_qnn: bool
    """Whether it takes inputs below their largest size, but no `.ptd` and no output of None."""

    def script(self, job: RunnerJob) -> str: ...

    def milliseconds(self, log: str, results: Mapping[str, bytes]) -> float | None:
        """What the runner measured for a call of a timed job."""


class RunnerJob(NamedTuple):
    """One start of a runner. It has no flag that it can do without, since old runners lack some."""

    runner: str
    method: Method
    calls: int
    shapes: Shapes | None = None
    """Those of the inputs, where they are smaller than the method's."""
    has_weights: bool = False
    is_timed: bool = False
    """Each call is repeated, so only the time counts."""


class ExecutorRunner:
    kinds: tuple[str, ...] = ("tensor", "int", "float", "bool", "none")
    is_qnn = False

    def script(self, job: RunnerJob) -> str:
        method, calls = job.method, job.calls
        inputs = [f"in-{index}" for index in range(len(method.inputs))]
        flags = {"model_path": PROGRAM, "output_file": "out", "inputs": ",".join(inputs)}
        flags |= {"method_name": method.name} if method.index else {}
        flags |= {"data_path": WEIGHTS} if job.has_weights else {}
        flags |= {"num_executions": str(1 + TIMED_CALLS)} if job.is_timed else {}
        command = _command(job.runner, flags)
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

    def milliseconds(self, log: str, results: Mapping[str, bytes]) -> float | None:
        warm = re.findall(r"Iteration \d+ of \d+: ([\d.]+) ms", log)[1:]
        return statistics.fmean(map(float, warm)) if warm else None


class QnnExecutorRunner:
    kinds: tuple[str, ...] = ("tensor",)
    is_qnn = True

    def script(self, job: RunnerJob) -> str:
        places = range(len(job.method.inputs))
        listed = [" ".join(input_name(call, i) for i in places) for call in range(job.calls)]
        files = {"inputs.txt": listed * (TIMED_CALLS if job.is_timed else 1)}
        flags = {"model_path": PROGRAM, "method_index": str(job.method.index)}
        flags |= {"input_list_path": "inputs.txt", "output_folder_path": RESULTS}
        flags |= {"warm_up": "1"} if job.is_timed else {}
        if job.shapes:
            # It needs both flags. With no output shapes it writes each output as long as it is.
            shapes = [", ".join(map(str, shape or [1])) for shape in job.shapes]
            files |= {"shapes.txt": shapes, "none.txt": []}
            flags |= {"input_shape_path": "shapes.txt", "output_shape_path": "none.txt"}
        writes = [f": > {name}" for name in files]
        writes += [f"echo {line} >> {name}" for name, lines in files.items() for line in lines]
        run = f"{_command(job.runner, flags)} || exit"
        return _lines([*writes, run, f"mv inference_speed.txt {RESULTS}"])

    def milliseconds(self, log: str, results: Mapping[str, bytes]) -> float | None:
        return float(results["inference_speed.txt"])


def dialect_of(runner: Path) -> Dialect:
    """A binary for a phone cannot be asked here, but it holds the names of its flags."""
    is_qnn = "qnn_executor" in runner.name or b"input_list_path" in runner.read_bytes()
    return QnnExecutorRunner() if is_qnn else ExecutorRunner()


def _command(runner: str, flags: dict[str, str]) -> str:
    return shlex.join([runner, *(f"--{name}={value}" for name, value in flags.items())])


def _lines(lines: Sequence[str]) -> str:
    return "\n".join([f"mkdir -p {RESULTS}", *lines, ""])
