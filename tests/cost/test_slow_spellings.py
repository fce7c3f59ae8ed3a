"""Slow spellings: each rewrite is exact, and for HTP, QNN's own count of bytes agrees with it."""

import logging
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from fxmend.lowering.worker.client import submit
from fxmend.passes.rules.slow_on_htp import SlowOnHtp
from support import FP16, Specs, codes, db, module, operators, run

REWRITTEN = [rule for rule in SlowOnHtp().preconditions if rule.has_fix]


@pytest.mark.parametrize("rule", REWRITTEN, ids=lambda rule: rule.code)
def test_qnn_moves_fewer_bytes_with_the_rewrite(rule, caplog):
    specs, moved = submit(Specs("SM8650", {"use_fp16": True, "debug": True}), 60), []
    for ignore in ([rule.code], []):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "fxmend"):
            options = {"compiler_specs": specs, "verify": False, "ignore": ignore}
            fxmend.lower(*rule.witness.build(), FP16, **options)
        moved.append(sum(map(int, re.findall(r"_total_bytes=(\d+)", caplog.text))))
    assert 0 < moved[1] < 0.8 * moved[0]
    assert "Source: Qualcomm" in rule.documentation


def test_a_tall_network_is_turned_once_with_its_norms_and_sums():
    def forward(m, x):
        x = m.norm(m.first(x)).relu()
        return x + m.second(x)

    first, second = nn.Conv2d(4, 8, (5, 1), (2, 1)), nn.Conv2d(8, 8, (3, 1), padding=(1, 0))
    model = module(forward, first=first, norm=nn.BatchNorm2d(8), second=second)
    x = (torch.randn(1, 4, 1200, 1),)
    fixed = fxmend.repair(model, x, FP16, select=["SLW"])
    assert operators(fixed.program).count("aten.reshape.default") <= 2
    assert db(run(model, x), run(fixed.program.module(), x)) > 100


@pytest.mark.parametrize(
    ("spelling", "is_found"),
    [
        (lambda x: torch.cat([(x[:, c].unsqueeze(1) - c) / 0.3 + 2 for c in range(3)], 1), True),
        (lambda x: torch.stack([x[:, c] * 2 for c in range(3)], 1), True),
        (lambda x: torch.stack([x[:, c] * 2 for c in (2, 1, 0)], 1), False),
        (lambda x: torch.stack([2 - x[:, c].abs() for c in range(3)], 1), False),
    ],
)
def test_channels_that_are_scaled_one_by_one(spelling, is_found):
    model, x = module(spelling), (torch.randn(1, 3, 192, 192),)
    fixed = fxmend.repair(model, x, FP16, select=["SLW"])
    assert codes(fixed.report) == ({"SLW002"} if is_found else set())
    assert db(run(model, x), run(fixed.program.module(), x)) > 100


@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((7, 7), {"padding": 3}),
        ((7, 7), {"stride": 2, "bias": False}),
        ((9, 9), {"padding": "same", "dilation": 2}),
        ((6, 6), {"padding": 1}),
        ((3, 11), {"padding": (1, 5)}),
        ((31,), {"padding": 15}),
    ],
)
@pytest.mark.parametrize("has_norm", [False, True])
def test_a_large_depthwise_window_is_split_exactly(window, options, has_norm):
    is_image = len(window) == 2
    conv = (nn.Conv2d if is_image else nn.Conv1d)(16, 16, window, groups=16, **options)
    norm = (nn.BatchNorm2d if is_image else nn.BatchNorm1d)(16)
    for statistic in (norm.running_mean, norm.running_var, norm.weight.data):
        statistic.uniform_(0.5, 2)
    model = nn.Sequential(conv, norm if has_norm else nn.Tanh()).eval()
    x = (torch.randn(1, 16, *((45, 48) if is_image else (600,))),)
    fixed = fxmend.repair(model, x, "xnnpack")
    assert [(f.code, f.stands) for f in fixed.report.findings] == [("SLW004", False)]
    assert db(run(model, x), run(fixed.program.module(), x)) > 100
    calls = (node for node in fixed.program.graph.nodes if "aten.conv" in str(node.target))
    assert all(node.args[1].meta["val"][0].numel() <= 25 for node in calls)


@pytest.mark.parametrize("is_affine", [True, False])
def test_a_norm_over_channels_needs_no_permute_on_xnnpack(is_affine):
    def block(m, x):
        return m.norm(m.conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).relu()

    norm = nn.LayerNorm(8, elementwise_affine=is_affine)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    model, x = module(block, conv=nn.Conv2d(3, 8, 3), norm=norm), (torch.randn(2, 3, 9, 7),)
    assert "permute" not in str(fxmend.repair(model, x, "xnnpack").program.graph)
    lowered = fxmend.lower(model, x, "xnnpack", strict=True)
    assert db(run(model, x), lowered.run(*x)) > 100


@pytest.mark.parametrize("target", ["xnnpack:int8", "xnnpack:8da8w"])
def test_what_the_quantizer_leaves_in_float_stays_on_xnnpack(target):
    def block(m, x):
        x = m.of_channels(m.conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        tokens = m.mix(x * F.hardsigmoid(x)).flatten(2).transpose(1, 2)
        heads = m.heads(m.norm(tokens)).reshape(1, -1, 2, 8).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        return tokens + m.out(attended.transpose(1, 2).reshape(1, -1, 16))

    layers = {"conv": nn.Conv2d(3, 16, 3), "mix": nn.Conv2d(16, 16, 1)}
    layers |= {"of_channels": nn.LayerNorm(16), "norm": nn.LayerNorm(16)}
    model = module(block, **layers, heads=nn.Linear(16, 16), out=nn.Linear(16, 16))
    *samples, later = [(torch.randn(1, 3, 8, 8),) for _ in range(9)]
    lowered = fxmend.lower(model, samples[0], target, calibration=samples)
    assert lowered.report.ok and not lowered.report.placement.cpu_operators
    assert {f.code for f in lowered.report.findings} == {"OPS009", "OPS010", "OPS011"}
    assert db(run(model, later), lowered.run(*later)) > 25


def test_a_slow_finding_is_no_alarm_and_stands_in_a_right_program():
    model, x = nn.Conv2d(4, 4, 1).eval(), torch.randn(1, 4, 192, 192)
    report = fxmend.lower(model, x, FP16).report
    assert report.ok and [(f.effect, f.stands) for f in report.findings] == [("slow", True)]
