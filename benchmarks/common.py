"""What the benchmarks share."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from cases import runs
from cases._model import Model

FP16 = "qnn:SM8650:fp16"
__all__ = ["FP16", "Model", "best_of", "runs"]


def best_of(rounds, work, clock=time.perf_counter):
    """The least of several timings, which other load on the machine disturbs least."""
    timings = []
    for _ in range(rounds):
        start = clock()
        work()
        timings.append(clock() - start)
    return min(timings)
