"""A dynamic dimension at several sizes."""

import re

import pytest
import torch
from torch import nn
from torch.export import Dim

import fxmend
from fxmend import InputError
from fxmend.runtime import read_pte
from support import FP16, W8, db, module, run

LENGTH = Dim("length", max=64)
SHAPES = {"inputs": ({1: LENGTH}, {1: LENGTH})}


def pooling():
    def pooled(m, x, mask):
        rows = m.fc(x)
        return rows, (rows * mask[..., None]).sum(1) / mask.sum(1, True)

    return module(pooled, fc=nn.Linear(8, 8))


def text(length):
    return torch.randn(1, length, 8), torch.ones(1, length)


@pytest.mark.parametrize(("target", "least"), [(FP16, 50), (W8, 20)])
def test_run_picks_a_bucket_pads_and_cuts(target, least):
    model, options = pooling(), {"dynamic_shapes": SHAPES, "buckets": [4, 12], "padding": 0}
    samples = [text(n) for n in (3, 7, 12, 9)]
    lowered = fxmend.lower(model, text(6), target, calibration=samples, **options)
    assert lowered.report.ok and fxmend.diagnose(model, text(6), target, **options).ok
    assert [m.name for m in read_pte(lowered.buffer).methods] == ["forward_12", "forward_4"]
    for inputs in map(text, (2, 4, 9)):
        assert db(run(model, inputs), lowered.run(*inputs)) > least
    with pytest.raises(InputError, match="No bucket takes size 13"):
        lowered.run(*text(13))


def test_padding_that_changes_the_answers_is_not_ok():
    padding = {"inputs_0": 0, "inputs_1": 1}
    report = fxmend.lower(
        pooling(), text(6), FP16, dynamic_shapes=SHAPES, buckets=[8], padding=padding
    ).report
    assert not report.ok and "The padding changes the answers" in str(report)
    assert re.match(r"wrong: .* on a padded call of size|wrong: -?1?\d\.\d dB", str(report))


def test_an_exported_program_takes_only_its_buckets_without_padding():
    program = torch.export.export(model := pooling(), text(6), dynamic_shapes=SHAPES)
    lowered = fxmend.lower(program, target="xnnpack", buckets={"length": [3, 5]})
    assert db(run(model, inputs := text(5)), lowered.run(*inputs)) > 100
    with pytest.raises(InputError, match="Lower with padding="):
        lowered.run(*text(4))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"buckets": [4], "dynamic_shapes": None}, "a dynamic dimension, and the model has none"),
        ({"buckets": [0]}, "Give sizes"),
        ({"buckets": [128]}, "past the dimension's max"),
        ({"padding": 0}, "Give buckets too"),
        ({"buckets": [4], "padding": {"inputs_0": 0}}, "no number for `inputs_1`"),
    ],
)
def test_bad_buckets_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        fxmend.lower(pooling(), text(6), FP16, **{"dynamic_shapes": SHAPES} | options)


def test_the_bound_of_a_dim_without_max_is_reported():
    free = Dim("free")
    lowered = fxmend.lower(
        pooling(), text(6), "xnnpack", dynamic_shapes={"inputs": ({1: free}, {1: free})}
    )
    assert "takes `inputs_0` up to [1, 6, 8]" in str(lowered.report)
    with pytest.raises(InputError, match="at most"):
        lowered.run(*text(7))


def test_a_bucket_is_a_height_and_a_width_in_strides():
    model = nn.Conv2d(3, 2, 4, stride=4).eval()
    shapes = ({2: 4 * Dim("h", min=2, max=8), 3: 4 * Dim("w", min=2, max=8)},)
    options = {"dynamic_shapes": shapes, "padding": 0}
    image = torch.randn(1, 3, 12, 16)
    lowered = fxmend.lower(model, image, FP16, buckets=[(32, 16), (16, 24)], **options)
    names = [method.name for method in read_pte(lowered.buffer).methods]
    assert lowered.report.ok and names == ["forward_16x24", "forward_32x16"]
    for x in (torch.randn(1, 3, *size) for size in ((16, 24), (20, 8), (8, 20))):
        assert db(run(model, (x,)), lowered.run(x)) > 50
    assert fxmend.verify(model, lowered.buffer, [(image,)]).ok
    for buckets, cause in (([16], "2 dynamic dimensions"), ([(16, 18)], r"form 4 \* n")):
        with pytest.raises(InputError, match=cause):
            fxmend.diagnose(model, image, FP16, buckets=buckets, **options)


def test_a_small_bucket_is_calibrated_on_more_than_the_start_of_each_sample():
    samples = [(torch.linspace(0.1, 3, 16)[None] + torch.rand(1, 16) / 10,) for _ in range(8)]
    shapes, later = ({1: torch.export.Dim("length", min=2, max=16)},), samples[0][0][:, -2:]
    options = {"dynamic_shapes": shapes, "buckets": [2, 16], "calibration": samples}
    lowered = fxmend.lower(torch.nn.Tanh(), samples[0], "qnn:SM8650:8a8w", **options)
    assert lowered.report.ok and (lowered.run(later) - later.tanh()).abs().max() < 0.03


@pytest.mark.parametrize(
    ("function", "reach"), [(torch.square, 2.5), (lambda x: (x / 1.6).acos(), 1)]
)
def test_a_large_bucket_leaves_the_room_beyond_few_samples_that_the_model_takes(function, reach):
    generator = torch.Generator().manual_seed(0)
    samples = [(torch.randn(2, generator=generator).clamp(-1.5, 1.5),) for _ in range(8)]
    options = {"dynamic_shapes": {"inputs": ({0: Dim("length", max=256)},)}, "buckets": [256]}
    lowered = fxmend.lower(module(function), samples[0], W8, calibration=samples, **options)
    later = torch.linspace(-reach, reach, 256)
    assert lowered.report.ok and db([function(later)], lowered.run(later)) > 25
