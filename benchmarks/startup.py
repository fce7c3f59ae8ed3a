"""Time the commands that need no torch, as ratios to `python -c "import torch"`.

    python benchmarks/startup.py [--rounds N]

The exit status is 1 if a ratio misses the target.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import typer
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

from fxmend.diagnostics.logs import signatures

TARGET = 0.25
BASELINE = 'python -c "import torch"'


def write_program(path: Path) -> None:
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3), torch.nn.ReLU()).eval()
    program = torch.export.export(model, (torch.randn(1, 3, 32, 32),))
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    path.write_bytes(edge.to_executorch().buffer)


def seconds(command: list[str | Path]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def main(rounds: int = 7) -> None:
    fxmend = Path(sys.executable).with_name("fxmend")
    with tempfile.TemporaryDirectory() as folder:
        log, program = Path(folder, "error.log"), Path(folder, "model.pte")
        log.write_text("\n".join(signature.example for signature in signatures()))
        write_program(program)
        commands: dict[str, list[str | Path]] = {
            BASELINE: [sys.executable, "-c", "import torch"],
            "fxmend --help": [fxmend, "--help"],
            "fxmend explain LOG": [fxmend, "explain", log],
            "fxmend inspect model.pte": [fxmend, "inspect", program],
        }
        # In turn, so that a change in the machine's load falls on all of them alike.
        timings = [{name: seconds(each) for name, each in commands.items()} for _ in range(rounds)]
    medians = {name: statistics.median(timing[name] for timing in timings) for name in commands}
    baseline = medians.pop(BASELINE)
    print(f"{BASELINE:<26}{baseline:6.2f} s")
    for name, median in medians.items():
        print(f"{name:<26}{median:6.2f} s   ratio {median / baseline:.2f} (target {TARGET})")
    raise typer.Exit(int(max(medians.values()) >= TARGET * baseline))


if __name__ == "__main__":
    typer.run(main)
