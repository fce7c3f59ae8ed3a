"""Small models, and how each ends on unmodified ExecuTorch 1.6.0 with QNN 2.51 (stock.tsv)."""

import csv
import importlib
from pathlib import Path
from typing import NamedTuple

import torch


class Run(NamedTuple):
    case: str
    target: str
    outcome: str

    @property
    def fails(self):
        return self.outcome in ("crash", "wrong", "abort")

    def build(self):
        file, name = self.case.split(":")
        torch.manual_seed(0)
        model, inputs = getattr(importlib.import_module(f"cases.{file}"), name)()
        return model.eval(), inputs


def runs(architectures=False):
    """Those of the small cases, or else of models.py, which needs the [examples] extra."""
    with Path(__file__).with_name("stock.tsv").open() as file:
        rows = [Run(**row) for row in csv.DictReader(file, delimiter="\t")]
    return [run for run in rows if run.case.startswith("models:") == architectures]
