"""`verify(layers=True)` names a fault that is planted in the middle of twelve layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

import fxmend
from fxmend import Target
from fxmend.cli import app
from fxmend.lowering.backends.backend import LoweringOptions
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.isolation import undisturbed
from support import FP16, W8

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.alpha = nn.LayerNorm(WIDTH), 1
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(F.relu(self.up(self.norm(x)))).add_(x, alpha=self.alpha)


def blocks():
    return nn.Sequential(*(Block() for _ in range(12))).eval(), torch.randn(1, 6, WIDTH)


def convolutions():
    layers = [nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU()) for _ in range(12)]
    for layer in layers:
        nn.init.kaiming_normal_(layer[0].weight)
    return nn.Sequential(*layers).eval(), torch.randn(1, 4, 6, 8)


def by_stock(model, x, target, dumps=False):
    """Unchecked, as an export script makes it."""
    with undisturbed():
        attempt = Attempt(Target.parse(target), LoweringOptions(dumps_tensors=dumps))
        draft = open_draft(capture(model, (x,)))
        draft = attempt.quantize(draft) if attempt.target.quantized else draft
        return attempt.lower(draft, []).compiled.buffer


def with_other_weights(model, path):
    other = copy.deepcopy(model)
    weight = other.get_submodule(path).weight
    weight.data = weight.data.flip(0) * 2
    return other


@pytest.mark.parametrize(
    ("build", "path", "target"),
    [
        (blocks, "6.down", "xnnpack"),
        (blocks, "5.up", FP16),
        (blocks, "6.down", "portable"),
        (convolutions, "6.0", "xnnpack"),
        (convolutions, "7.0", "xnnpack:int8"),
        (convolutions, "6.0", W8),
    ],
)
def test_other_weights_are_found_in_the_program_itself(build, path, target):
    model, x = build()
    buffer = by_stock(with_other_weights(model, path), x, target, dumps=True)
    report = fxmend.verify(model, buffer, [(x,)], target, layers=True)
    assert not report.ok and "the program's own" in report.notes[-1]
    assert report.first_departure.source.module == report.findings[0].source.module == path
    if not report.target.quantized:
        assert [layer for layer in report.layers if layer.departs] == [report.first_departure]
        last = report.layers[-1]
        assert last.db < 30 and last.own_db > 50


def test_a_miscompiled_operator_is_found_in_a_debug_build():
    model, x = blocks()
    model[6].alpha = 4
    report = fxmend.verify(model, by_stock(model, x, FP16), [(x,)], layers=True)
    first = report.first_departure
    assert (first.op, first.source.module) == ("add", "6") and "alpha=" in first.source.text
    assert "a debug build" in report.notes[-1] and f"first that departs is {first.node}" in str(
        report
    )


@pytest.mark.vulkan
def test_on_vulkan_a_debug_build_gives_every_tensor():
    model, x = convolutions()
    model[6][0] = nn.Conv2d(4, 4, 3, padding=1, groups=2)
    report = fxmend.verify(model, by_stock(model, x, "vulkan"), [(x,)], layers=True)
    assert [layer.source.module for layer in report.layers if layer.departs] == ["6.0"]


def test_no_layer_is_blamed_where_no_debug_build_is_as_wrong():
    model, x = nn.Sequential(Block(), Block()), blocks()[1]
    buffer = by_stock(with_other_weights(model, "1.down"), x, FP16)
    report = fxmend.verify(model, buffer, [(x,)], layers=True)
    assert not report.ok and not report.layers and "dump_intermediate_outputs" in report.notes[-1]


def test_no_layer_of_a_right_program_departs(tmp_path):
    model, x = blocks()
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    fxmend.lower(model, x, "xnnpack").save(tmp_path / "m.pte")
    line = ["verify", f"{tmp_path}/m.pt2", f"{tmp_path}/m.pte", "--layers", "--format", "json"]
    report = fxmend.Report.from_json(CliRunner().invoke(app, line).stdout)
    assert report.ok and len(report.layers) >= 12 * 4
    assert min(layer.own_db for layer in report.layers) > 100
