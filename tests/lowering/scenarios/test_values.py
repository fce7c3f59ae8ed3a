"""A program is right on values that its graph announces, or that few samples do not span."""

import math

import pytest
import torch
from torch import nn

from support import FP16, W8, W16, first_line, lowered_on, module, pairs


def readings(count, gaps=0.0):
    holed = (torch.randn(4, 16).clamp(-2, 2) for _ in range(count))
    return [(x.masked_fill(torch.rand(4, 16) < gaps, math.nan),) for x in holed]


@pytest.mark.parametrize(
    ("forward", "target"),
    [
        (lambda m, x: m.fc(torch.where(x.isnan(), 0.0, x)), W16),
        (lambda m, x: m.fc(m.fc(x).nan_to_num()), FP16),
        (lambda m, x: m.fc(torch.where((x * 2).isfinite(), x, 0.0)), "xnnpack:int8"),
    ],
)
def test_a_model_that_tests_for_nan_takes_it(forward, target):
    model = module(forward, fc=nn.Linear(16, 16))
    lowered = lowered_on(model, readings(8), target)
    want, got = pairs(model, lowered, readings(4, gaps=0.05))
    assert "NaN in" in first_line(lowered.report) and (want - got).abs().max() < 0.08
    assert lowered.report.placement.multiply_add_share == 1


@pytest.mark.parametrize("target", [FP16, W8])
def test_a_model_that_writes_nan_gives_it(target):
    model = module(lambda m, x: m.fc(x).masked_fill(x > 1, math.nan) * 2, fc=nn.Linear(16, 16))
    want, got = pairs(model, lowered_on(model, readings(4), target), readings(4))
    assert want.isnan().any() and torch.allclose(want, got, 0, 0.1, equal_nan=True)


@pytest.mark.parametrize("target", [FP16, W8])
def test_a_time_step_may_be_far_larger_than_the_examples(target):
    rates = nn.Buffer(10000 ** -(torch.arange(16) / 16))
    model = module(lambda m, x, t: m.fc(x) + (t * m.rates).sin(), fc=nn.Linear(16, 16), rates=rates)
    samples = [(x, torch.ones(1)) for (x,) in readings(4)]
    calls = [(samples[0][0], torch.tensor([t])) for t in (999.0, 761.0)]
    want, got = pairs(model, lowered_on(model, samples, target), calls)
    assert (want - got).abs().max() < 0.08


@pytest.mark.parametrize("target", [W8, "xnnpack:int8"])
def test_one_number_is_not_clipped_to_what_eight_samples_gave(target):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)).eval()
    samples = [(torch.randn(1, 16),) for _ in range(8)]
    lowered = lowered_on(model, samples, target, mixed_precision=False)
    want, got = pairs(model, lowered, [(torch.randn(1, 16).clamp(-2, 2),) for _ in range(200)])
    assert (want - got).abs().max() < 0.04


def test_a_stream_made_of_few_samples_takes_no_headroom_away():
    def step(m, x):
        return m.fc(x) + m.last.copy_(m.last * 0.5 + x)

    model = module(step, fc=nn.Linear(4, 4), last=nn.Buffer(torch.zeros(1, 4)))
    samples = [(torch.randn(1, 4).clamp(-1, 1),) for _ in range(8)]
    lowered = lowered_on(model, samples, "xnnpack:int8", mixed_precision=False)
    want, got = pairs(model, lowered, [(torch.tensor([[1.8, -1.8, 0, 0]]),)])
    assert (want - got).abs().max() < 0.1


@pytest.mark.parametrize("target", [W8, "xnnpack:int8"])
def test_a_steep_function_is_not_clipped_within_the_range_that_is_stated(target):
    model, samples = module(lambda x: x * x * x), [(torch.randn(1, 24),) for _ in range(8)]
    lowered = lowered_on(model, samples, target, mixed_precision=False)
    low, high = map(float, lowered.report.assumptions[0].text.split()[-3::2])
    assert all(low < x.min() and x.max() < high for (x,) in samples[:6])
    want, got = pairs(model, lowered, [(torch.linspace(low, high, 24)[None],)])
    assert (want - got).abs().max() < 0.06 * want.abs().max()


@pytest.mark.parametrize("function", [torch.log, lambda x: (1 - x).sqrt()])
def test_rare_values_stay_where_the_model_is_defined(function):
    samples = [(torch.rand(1, 16) * 0.9 + 0.09,) for _ in range(8)]
    lowered = lowered_on(module(function), samples, W8)
    want, got = pairs(module(function), lowered, samples)
    assert lowered.report.ok and (want - got).abs().max() < 0.05
