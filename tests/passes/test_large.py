"""Resizes, pools and pads at the sizes of real models run whole on the NPU, from a small file."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from fxmend import Effect
from support import FP16, W8, db, module, on_stock, run

SPEECH = (1, 2, 16_000)
LARGE = {
    "linear": (lambda x: F.interpolate(x, 24_000, mode="linear"), SPEECH),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), SPEECH),
    "antialiased": (
        lambda x: F.interpolate(x, (96, 128), mode="bicubic", antialias=True),
        (1, 3, 240, 320),
    ),
    "smoothed": (lambda x: F.avg_pool1d(x, 5, 1, 2, count_include_pad=False), (1, 2, 2_000)),
    "adaptive_average": (lambda x: F.adaptive_avg_pool1d(x, 3_000), SPEECH),
    "adaptive_max": (lambda x: F.adaptive_max_pool1d(x, 3_000), SPEECH),
    "replicated": (lambda x: F.pad(x, (200, 200), "replicate"), SPEECH),
}


@pytest.mark.parametrize("target", [FP16, W8])
@pytest.mark.parametrize("name", LARGE)
def test_a_large_operator_stays_small_and_on_the_npu(name, target):
    function, shape = LARGE[name]
    x = torch.randn(shape)
    lowered = fxmend.lower(module(function), x, target, strict=True, budget=0)
    assert lowered.report.placement.delegate_calls == {"QnnBackend": 1}
    assert len(lowered.buffer) < 2 * 2**20
    assert db(function(x), lowered.run(x)) > (55 if target == FP16 else 28)


@pytest.mark.parametrize(
    ("function", "shape", "effect"),
    [
        (lambda x: F.interpolate(x, 33), (1, 2, 100), Effect.WRONG_RESULT),
        (lambda x: F.interpolate(x, 3300), (1, 2, 1100), Effect.CRASH),
        (lambda x: F.interpolate(x, 53), (1, 2, 88), None),
        (nn.AvgPool1d(5, 1, 2, count_include_pad=False), (1, 4, 256), Effect.WRONG_RESULT),
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), (1, 8, 32, 32), Effect.WRONG_RESULT),
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), (1, 32, 32, 32), None),
    ],
)
def test_faults_that_only_size_brings_are_found_and_mended(function, shape, effect):
    model, inputs = module(function), (torch.randn(shape),)
    repaired = fxmend.repair(model, inputs, FP16)
    assert on_stock(model, inputs, FP16).effect is effect
    assert {finding.effect for finding in repaired.report.findings} == {effect} - {None}
    assert on_stock(repaired.program, inputs, FP16).effect is None


@pytest.mark.parametrize(
    ("layer", "code"),
    [
        (nn.Conv2d(4, 4, 3, 2, 2, 2, groups=4), "CNV005"),
        (nn.Conv2d(4, 4, 3, 4, 2, 2, groups=4), "CNV005"),
        (nn.Conv2d(4, 8, 3, 1, 2, 2, groups=4), "CNV005"),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), "CNV011"),
        (nn.ConvTranspose2d(10, 15, 3, 2, 1, 1, groups=5, dilation=2), "CNV011"),
        (nn.ConvTranspose2d(10, 15, 5, 4, 1, 1, groups=5), "CNV011"),
    ],
)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_nan_reaches_only_the_windows_that_read_it(layer, code, value):
    x = torch.randn(1, layer.in_channels, 13, 14)
    repaired = fxmend.repair(layer, x, W8, select=[code])
    assert [u.code for p in repaired.report.passes for u in (*p.fallbacks, *p.tidied)] == [code]
    x[0, 1, 4, 6] = x[0, 2, 7, 7] = value
    torch.testing.assert_close(
        run(repaired.program.module(), (x,)), run(layer, (x,)), equal_nan=True
    )


def test_a_pad_value_that_is_clipped_a_little_is_reported():
    model = module(lambda x: F.pad(x.clamp(-1, 1), (2, 2), value=1.15))
    assert "PAD004" in {f.code for f in fxmend.diagnose(model, torch.randn(4, 50), W8).findings}
