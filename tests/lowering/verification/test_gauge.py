"""Large values hide nothing: each error here is far below the whole tensor's power."""

import pytest
import torch
from torch import nn

from fxmend import Target
from fxmend.lowering.verification.gauge import Gauge
from fxmend.lowering.verification.policy import Limits
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.runtime.compare import sqnr
from support import module, run

LIMITS = Limits.of_quantizing(Target.parse("xnnpack:int8"))


def gauged(model, *samples):
    result = open_draft(capture(model, samples[0])).output.args[0][0]
    wants = [run(model, (sample,)) for sample in samples]
    return Gauge(result, wants, LIMITS), wants[0]


def noisy(want, size):
    return want + size * torch.randn_like(want)


def assigned(x):
    out = torch.zeros(8, 7)
    out[:, :4], out[:, 4:] = x[:, :4] * 640, x[:, 4:].sigmoid()
    return out


@pytest.mark.parametrize(
    "join",
    [
        lambda x: torch.cat([x * 640, x.sigmoid()], -1),
        lambda x: torch.cat([x * 640, x.sigmoid()], 0).t().flatten(),
        lambda x: torch.stack([x * 640, x.sigmoid()], 1),
        assigned,
    ],
)
def test_each_joined_part_is_measured_by_itself(join):
    gauge, want = gauged(module(join), torch.randn(8, 7))
    got = noisy(want, 1.0)
    assert sqnr(want, got) > 45
    assert gauge.worst(want, got).db < 3 and "sigmoid" in gauge.worst(want, got).where
    assert gauge.worst(want, want * 1.001).db == pytest.approx(60, abs=6)


@pytest.mark.parametrize("shape", [(32, 5), (1, 5)])
def test_small_columns_are_measured_by_themselves(shape):
    scales = torch.tensor([3e3, 3e3, 3e3, 1, 1])
    gauge, want = gauged(module(lambda x: x * scales), torch.rand(shape) + 0.5)
    worst = gauge.worst(want, noisy(want, 3.0))
    assert worst.db < 5 and worst.where == "indices 3, 4 of axis 1"


def test_values_that_are_small_by_chance_or_switched_off_are_no_region():
    for model in (nn.Linear(8, 1000), nn.Sequential(nn.Linear(8, 64), nn.Softmax(-1))):
        gauge, want = gauged(model, torch.randn(1, 8) * 5)
        got = noisy(want, 0.01 * want.square().mean().sqrt())
        assert gauge.worst(want, got).score > 35


def test_an_offset_that_all_classes_share_is_no_signal():
    model = nn.Linear(8, 50)
    nn.init.constant_(model.bias, -10)
    gauge, want = gauged(model, torch.randn(64, 8))
    got = noisy(want, 0.5)
    assert sqnr(want, got) > 25 and gauge.worst(want, got).db < 5
    assert gauge.choices(want, got).same < 0.6 * 64 and gauge.choices(want, want + 1).same == 64


def test_a_single_value_near_zero_is_measured_by_its_usual_size():
    samples = [torch.tensor([value]) for value in (0.001, 1.0, -2.0, 1.5)]
    gauge, want = gauged(module(lambda x: x * 2), *samples)
    assert gauge.worst(want, want + 0.01).db > 40
    assert gauge.worst(want, want + 1).db < 15


@pytest.mark.parametrize(("width", "is_region"), [(8, True), (384, False)])
def test_one_quiet_channel_is_a_region_only_among_few(width, is_region):
    x = torch.randn(32, width)
    x[:, 3] /= 100
    result = open_draft(capture(module(torch.neg), x)).output.args[0][0]
    ratio = Gauge(result, [x], LIMITS).worst(x, x + torch.randn(x.shape) / 100)
    assert (ratio.where == "index 3 of axis 1") == is_region
