"""Models whose way out lies in `lower` itself, or in a fix that is lent to another backend."""

import pytest
import torch
import torch.nn.functional as F

import fxmend
from fxmend.testing import check_backend
from support import FP16, db, module, run


def test_an_int64_input_of_rank_five_is_cast_on_the_cpu():
    model = module(lambda x, index: x.gather(2, index))
    inputs = torch.randn(2, 3, 4, 3, 2), torch.randint(4, (2, 3, 2, 3, 2))
    lowered = fxmend.lower(model, inputs, target=FP16)
    assert [left.op for left in lowered.report.placement.cpu_operators] == ["_to_copy"]
    assert db(run(model, inputs), lowered.run(*inputs)) > 60


def test_a_gather_on_the_cpu_gets_int64_indices():
    pick = module(lambda x, index: x.gather(1, index))
    model = module(lambda m, x, index: m.pick(x.relu(), index) * 2, pick=pick)
    inputs = torch.randn(3, 5), torch.randint(5, (3, 2))
    lowered = fxmend.lower(model, inputs, target=FP16, keep_on_cpu=["pick"])
    assert "gather" in [left.op for left in lowered.report.placement.cpu_operators]
    assert db(run(model, inputs), lowered.run(*inputs)) > 60


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool3d(x, 2),
        lambda x: F.avg_pool3d(x, 3, 2, 1, count_include_pad=False),
        lambda x: F.adaptive_avg_pool3d(x, (2, 3, 2)),
        lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"),
        lambda x: x.max().sum(0).cumsum(0),
    ],
)
def test_what_the_cpu_cannot_run_is_respelt(function):
    check_backend(module(function), torch.randn(1, 2, 4, 5, 6), "xnnpack")


@pytest.mark.parametrize(
    "function", [F.instance_norm, lambda x: F.interpolate(x, scale_factor=2, mode="bicubic")]
)
def test_what_export_decomposes_in_python_raises_no_alarm(function):
    assert fxmend.diagnose(module(function), torch.randn(1, 2, 4, 5), target="xnnpack").ok
