"""A recipe replays a lowering with no search, and may be edited."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from fxmend import InputError
from fxmend.lowering.toolchain.find import worker_environment
from support import FP16, W8, module

STORED = Path(__file__).parents[2] / "released" / "recipe-1.json"
WITH_QUANT_RECIPE = """\
import torch
from executorch.backends.qualcomm.quantizer.quant_recipe import QuantGranularity, QuantRecipe
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from torchao.quantization.pt2e import MinMaxObserver

import fxmend

quantizer = QnnQuantizer()
recipe = QuantRecipe(QuantDtype.use_8a8w, False, MinMaxObserver, QuantGranularity.PER_TENSOR)
quantizer.set_recipe(recipe)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).eval()
ranges = [
    fxmend.lower(model, torch.randn(9, 8), "qnn:SM8650:8a8w", quantizer=quantizer, keep_float=kept)
    .recipe["methods"]["forward"]["ranges"]
    for kept in ([], ["1"])
]
assert "linear_1@8" in ranges[0] and "linear_1@8" not in ranges[1], ranges
"""


def detector(classes=3):
    def detect(m, x):
        return torch.cat([m.box(x).sigmoid() * 640, m.cls(x).sigmoid()], -1)

    torch.manual_seed(0)
    model = module(detect, box=nn.Linear(16, 4), cls=nn.Linear(16, classes))
    return model, [(torch.randn(1, 32, 16),) for _ in range(4)]


@pytest.mark.parametrize("target", [W8, "xnnpack:int8"])
def test_a_replay_needs_neither_search_nor_calibration(target, tmp_path):
    (model, samples), steps = detector(), []
    first = fxmend.lower(model, samples[0], target, calibration=samples)
    first.save_recipe(path := tmp_path / "recipe.json")
    assert json.loads(path.read_text()) == first.recipe
    assert first.recipe["methods"]["forward"]["precisions"]
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    again = fxmend.lower(model, samples[0], target, recipe=path, progress=steps.append)
    assert again.report.ok and again.report.verification.executed and again.report.lifted
    assert steps == ["repairing", "quantizing", "lowering and executing"]
    assert torch.equal(again.run(*samples[3]), first.run(*samples[3]))
    assert again.recipe == first.recipe


def test_a_stored_recipe_replays_and_an_edit_takes_effect():
    (model, samples), recipe = detector(), json.loads(STORED.read_text())
    assert fxmend.lower(model, samples[0], W8, recipe=recipe).report.ok
    recipe["methods"]["forward"]["ranges"]["inputs_0@8"] = [-0.5, 0.5]
    report = fxmend.lower(model, samples[0], W8, recipe=json.dumps(recipe)).report
    assert not report.ok and "from -0.502 to 0.498" in report.assumptions[0].text


def test_a_released_recipe_replays_where_a_newer_rule_replaces_its_tensors():
    def step(m, x):
        return m.b(m.l.mul_(0.9).add_(0.1 * m.a(x)) + x)

    model = module(step, a=nn.Linear(16, 16), b=nn.Linear(16, 16), l=nn.Buffer(torch.zeros(4, 16)))
    samples, recipe = [(torch.randn(4, 16) / 2,)] * 2, STORED.with_name("recipe-1-state.json")
    lowered = fxmend.lower(model, samples[0], "xnnpack:int8", calibration=samples, recipe=recipe)
    assert lowered.report.ok and "add_tensor, mul_tensor fit no tensor" in lowered.report.notes[0]
    assert lowered.recipe["methods"]["forward"]["ranges"]["inputs_0@8"][1] == 2.73775654


def test_cures_and_options_are_replayed():
    model = module(lambda m, x: F.unfold(m.stem(x), 3, dilation=2), stem=nn.Conv2d(2, 2, 1))
    x, steps = torch.randn(1, 2, 8, 8), []
    first = fxmend.lower(model, x, FP16, select=[], keep_on_cpu="stem")
    (cure,) = first.recipe["methods"]["forward"]["cures"]
    again = fxmend.lower(model, x, FP16, recipe=first.recipe, progress=steps.append)
    assert cure["node"] == "im2col" and not any("probe" in step for step in steps)
    assert again.report.ok and again.report.placement == first.report.placement
    bare = first.recipe
    bare["methods"]["forward"]["cures"] = []
    with pytest.raises(fxmend.FxmendError) as refusal:
        fxmend.lower(model, x, FP16, select=[], recipe=bare)
    assert "replayed with no search" in str(refusal.value.report)


def test_ranges_from_before_more_training_are_calibrated_again():
    model, samples = detector()
    recipe = fxmend.lower(model, samples[0], W8, calibration=samples).recipe
    model.cls.weight.data *= 8
    again = fxmend.lower(model, samples[0], W8, calibration=samples, recipe=recipe)
    assert again.report.ok and any("calibrated again" in note for note in again.report.notes)
    blind = fxmend.lower(model, samples[0], W8, recipe=recipe).report
    assert not blind.ok and any("may be stale" in note for note in blind.notes)


def edited(**fields):
    recipe = json.loads(STORED.read_text())
    recipe["methods"]["forward"] |= fields
    return recipe


@pytest.mark.parametrize(
    ("recipe", "classes", "target", "cause"),
    [
        (edited, 5, W8, r"first difference is linear_1 \(linear, float32\[1, 32, 5\]\) at .*py:"),
        (edited, 3, "xnnpack:int8", "it is for qnn:SM8650:8a8w"),
        (lambda: edited(precisions={"conv": "wide"}), 3, W8, "a precision for conv"),
        (lambda: edited(precisions={"cat": "fp8"}), 3, W8, "methods.forward.precisions.cat"),
        (lambda: edited(ranges={"conv@8": [0, 1]}), 3, W8, "a range for conv"),
        (lambda: edited(ranges={"cat@16": [2, 1]}), 3, W8, "must hold zero"),
        (lambda: edited() | {"format_version": 2}, 3, W8, "has format 2"),
        (lambda: "{", 3, W8, "not JSON"),
        (lambda: "absent.json", 3, W8, "Cannot read absent.json"),
    ],
)
def test_a_recipe_that_does_not_fit_names_the_difference(recipe, classes, target, cause):
    model, samples = detector(classes)
    with pytest.raises(InputError, match=cause):
        fxmend.lower(model, samples[0], target, recipe=recipe())


def test_keep_float_holds_beside_the_users_quant_recipe(tmp_path):
    (script := tmp_path / "export.py").write_text(WITH_QUANT_RECIPE)
    subprocess.run([sys.executable, script], env=worker_environment(tmp_path), check=True)
