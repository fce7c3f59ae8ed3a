"""What a call costs: estimated from the graph, and measured where that can be done."""

import json

import pytest
import torch
import torchvision
from torch import nn

import fxmend
from support import FP16, W8, W16, module

IMAGE = torch.zeros(1, 3, 224, 224)


def milliseconds(model, x, target=FP16):
    return fxmend.diagnose(model.eval(), x, target).cost.milliseconds


@pytest.mark.parametrize(
    ("name", "published"),
    [("resnet18", {FP16: 0.916, W8: 0.387}), ("mobilenet_v2", {FP16: 0.605, W8: 0.308})],
)
def test_the_range_holds_the_times_that_qualcomm_published(name, published):
    program = torch.export.export(torchvision.models.get_model(name).eval(), (IMAGE,))
    costs = {target: fxmend.diagnose(program, target=target).cost for target in (*published, W16)}
    assert all(costs[target].low < time < costs[target].high for target, time in published.items())
    assert costs[W8].milliseconds < costs[W16].milliseconds <= costs[FP16].milliseconds


def test_channels_cost_in_tiles_of_32():
    def with_channels(count):
        layers = nn.Sequential(*(nn.Conv2d(count, count, 3, padding=1) for _ in range(8)))
        return milliseconds(layers, torch.zeros(1, count, 128, 128))

    assert with_channels(20) > 0.9 * with_channels(32) and with_channels(33) > 1.7 * with_channels(
        32
    )


def test_the_costliest_line_comes_first_and_every_format_calls_it_an_estimate():
    def forward(m, x):
        x = m.light(x)
        return m.heavy(x)

    model = module(forward, light=nn.Conv2d(32, 32, 1), heavy=nn.Conv2d(32, 512, 3))
    report = fxmend.diagnose(model, torch.zeros(1, 32, 64, 64), FP16)
    assert [line.source.module for line in report.cost.lines] == ["heavy", "light"]
    assert "m.heavy(x)" in report.cost.lines[0].source.text and not report.cost.measured
    for text in (str(report), report.render("html")):
        assert f"an estimated {report.cost.milliseconds:g} ms" in text and "SM8650" in text
    assert report.render("html").count('<rect class="program" data-node') == 2
    assert fxmend.Report.from_json(report.to_json()).cost == report.cost
    assert json.loads(report.to_json())["cost"]["measured"] is False


def test_an_older_chip_is_scaled_and_the_report_says_how():
    model, x = nn.Conv2d(32, 32, 3).eval(), torch.zeros(1, 32, 64, 64)
    old, fitted = (fxmend.diagnose(model, x, t).cost for t in ("qnn:QCM6490:8a8w", W8))
    assert old.milliseconds > 3 * fitted.milliseconds and "assumed 4.9 for HTP v68" in old.basis
    assert old.high / old.low > fitted.high / fitted.low


def test_a_crossing_to_the_cpu_is_charged_to_the_line_that_causes_it():
    layers = {"first": nn.Linear(8, 8), "middle": nn.Tanh(), "last": nn.Linear(8, 8)}
    model, x = module(lambda m, x: m.last(m.middle(m.first(x))), **layers), torch.randn(2, 8)
    usual, split = (fxmend.lower(model, x, FP16, keep_on_cpu=k).report for k in ([], "middle"))
    assert (usual.cost.crossings, split.cost.crossings) == (1, len(split.placement.partitions))
    assert split.cost.milliseconds > 1.9 * usual.cost.milliseconds
    assert split.cost.lines[0].on_cpu and split.cost.lines[0].operators == {"tanh": 1}


def test_partitions_that_cost_more_than_they_save_go_back_to_the_cpu():
    def forward(m, x):
        x = m.linear(x)
        for _ in range(8):
            x = m.pinned(x) + 0.5
        return x

    model, x = module(forward, linear=nn.Linear(8, 8), pinned=nn.Tanh()), torch.randn(2, 8)
    report = fxmend.lower(model, x, FP16, keep_on_cpu="pinned").report
    assert report.ok and [part.multiply_adds for part in report.placement.partitions] == [128]
    assert any("by estimate" in operator.reason for operator in report.placement.cpu_operators)


def test_on_xnnpack_the_time_is_measured():
    model, x = nn.Linear(64, 64).eval(), torch.randn(2, 64)
    report = fxmend.lower(model, x, "xnnpack").report
    assert report.cost.measured and report.cost.low == report.cost.milliseconds > 0
    assert "measured on this machine's CPU" in str(report)
    assert not fxmend.lower(model, x, "xnnpack", verify=False).report.cost.measured


def test_of_several_methods_the_slowest_counts():
    models = {"small": nn.Conv2d(32, 32, 1).eval(), "large": nn.Conv2d(32, 512, 3).eval()}
    report = fxmend.diagnose(models, dict.fromkeys(models, torch.zeros(1, 32, 64, 64)), FP16)
    cost = report.cost
    assert cost.milliseconds == cost.by_method["large"] > cost.by_method["small"]
    assert "a call of large" in str(report)
