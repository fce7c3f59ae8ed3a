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
    assert any("may be stale" in note for note in blind.notes)


def test_a_recipe_follows_module_paths_through_an_edit():
    def detect(m, x):
        extra = m.extra(x).sigmoid()  # each later node of these kinds gets another name
        return torch.cat([m.box(x).sigmoid() * 640, m.cls(x).sigmoid()], -1), extra

    model, samples = detector()
    recipe = fxmend.lower(model, samples[0], W8, calibration=samples).recipe
    before = recipe["methods"]["forward"]
    before["precisions"] |= {"linear_1": "float"}
    before["ranges"]["linear@8" if "linear@8" in before["ranges"] else "linear@16"] = [-9.0, 9.0]
    changed = module(detect, extra=nn.Linear(16, 2), box=model.box, cls=model.cls)
    again = fxmend.lower(changed, samples[0], W8, calibration=samples, recipe=recipe)
    after = again.recipe["methods"]["forward"]
    assert again.report.ok and any("model has changed" in note for note in again.report.notes)
    assert after["precisions"]["linear_2"] == "float" != after["precisions"].get("linear_1")
    ranges = {name.partition("@")[0]: bounds for name, bounds in after["ranges"].items()}
    assert ranges["linear_1"][1] == pytest.approx(9, abs=0.1) and ranges["linear"][1] < 8


def test_after_an_edit_a_fix_is_replayed_and_only_the_rest_is_searched():
    def unfolding(m, x):
        return F.unfold(m.stem(x), 3, dilation=2)

    x, stem, steps = torch.randn(1, 2, 8, 8), nn.Conv2d(2, 2, 1), []
    recipe = fxmend.lower(module(unfolding, stem=stem), x, FP16, select=[]).recipe
    changed = module(lambda m, x: unfolding(m, x.tanh()), stem=stem)
    assert fxmend.lower(changed, x, FP16, recipe=recipe, progress=steps.append).report.ok
    assert not any("probe" in step for step in steps)
    recipe["methods"]["forward"]["cures"] = []
    assert fxmend.lower(changed, x, FP16, recipe=recipe, progress=steps.append).report.ok
    assert any("probe" in step for step in steps)


@pytest.mark.parametrize("kind", ["precisions", "ranges"])
def test_a_key_that_matches_nothing_is_an_error_after_an_edit_too(kind):
    model, samples = detector()
    recipe = fxmend.lower(model, samples[0], "xnnpack:int8", calibration=samples).recipe
    recipe["methods"]["forward"][kind]["liner"] = "float" if kind == "precisions" else [0, 1]
    with pytest.raises(InputError, match="for liner, and the graph has no such node"):
        fxmend.lower(detector(5)[0], samples[0], "xnnpack:int8", recipe=recipe)


def test_the_stale_ranges_of_a_released_recipe_give_way_to_the_samples():
    model, samples = detector()
    model.cls.weight.data *= 8
    report = fxmend.lower(model, samples[0], W8, calibration=samples, recipe=STORED).report
    assert report.ok and any("calibrated again" in note for note in report.notes)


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
