"""How far lowering 100 MB of weights raises the memory of all processes, beside stock.

python benchmarks/memory.py
"""

import os
import runpy
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import torch
from common import FP16
from torch import nn

import fxmend
from fxmend.lowering.toolchain.find import worker_environment


def used():
    """Pages that processes share count once, and mapped files count too."""
    processes, total = [psutil.Process(), *psutil.Process().children(recursive=True)], 0
    for process in processes:
        try:
            total += process.memory_full_info().pss
        except psutil.Error:
            continue
    return total


def by_stock(model, x, target):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    if target == FP16:
        return runpy.run_path(str(Path(__file__).with_name("lowering.py")))["stock"](
            model, (x,), []
        )
    program = torch.export.export(model, (x,))
    return (
        to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        .to_executorch()
        .buffer
    )


def peak(lower, target):
    """As a multiple of the weights, which are not counted themselves."""
    lower(nn.Linear(8, 8).eval(), torch.randn(1, 8), target)
    model, x = (
        nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))).eval(),
        torch.randn(1, 1024),
    )
    readings, done = [used()], threading.Event()

    def watch():
        while not done.wait(0.02):
            readings.append(used())

    threading.Thread(target=watch).start()
    try:
        lower(model, x, target)
    finally:
        done.set()
    return (max(readings) - readings[0]) / sum(p.nbytes for p in model.parameters())


if __name__ == "__main__":
    if sys.argv[1:]:
        who, target, result = sys.argv[1:]
        Path(result).write_text(f"{peak(by_stock if who == 'stock' else fxmend.lower, target):.1f}")
        os._exit(0)
    print("| target | fxmend, verified | stock |\n|---|---|---|")
    for target in ("xnnpack", FP16):
        cells = []
        for who in ("fxmend", "stock"):
            with tempfile.TemporaryDirectory() as scratch:
                result, environment = Path(scratch, "result"), worker_environment(Path(scratch))
                command = [sys.executable, __file__, who, target, result]
                subprocess.run(command, env=environment, capture_output=True, check=True)
                cells.append(result.read_text())
        print("", target, *cells, "", sep=" | ", flush=True)
