"""HTP's fp16 sigmoid is coarse, and the recovery loop knows a finer one."""

import pytest
import torch
import torch.nn.functional as F

import fxmend
from support import FP16, db, module


def test_the_low_scores_of_an_empty_scene_stay_on_the_npu():
    model, (x, later) = module(lambda x: (x - 11).sigmoid()), torch.randn(2, 4, 50) / 2
    lowered = fxmend.lower(model, x, FP16, strict=True)
    assert db(model(later), lowered.run(later)) > 35


def test_errors_that_add_up_are_mended_at_once_and_replayed():
    model = module(lambda x: sum(F.silu(x - 6 - step / 50) for step in range(30)))
    (x, later), steps = torch.randn(2, 4, 50) / 8, []
    lowered = fxmend.lower(model, x, FP16, strict=True, tolerance=45, progress=steps.append)
    assert len([step for step in steps if step.startswith("probe")]) == 1
    replayed = fxmend.lower(model, x, FP16, tolerance=45, recipe=lowered.recipe)
    assert db(model(later), replayed.run(later)) > 45


def test_a_narrow_pass_is_widened():
    model, x = module(lambda x: F.silu(x - 4)), torch.randn(4, 50) / 8
    plain = fxmend.lower(model, x, FP16, tolerance=10).report.verification.outputs[0].db
    lowered = fxmend.lower(model, x, FP16, tolerance=plain - 2, strict=True)
    assert db(model(x), lowered.run(x)) > plain + 6


@pytest.mark.parametrize("layer", [torch.nn.GRUCell, torch.nn.LSTM])
def test_the_coarse_tanh_in_a_recurrence_is_rounding_and_no_miscompile(layer):
    model, x = layer(32, 32), torch.randn(4, 32) / 10
    lowered = fxmend.lower(model, x, FP16, strict=True, budget=0)
    assert lowered.report.ok and db(model(x), lowered.run(x)) > 30
