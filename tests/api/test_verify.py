"""`fxmend.verify` gives an account of a program that was made elsewhere."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import fxmend
from fxmend import InputError, Report, Target
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.isolation import undisturbed
from fxmend.troubleshooting.stock import lower_with_stock
from support import FP16, W8, module


def by_stock(model, inputs, target, **options):
    with undisturbed():
        draft = open_draft(capture(model, inputs, **options))
        return lower_with_stock(draft, Target.parse(target)).compiled.buffer


def rows(count=4):
    return [(torch.randn(8, 16),) for _ in range(count)]


@pytest.mark.parametrize("target", [FP16, "xnnpack", "portable"])
def test_a_right_program_passes_and_that_of_other_weights_fails(target, tmp_path):
    model, samples, path = nn.Linear(16, 4), rows(), tmp_path / "model.pte"
    path.write_bytes(by_stock(model, samples[0], target))
    report = fxmend.verify(model, path, samples)
    assert report.ok and report.command == "verify" and report.target.name == target
    assert report.verification.executed_samples == 4 and report.verification.db > 50
    assert Report.from_json(report.to_json()) == report and "verify" in report.render("html")
    assert not fxmend.verify(nn.Linear(16, 4), str(path), samples).ok


def test_a_quantized_program_that_loses_a_part_fails():
    model, samples = module(lambda x: torch.cat([x * 640, x.sigmoid()], -1)), rows()
    report = fxmend.verify(model, by_stock(model, samples[0], W8), samples[:1], W8)
    assert not report.ok and "the part from sigmoid" in report.findings[0].message


def test_a_quantized_program_is_held_to_its_targets_limits():
    model, samples = nn.Linear(16, 4), rows(1)
    assert fxmend.verify(model, buffer := by_stock(model, samples[0], W8), samples, W8).ok
    assert not fxmend.verify(model, buffer, samples, W8, tolerance=70).ok


def test_state_and_several_methods():
    counting = module(lambda m, x: m.total.add_(x) * 2, total=nn.Buffer(torch.ones(8, 16)))
    models, samples = {"count": counting, "head": nn.Linear(16, 4)}, rows()
    buffer = fxmend.lower(models, dict.fromkeys(models, samples[0]), "xnnpack").buffer
    report = fxmend.verify(models, buffer, dict.fromkeys(models, samples))
    assert report.ok and [output.method for output in report.verification.outputs] == list(models)
    forgetful = module(lambda x: (x + 1) * 2)
    report = fxmend.verify({"count": forgetful}, buffer, {"count": samples})
    assert not report.ok and "sample 1" not in report.findings[0].message


def test_samples_of_several_sizes():
    model, samples = nn.Linear(16, 4), [(torch.randn(n, 16),) for n in (8, 3, 5)]
    buffer = by_stock(model, samples[0], "xnnpack", dynamic_shapes=({0: Dim("n", max=8)},))
    assert fxmend.verify(model, buffer, samples).verification.executed_samples == 3


def test_bad_input_names_its_cause():
    model, samples = nn.Linear(16, 4), rows(1)
    buffer = by_stock(model, samples[0], "portable")
    for arguments, cause in (
        ((model, b"no program", samples), "not an ExecuTorch program"),
        ((model, 3, samples), "is a int"),
        ((model, buffer, []), "example inputs"),
        ((model, buffer, [(torch.randn(8, 15),)]), "refuses the model"),
        ((model, buffer, [(torch.randn(2, 16),)]), "has 2 rows .* one call takes 8"),
        (({"encode": model}, buffer, {"encode": samples}), "no method 'encode'"),
    ):
        with pytest.raises(InputError, match=cause):
            fxmend.verify(*arguments)
