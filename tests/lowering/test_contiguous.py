"""A program of `lower` takes and gives contiguous tensors, however the model's lie in memory."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from fxmend import Target
from fxmend.lowering.lowered import run_program
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.isolation import undisturbed
from fxmend.runtime import read_pte
from fxmend.runtime.pte.render import render
from fxmend.troubleshooting.stock import lower_with_stock
from support import FP16, codes, db, module, run

LAST = torch.channels_last


def photo(channels=3):
    return torch.randn(1, 6, 8, channels).permute(0, 3, 1, 2)


def assert_contiguous(model, x, target, given=None):
    lowered = fxmend.lower(given or model, (x,), target, budget=0)
    (method,) = read_pte(lowered.buffer).methods
    assert lowered.report.ok and not any(v.order for v in (*method.inputs, *method.outputs))
    want = run(model, (x,))
    assert db(want, run_program(lowered.buffer, [x.contiguous()])) > 25
    assert db(want, lowered.run(x)) > 25
    return lowered


@pytest.mark.parametrize(
    ("target", "channels"), [(FP16, 3), ("xnnpack:int8", 3), ("xnnpack", 1), ("portable", 3)]
)
def test_a_permuted_example(target, channels):
    lowered = assert_contiguous(nn.Conv2d(channels, 4, 3).eval(), photo(channels), target)
    assert target == "portable" or not lowered.report.placement.cpu_operators


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.permute(0, 2, 3, 1).view(-1, 3) * 2, photo()),
        (lambda x: x.as_strided((4, 5), (7, 1)) * 2, photo()),
        (lambda x: x.relu(), torch.randn(3, 5).T),
        (lambda x: x.relu(), torch.randn(1, 3, 4, 5, 2).permute(0, 4, 1, 2, 3)),
        (lambda x: x.relu().contiguous(memory_format=LAST), photo().contiguous()),
        (lambda x: x.to(torch.float64, memory_format=LAST), photo().contiguous()),
        (lambda x: F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2), torch.randn(1, 4, 5, 6)),
        (lambda x: F.pixel_shuffle(x.permute(0, 3, 1, 2), 2), torch.randn(1, 4, 5, 8)),
        (lambda x: F.pad(x.permute(0, 3, 1, 2), [1] * 4, "reflect"), torch.randn(1, 4, 5, 8)),
        (lambda x: torch.zeros_like(x.permute(0, 3, 1, 2)) + x.sum(), torch.randn(1, 4, 5, 8)),
        (lambda x: x.transpose(0, 2).clone(), torch.randn(3, 4, 5)),
    ],
)
def test_an_exported_program_with_other_strides(function, x):
    model = module(function)
    assert_contiguous(model, x, "portable", torch.export.export(model, (x,)))


@pytest.mark.parametrize("target", ["xnnpack", FP16])
def test_an_image_that_the_model_itself_permutes(target):
    model = module(lambda x: F.pixel_shuffle(x.permute(0, 3, 1, 2), 2).relu())
    assert_contiguous(model, torch.randn(1, 4, 5, 8), target)


def test_channels_last_weights_stay_the_users():
    model = nn.Conv2d(3, 4, 3).to(memory_format=LAST).eval()
    assert_contiguous(model, photo().contiguous(), "xnnpack")
    assert model.weight.is_contiguous(memory_format=LAST)


def test_stock_is_diagnosed_shown_and_fed_in_its_own_order():
    model, x = module(torch.relu), photo()
    assert "PRG005" in codes(fxmend.diagnose(model, x, FP16))
    with undisturbed():
        made = lower_with_stock(open_draft(capture(model, x)), Target.parse("portable"))
    assert "channels-last (dim order [0, 2, 3, 1])" in render(read_pte(made.compiled.buffer))
    assert torch.equal(run_program(made.compiled.buffer, [x.contiguous()])[0], x.relu())
