"""Fit the NPU's rates to published times, and score the fit with each model left out in turn.

python benchmarks/cost.py

npu-times.csv holds the time of one call of torchvision's models at 224 pixels on a Galaxy S24
(SM8650), as Qualcomm measured and published them in ai-hub-models 0.47.0. It needs scipy.
"""

import csv
import functools
from pathlib import Path

import numpy as np
import torch
import torchvision
from scipy.optimize import nnls
from scipy.stats import spearmanr

from fxmend import Target
from fxmend.cost.npu import Amounts, NpuWork, Work
from fxmend.cost.rates import FITTED_CHIP
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.tensors import bytes_of


@functools.lru_cache(1)
def draft_of(name):
    options = {"init_weights": False} if name == "inception_v3" else {}
    model = torchvision.models.get_model(name, **options).eval()
    return open_draft(capture(model, torch.zeros(1, 3, 224, 224)))


def work_of(row):
    draft = draft_of(row["model"])
    work = NpuWork(draft, Target.parse(f"qnn:{FITTED_CHIP}:{row['precision']}"))
    ends = sum(map(bytes_of, (*draft.inputs, *draft.output.all_input_nodes)))
    total = sum(map(work.of, draft.operations), Amounts({Work.CALLS: 1, Work.MEMORY: ends}))
    return [total[kind] for kind in Work]


def fitted(amounts, times):
    """The rates, none negative, with the least squared relative error."""
    scales = amounts.max(0).clip(min=1)
    return nnls(amounts / scales / times[:, None], np.ones(len(times)))[0] / scales


def main():
    rows = list(csv.DictReader(Path(__file__).with_name("npu-times.csv").read_text().splitlines()))
    amounts = np.array([work_of(row) for row in rows], float)
    times, models = (np.array([row[key] for row in rows]) for key in ("milliseconds", "model"))
    times, left_out = times.astype(float), np.zeros(len(rows))
    for model in set(models):
        own = models == model
        left_out[own] = amounts[own] @ fitted(amounts[~own], times[~own])
    for kind, rate in zip(Work, fitted(amounts, times), strict=True):
        print(f"{kind}: {rate:.3g},")
    for row, estimate in zip(rows, left_out, strict=True):
        print(*row.values(), f"{estimate:.3f}")
    errors = np.exp(abs(np.log(left_out / times)))
    print(f"rank correlation {spearmanr(left_out, times)[0]:.3f}")
    print(f"error: a factor of {np.median(errors):.2f} in the median, {errors.max():.2f} at worst")


if __name__ == "__main__":
    main()
