"""An app gets the model's answers, on inputs that fxmend never saw."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from fxmend import InputError, Report
from support import FP16, W8, W16, db, lowered_on, module, pairs, run


def features(count=8, scale=1.0):
    return [(torch.randn(1, 32, 16) * scale,) for _ in range(count)]


def detector():
    def detect(m, x):
        return torch.cat([m.box(x).sigmoid() * 640, m.cls(x).sigmoid()], -1)

    return module(detect, box=nn.Linear(16, 4), cls=nn.Linear(16, 3))


@pytest.mark.parametrize("target", [W8, "xnnpack:int8"])
def test_scores_survive_beside_boxes(target):
    lowered = lowered_on(model := detector(), features(), target)
    want, got = pairs(model, lowered, features())
    assert lowered.report.ok and (want - got)[..., 4:].abs().quantile(0.99) < 0.03
    assert lowered.report.placement.multiply_add_share == 1
    assert all(each.added_bytes == 0 for each in lowered.report.lifted)
    assert Report.from_json(lowered.report.to_json()) == lowered.report


def test_without_mixed_precision_the_loss_is_reported():
    report = lowered_on(detector(), features(), W8, mixed_precision=False).report
    (output,) = report.verification.outputs
    assert not report.ok and not report.lifted
    assert "sigmoid" in output.where and output.graph_db > 30
    assert "quantizing loses it" in report.findings[0].help


def test_banned_classes_leave_the_choice_among_the_others():
    banned = nn.Buffer(torch.arange(10) < 2)
    model = module(lambda m, x: m.fc(x).masked_fill(m.ban, -1e4), fc=nn.Linear(16, 10), ban=banned)
    lowered = lowered_on(model, features(), W8)
    want, got = pairs(model, lowered, features())
    assert lowered.report.ok and (want.argmax(-1) == got.argmax(-1)).float().mean() > 0.95
    assert lowered.report.verification.outputs[0].agreement > 0.95
    lifted = lowered.report.lifted[0]
    assert lifted.source.file == __file__ and lifted.gain_db > 10
    for text in (lowered.report.render("text"), lowered.report.render("html")):
        assert "same choice" in text and f"of {lifted.node}" in text


def test_an_index_may_differ_only_at_a_near_tie():
    model = module(lambda m, x: m.fc(x).argmax(-1), fc=nn.Linear(16, 200))
    lowered = lowered_on(model, features(), W8, mixed_precision=False)
    want, got = pairs(model, lowered, features())
    assert lowered.report.ok and (want == got).float().mean() > 0.9
    assert 0.9 < lowered.report.verification.outputs[0].agreement < 1
    assert any("a decision nearly ties" in note for note in lowered.report.notes)


def test_a_mask_that_is_all_ones_in_each_sample_may_mask_later():
    def attend(m, x, valid):
        scores = m.q(x) @ m.k(x).transpose(1, 2) * 0.25 + (1.0 - valid[:, None]) * -1e4
        return (scores.softmax(-1) @ m.v(x))[:, 0]

    def draw(length):
        return torch.randn(1, 16, 16), (torch.arange(16) < length).float()[None]

    model = module(attend, **{name: nn.Linear(16, 16) for name in "qkv"})
    lowered = lowered_on(model, [draw(16) for _ in range(8)], W16)
    want, got = pairs(model, lowered, [draw(length) for length in (5, 7, 10, 13)])
    assert lowered.report.ok and F.cosine_similarity(want, got, -1).min() > 0.98


def test_a_later_sample_shows_what_the_example_does_not():
    model = module(lambda x: (x * x).sum(-1).sqrt())
    samples = [*features(20), *features(1, scale=300), *features(20)]
    lowered = lowered_on(model, samples, FP16, select=[])
    verification = lowered.report.verification
    assert lowered.report.ok and (verification.samples, verification.executed_samples) == (41, 16)
    assert db(*pairs(model, lowered, features(2, scale=300))) > 40


def test_validation_checks_and_does_not_calibrate():
    model, samples = nn.Linear(16, 8), features()
    alone = lowered_on(model, samples, W8, validation=features(1, scale=0.5))
    alike = lowered_on(model, samples, W8, validation=features(3))
    assert alike.report.ok and alike.report.verification.samples == 11
    assert torch.equal(alike.run(*samples[0]), alone.run(*samples[0]))
    report = lowered_on(model, samples, W8, validation=features(1, scale=10)).report
    assert not report.ok and not report.lifted
    assert "validation sample 1" in report.findings[0].message
    assert "leave the calibrated range" in report.findings[0].help
    assert report.assumptions[0].text.startswith("right for `input` from -")


def test_the_users_metric_decides():
    def nearness(want, got):
        return -(want["y"] - got["y"]).abs().max()

    model, samples = module(lambda m, x: {"y": m.fc(x)}, fc=nn.Linear(16, 8)), features()
    rough = lowered_on(model, samples, W8, metric=(nearness, -1.0))
    fine = lowered_on(model, samples, W8, metric=(nearness, -0.015))
    assert rough.report.ok and not rough.report.lifted
    assert fine.report.ok and fine.report.lifted
    (metric,) = fine.report.verification.metrics
    assert metric.name == "nearness" and -0.015 <= metric.score < 0
    report = lowered_on(model, samples, "xnnpack", metric=(nearness, 1.0)).report
    assert not report.ok and "nearness is" in report.findings[0].message
    for metric, cause in (((len, 1.0), "The metric raised"), (nearness, "and its floor")):
        with pytest.raises(InputError, match=cause):
            lowered_on(model, samples, "xnnpack", metric=metric)


def test_state_gets_the_samples_in_order():
    def step(m, x):
        y = x + 1
        change = y - m.last
        m.last[:] = y
        return change + y.mul_(2)

    model = module(step, last=nn.Buffer(torch.zeros(1, 32, 16)))
    lowered = lowered_on(model, features(), "xnnpack")
    assert lowered.report.ok and db(*pairs(model, lowered, features())) > 100
    assert not model.last.any()


def test_a_copy_keeps_its_values_when_the_input_is_written():
    def keep(x):
        old = torch.zeros_like(x)
        old[:] = x
        x.mul_(2)
        return old

    lowered = lowered_on(model := module(keep), features(2), "portable")
    assert lowered.report.ok and db(*pairs(model, lowered, features(2))) > 100


def test_the_reference_is_the_model_and_not_its_export():
    model = module(lambda x: x * (2 if torch.compiler.is_exporting() else 3))
    report = lowered_on(model, features(2), "portable").report
    assert not report.ok and "the exported graph already differs" in report.findings[0].help


def test_state_behind_a_closure_is_left_as_it_was():
    model = module(lambda _, x: model.total.add_(x) * 2, total=nn.Buffer(torch.zeros(1, 32, 16)))
    report = lowered_on(model, features(3), "xnnpack").report
    assert report.ok and not model.total.any()
    assert report.verification.reference == "the exported graph"


def test_an_index_that_no_sample_has_negative_is_mended_without_a_rule():
    def place(m, x, at, rows):
        return torch.index_put(m.fc(x), (at,), rows)

    model, (x, rows) = module(place, fc=nn.Linear(8, 8)), (torch.randn(6, 8), torch.randn(2, 8))
    lowered = fxmend.lower(model, (x, torch.tensor([0, 1]), rows), FP16, select=[])
    later = x, torch.tensor([-1, -4]), rows
    assert lowered.report.ok and not lowered.report.assumptions
    assert db(run(model, later), lowered.run(*later)) > 40


def test_large_integers_and_squares_are_stated():
    model, inputs = module(lambda n: n.sum(1)), torch.randint(100, (2, 8))
    (assumption,) = fxmend.lower(model, inputs, FP16, select=[]).report.assumptions
    assert "right for `inputs_0` up to" in assumption.text and "n.sum" in assumption.source.text
    model, inputs = module(lambda x: (x * x).sqrt()), torch.linspace(-150, 150, 32)
    (assumption,) = fxmend.lower(model, inputs, FP16, select=[]).report.assumptions
    assert "65,504" in assumption.text and "22,500" in assumption.text


def test_a_repair_that_was_not_executed_says_so():
    model, x = nn.Unfold(3, dilation=2), torch.randn(1, 2, 8, 8)
    assert "repaired (not executed)" in str(fxmend.lower(model, x, FP16, verify=False).report)
    assert "not executed" not in str(fxmend.lower(model, x, FP16).report)
