"""One line may call many modules, and a baseline knows a fault only where it saw it."""

import json

import pytest
import torch
from torch import nn

import fxmend
from support import FP16


class Backbone(nn.Module):
    """All its faults lie on one line."""

    def __init__(self, **stacks):
        super().__init__()
        self.stacks = nn.ModuleDict(
            {
                name: nn.ModuleList(nn.Unfold(3, dilation=dilation) for dilation in dilations)
                for name, dilations in stacks.items()
            }
        )

    def forward(self, x):
        return [layer(x) for stack in self.stacks.values() for layer in stack]


def known(baseline, **stacks):
    report = fxmend.diagnose(Backbone(**stacks), torch.ones(1, 2, 9, 9), FP16, select=["COL002"])
    if not baseline.exists():
        report.save_baseline(baseline)
    (finding,) = report.against(baseline).findings
    return finding.known


@pytest.mark.parametrize(
    ("later", "is_known"),
    [
        ({"stem": [2, 1]}, True),
        ({"stem": [2, 1, 2]}, True),
        ({"stem": [2, 2]}, False),
        ({"stem": [2, 1], "head": [2]}, False),
        ({"head": [2]}, False),
    ],
)
def test_only_a_further_layer_is_known(tmp_path, later, is_known):
    assert known(file := tmp_path / "known.json", stem=[2, 1])
    assert known(file, **later) is is_known


def test_a_baseline_without_modules_knows_the_line(tmp_path):
    known(file := tmp_path / "known.json", stem=[2])
    document = json.loads(file.read_text())
    for entry in document["accepted"]:
        del entry["modules"], entry["sound"]
    file.write_text(json.dumps(document))
    assert known(file, stem=[2], head=[2])
