"""`diagnose` against how each small case really ends on unmodified ExecuTorch."""

import itertools

import pytest
import torch
from torch import nn

import fxmend
from cases import founding, runs
from support import FP16, W8, build, db, module, operators, run

BY_CASE = {case: list(some) for case, some in itertools.groupby(sorted(runs()), lambda r: r.case)}


@pytest.mark.parametrize("case", BY_CASE)
def test_an_alarm_is_raised_just_where_stock_fails(case):
    model, inputs = BY_CASE[case][0].build()
    for recorded in BY_CASE[case]:
        report = fxmend.diagnose(model, inputs, target=recorded.target)
        assert report.ok != recorded.fails, (recorded, report.findings)
        assert not report.unchecked


@pytest.mark.parametrize("target", [FP16, "qnn:QCM6490:8a8w"])
@pytest.mark.parametrize("case", [founding.stereo_upsampler_dilated, founding.detector_rank_drop])
def test_the_founding_reports_lower_whole(case, target):
    model, inputs = build(case)
    lowered = fxmend.lower(model, inputs, target=target, strict=True)
    assert lowered.report.placement.delegate_calls == {"QnnBackend": 1}
    assert {finding.status for finding in lowered.report.findings} == {"repaired"}
    assert db(run(model, inputs), lowered.run(*inputs)) > 30


@pytest.mark.parametrize("target", [FP16, W8])
def test_several_outputs_keep_their_order(target):
    model, inputs = build(founding.stereo_upsampler_dilated)
    model.fn = lambda m, x: (m.conv(x), x.relu(), m.conv(x).sum(1), x.mT.contiguous().mT * 2)
    lowered = fxmend.lower(model, inputs, target=target, select=(), strict=True)
    assert not lowered.report.findings
    assert db(run(model, inputs), lowered.run(*inputs)) > 30


def test_tanh_after_each_convolution_keeps_its_precision():
    layers = [layer for _ in range(8) for layer in (nn.Conv2d(3, 3, 3, bias=False), nn.Tanh())]
    lowered = fxmend.lower(nn.Sequential(*layers), torch.randn(1, 3, 20, 20), FP16, budget=0)
    assert lowered.report.verification.db > 50


@pytest.mark.parametrize("factor", [-7, -1, 1, 2, 5, 768])
def test_integers_are_multiplied_without_a_product(factor):
    model, inputs = module(lambda i: factor * i), (torch.arange(-6, 6),)
    program = fxmend.repair(model, inputs, FP16).program
    assert "aten.mul.Tensor" not in operators(program)
    assert torch.equal(program.module()(*inputs), model(*inputs))


@pytest.mark.parametrize(
    "recorded", [r for r in runs() if r.target == "xnnpack" and not r.fails], ids=lambda r: r.case
)
def test_a_fallback_on_xnnpack_is_foreseen_only_where_there_is_one(recorded):
    findings = fxmend.diagnose(*recorded.build(), target="xnnpack").findings
    assert not findings or recorded.outcome == "fallback", findings
