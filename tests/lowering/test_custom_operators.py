"""Operators from outside ATen: ExecuTorch's own, and a user's."""

import importlib

import pytest
import torch
from torch import nn

import fxmend
from support import FP16, codes, db, module, run

LIBRARY = torch.library.Library("fxmend_test", "DEF")
LIBRARY.define("twice(Tensor x) -> Tensor")
LIBRARY.define("twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
LIBRARY.impl("twice", lambda x: x.repeat(1, 2), "CompositeExplicitAutograd")


@pytest.mark.parametrize("target", ["xnnpack", FP16])
def test_executorchs_own_attention_and_cache_are_executed(target):
    importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")

    def attend(m, x, at):
        start = at[0].item()
        torch._check(start >= 0)
        torch.ops.llama.update_cache(heads := m.fc(x), m.cache, start)
        return torch.ops.llama.custom_sdpa(heads, m.cache, m.cache, start, None, 0.0, True)

    model = module(attend, fc=nn.Linear(8, 8), cache=nn.Buffer(torch.zeros(1, 6, 2, 8)))
    calls = [(torch.randn(1, 1, 2, 8), torch.tensor([at])) for at in range(4)]
    lowered = fxmend.lower(model, calls[0], target, calibration=calls)
    assert lowered.report.ok and lowered.report.verification.executed
    with lowered.session() as session:
        assert db([run(model, call) for call in calls], [session(*call) for call in calls]) > 50


@pytest.mark.parametrize("target", ["xnnpack", FP16])
def test_a_users_operator_is_lowered_and_its_missing_kernel_named(target):
    model = module(lambda m, x: torch.ops.fxmend_test.twice(m.fc(x)).relu(), fc=nn.Linear(4, 4))
    report = fxmend.lower(model, torch.randn(3, 4), target).report
    assert report.ok and "PRG012" in codes(report) and report.placement.multiply_add_share == 1
    assert "fxmend_test::twice.out" in report.placement.cpu_kernels
    assert "no kernel for fxmend_test::twice" in report.verification.how


def test_a_worker_takes_the_same_operator_again_at_other_sizes():
    model = module(lambda m, x: torch.ops.fxmend_test.twice(m.fc(x)).relu(), fc=nn.Linear(4, 4))
    for rows, target in enumerate([FP16, "xnnpack", FP16, FP16], 2):
        assert fxmend.lower(model, torch.randn(rows, 4), target, budget=0).report.ok
