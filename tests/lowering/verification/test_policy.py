"""What the comparison must not excuse, and what the first line says."""

import copy
import math
import re

import pytest
import torch
from torch import nn

import fxmend
from fxmend import FxmendError, Report
from support import W8, W16, first_line, lowered_on, module


def rows(width=16, count=4, height=32):
    return [(torch.randn(height, width),) for _ in range(count)]


def held_against(model, other, samples, target=None, **options):
    """The report of `verify` for the model, on an exact program of the other function."""
    buffer = fxmend.lower(module(other), samples[0], "portable", verify=False).buffer
    return fxmend.verify(module(model), buffer, samples, target, **options)


@pytest.mark.parametrize(
    ("model", "other"),
    [
        (lambda x: x.masked_fill(x > 1, math.nan), lambda x: x.masked_fill(x > 1, 3.0)),
        (lambda x: x.sqrt(), lambda x: x.abs().sqrt()),
        (lambda x: torch.cat([x, x[:, :1] - 3e6], 1), lambda x: torch.cat([x, x[:, :1] - 1e4], 1)),
        (lambda x: x * 1e-9, lambda x: x * 0.0),
        (lambda x: (x * 4).exp(), lambda x: (x * 4).exp().clamp_min(1e-2)),
    ],
    ids=["written NaN", "computed NaN", "a column like a fill", "tiny values", "decades"],
)
def test_a_wrong_program_fails(model, other):
    assert held_against(model, model, samples := rows()).ok
    assert first_line(held_against(model, other, samples)).startswith("wrong")


def test_a_tolerance_is_held_as_given_on_a_wide_output():
    def offset(x):
        return x + 10 ** (-35 / 20)

    samples = rows(width=20000, height=1)
    assert held_against(lambda x: x * 1.0, offset, samples, tolerance=34).ok
    assert not held_against(lambda x: x * 1.0, offset, samples, tolerance=36).ok


def test_near_ties_excuse_only_a_small_share_and_are_counted():
    model, samples = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))), rows(64, 8)
    model = module(lambda m, x: m.net(x).argmax(-1), net=model)
    report = lowered_on(model, samples, "xnnpack:8da4w", mixed_precision=False).report
    (output,) = report.verification.outputs
    assert output.agreement < 0.88 and not report.ok
    report = lowered_on(model, samples, "xnnpack:8da8w", mixed_precision=False).report
    (excused,) = report.verification.excused
    assert report.ok and "nearly ties" in excused.reason and 0 < excused.count < excused.total / 20


def test_the_order_of_classes_decides_where_the_ratio_would_pass():
    model, samples = nn.Linear(16, 100), rows(count=8)
    other = copy.deepcopy(model)
    other.weight.data += torch.randn(100, 16) * 0.02
    buffer = fxmend.lower(other, samples[0], "portable", verify=False).buffer
    report = fxmend.verify(model, buffer, samples, "xnnpack:8da4w")
    (output,) = report.verification.outputs
    assert output.db > output.required_db and not report.ok
    assert "top class" in first_line(report)


def test_sixteen_bits_have_a_floor_of_their_own():
    model, samples = nn.Linear(16, 16), rows()
    floors = [lowered_on(model, samples, t).report.verification.outputs[0] for t in (W8, W16)]
    assert [floor.required_db for floor in floors] == [18, 20]


def test_the_first_line_scores_samples_that_were_kept_back():
    model, samples = nn.Linear(16, 10), rows(count=16, height=1)
    report = lowered_on(model, samples, "xnnpack:int8").report
    assert re.match(
        r"right: same top class on \d of 4 held-out samples \(at least \d+%", first_line(report)
    )
    assert report.verified and Report.from_json(report.to_json()) == report
    few = lowered_on(model, samples[:2], "xnnpack:int8").report
    assert not few.verification.held_out and "that it was fitted to" in first_line(few)


def test_a_program_that_passes_with_much_noise_is_called_lossy():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(6)), nn.Tanh())
    report = lowered_on(model, rows(64), "xnnpack:8da4w", mixed_precision=False).report
    assert report.ok and 14 < report.verification.db < 20
    assert re.match(r"lossy: .* dB \(an error of \d+%\)", first_line(report))


def test_a_program_that_was_not_executed_is_not_verified_and_meets_no_tolerance():
    model, (example,) = nn.Linear(16, 4), rows(count=1)
    report = fxmend.lower(model, example, "xnnpack", verify=False).report
    assert report.ok and not report.verified
    with pytest.raises(FxmendError, match="tolerance"):
        fxmend.lower(model, example, "xnnpack", verify=False, tolerance=40)


@pytest.mark.parametrize(("lead", "is_right"), [(0, False), (8, True)])
def test_the_same_noise_fails_a_vocabulary_only_where_other_tokens_would_win(lead, is_right):
    samples = [(torch.rand(8, 20000) * 4,) for _ in range(8)]
    for (logits,) in samples:
        logits[:, :3] += lead

    def noisy(x):
        return x.log_softmax(-1) + (x * 1000).sin() / 10

    report = held_against(lambda x: x.log_softmax(-1), noisy, samples, "xnnpack:8da4w")
    (output,) = report.verification.outputs
    assert output.db > output.required_db and report.ok == is_right
    assert is_right or "strays from the model's 3 likeliest tokens" in first_line(report)
