"""`diagnose` and `repair` as ratios to torch.export, and their growth with the graph.

python benchmarks/analysis.py
"""

import statistics
import time
from functools import partial

import torch
from common import FP16, best_of, runs

import fxmend
from fxmend.layout import LayoutTransform

torch.set_num_threads(1)
cpu_time = partial(best_of, clock=time.process_time)


class Deep(torch.nn.Module):
    """Blocks of five operators, each with one that breaks a rule."""

    def __init__(self, nodes):
        super().__init__()
        self.blocks, self.conv = nodes // 5, torch.nn.Conv2d(4, 4, 1)

    def forward(self, x):
        for _ in range(self.blocks):
            y = self.conv(x).relu()
            x = y + y.amin(1).unsqueeze(1)
        return x


def against_export():
    print("| model | export, s | diagnose | repair |\n|---|---|---|---|")
    rows = []
    for run in (run for run in runs(architectures=True) if run.target == FP16):
        model, inputs = run.build()
        program = torch.export.export(model, inputs)
        export = cpu_time(1, partial(torch.export.export, model, inputs))
        calls = (partial(call, program, target=FP16) for call in (fxmend.diagnose, fxmend.repair))
        rows.append([cpu_time(2, call) / export for call in calls])
        print(f"| {run.case} | {export:.2f} | {rows[-1][0]:.3f} | {rows[-1][1]:.2f} |", flush=True)
    for name, summary in (("median", statistics.median), ("worst", max)):
        print("| {} | | {:.3f} | {:.2f} |".format(name, *map(summary, zip(*rows, strict=True))))


def growth():
    inputs = (torch.randn(1, 4, 4, 4),)
    small, large = (torch.export.export(Deep(nodes), inputs) for nodes in (1_000, 10_000))
    for name, work in (
        ("diagnose", partial(fxmend.diagnose, target=FP16)),
        ("repair", partial(fxmend.repair, target=FP16)),
        ("layout plan", LayoutTransform().plan),
    ):
        ratio = cpu_time(1, partial(work, large)) / cpu_time(2, partial(work, small))
        print(f"{name}: ten times the nodes take {ratio:.1f} times as long", flush=True)


if __name__ == "__main__":
    against_export()
    growth()
