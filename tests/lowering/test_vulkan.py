"""Vulkan programs are executed where there is a runtime: `pytest -m vulkan`."""

import copy

import pytest
import torch
from torch import nn

import fxmend
from cases import runs
from cases.founding import vulkan_add
from fxmend import Target
from fxmend.troubleshooting.doctor.examine import examine
from support import db, in_order, module, run

pytestmark = pytest.mark.vulkan
CASES = {each.case: each for each in runs() if not each.case.startswith("quantized")}


def test_the_doctor_names_the_device():
    checkup = examine(Target.parse("vulkan"), lambda _: None)
    assert checkup.healthy and "executed on Vulkan on this machine's" in str(checkup)


@pytest.mark.parametrize(
    ("target", "least", "most"), [("vulkan", 100, 200), ("vulkan:fp16", 45, 90)]
)
def test_a_program_is_executed_at_its_precision(target, least, most):
    assert fxmend.lower(*vulkan_add(), target).report.verification.executed
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 5))
    x, later = torch.randn(2, 1, 3, 8, 8)
    lowered = fxmend.lower(model, x, target, strict=True)
    assert lowered.report.ok and least < db(model(later), lowered.run(later)) < most
    assert fxmend.verify(model, lowered.buffer, [(later,)], target).ok


def test_state_lasts():
    model = module(lambda m, x: m.total.add_(x.relu()), total=nn.Buffer(torch.ones(2, 3)))
    calls, twin = [(x,) for x in torch.randn(3, 2, 3)], copy.deepcopy(model)
    lowered = fxmend.lower(model, calls[0], "vulkan", budget=0)
    assert db([run(twin, call).clone() for call in calls], in_order(lowered, calls)) > 100


@pytest.mark.parametrize("unary", [torch.rsqrt, torch.log10])
@pytest.mark.parametrize("layer", [nn.Linear(5, 4), nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 3)])
def test_no_infinity_stays_in_a_texels_padding(unary, layer):
    model = module(lambda m, x: m.layer(unary(x).sin() * 2), layer=layer)
    x = torch.rand(1, 3, 5, 5) + 0.5
    assert [finding.code for finding in fxmend.diagnose(model, x, "vulkan").findings] == ["VLK027"]
    assert db(model(x), fxmend.lower(model, x, "vulkan", budget=0, strict=True).run(x)) > 100


@pytest.mark.parametrize("case", CASES)
def test_each_small_case_is_right(case):
    model, inputs = CASES[case].build()
    lowered = fxmend.lower(model, inputs, "vulkan")
    assert lowered.report.ok and lowered.report.verification.executed
    assert db(run(model, inputs), lowered.run(*map(torch.clone, inputs))) > 30
