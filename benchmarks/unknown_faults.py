"""The recovery loop on faults that it does not know: `lower` with every rule switched off.

python benchmarks/unknown_faults.py                  the small cases that stock fails on
python benchmarks/unknown_faults.py --architectures  two real architectures, and `reduce`
"""

import collections
import sys
import time

import torch
from common import FP16, runs
from torch.utils._pytree import tree_leaves, tree_map_only

import fxmend
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.isolation import undisturbed
from fxmend.runtime.compare import ratios
from fxmend.troubleshooting.stock import stock_outcome


def outcome_of(run):
    """Right is 30 dB against eager, or 15 dB for a quantized target."""
    model, inputs = run.build()
    try:
        lowered = fxmend.lower(model, inputs, target=run.target, select=())
    except fxmend.FxmendError:
        return "refused"
    got = lowered.run(*inputs)
    with torch.no_grad():
        want = model(*tree_map_only(torch.Tensor, torch.clone, inputs))
    least = 15 if lowered.report.target.quantized else 30
    if min(ratios(tree_leaves(want), tree_leaves(got))) < least:
        return "wrong" if lowered.report.ok else "wrong, and reported so"
    return "right, partly on the CPU" if lowered.report.placement.cpu_operators else "right"


def small_cases():
    totals = collections.Counter()
    for run in (run for run in runs() if run.fails):
        totals[outcome := outcome_of(run)] += 1
        print(run.case, run.target, outcome, flush=True)
    print(dict(totals))
    return totals["wrong"]


def architectures():
    fxmend.lower(torch.nn.ReLU(), torch.ones(2), target=FP16)
    for run in runs(architectures=True):
        if run.case in ("models:efficientvit", "models:detr"):
            start = time.perf_counter()
            with undisturbed():
                stock_outcome(capture(*run.build()), fxmend.Target.parse(run.target))
            stock, start = time.perf_counter() - start, time.perf_counter()
            outcome = outcome_of(run)
            ratio = (time.perf_counter() - start) / stock
            print(
                f"{run.case}: {outcome}, in {ratio:.1f} stock lowerings of {stock:.0f} s",
                flush=True,
            )
            print(fxmend.reduce(*run.build(), target=run.target).summary, flush=True)


if __name__ == "__main__":
    sys.exit(architectures() if "--architectures" in sys.argv else small_cases())
