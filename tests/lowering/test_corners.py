"""Models whose way out lies in `lower` itself, or in a fix that is lent to another backend."""

import pytest
import torch
import torch.nn.functional as F

import fxmend
from fxmend.testing import check_backend
from support import FP16, W8, codes, db, module, on_stock, run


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
    ("function", "axis"),
    [
        (torch.nn.LocalResponseNorm(2, alpha=0.5), 3),
        (lambda x: F.avg_pool3d(x, 3, 2, 1), 3),
        (lambda x: F.adaptive_max_pool3d(x, 1), 2),
        (lambda x: F.adaptive_max_pool3d(x, (None, 7, 3)), 2),
        (lambda x: F.adaptive_max_pool2d(x, (4, 2)), 0),
        (lambda x: F.adaptive_max_pool1d(x[0], 3), 3),
        (lambda x: F.adaptive_avg_pool3d(x, (3, 7, 1)), 2),
        (lambda x: F.adaptive_avg_pool3d(x, (3, 2, 5)), 0),
        (lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True), 0),
        (lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True), 1),
        (lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True), 2),
    ],
)
def test_a_form_for_the_cpu_takes_a_dynamic_size(function, axis):
    model, shape = module(lambda x: function(x)), [6, 8, 9, 7]
    shapes = {"inputs": ({axis: torch.export.Dim.DYNAMIC(min=5, max=40)},)}
    lowered = fxmend.lower(model, torch.randn(shape), "xnnpack", dynamic_shapes=shapes)
    for x in (torch.randn(*shape[:axis], size, *shape[axis + 1 :]) for size in (5, 22, 40)):
        assert db(run(model, (x,)), lowered.run(x)) > 100


@pytest.mark.parametrize(
    "function", [F.instance_norm, lambda x: F.interpolate(x, scale_factor=2, mode="bicubic")]
)
def test_what_export_decomposes_in_python_raises_no_alarm(function):
    assert fxmend.diagnose(module(function), torch.randn(1, 2, 4, 5), target="xnnpack").ok


def test_a_weight_that_is_a_hadamard_matrix_is_quantized_as_any_other():
    weight = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    check_backend(module(lambda m, x: F.linear(x, m.w), w=weight), torch.randn(5, 2), W8)


def test_a_round_trip_through_half_stays_out_of_quantization():
    check_backend(module(lambda x: x.sigmoid().half().float() * 2), torch.randn(3, 5), W8)


def test_logsumexp_is_quantized_without_its_comparison_with_infinity():
    model, inputs = module(lambda x: x.logsumexp(1).sigmoid()), (torch.randn(3, 6, 3),)
    lowered = fxmend.lower(model, inputs, target=W8, strict=True)
    assert db(run(model, inputs), lowered.run(*inputs)) > 30


def test_logsumexp_keeps_its_infinities():
    model = module(lambda x: x.logsumexp(1))
    x = torch.tensor([[-torch.inf, -torch.inf], [torch.inf, 0.0], [-torch.inf, 2.0]])
    assert torch.equal(fxmend.repair(model, x, FP16).program.module()(x), model(x))


@pytest.mark.parametrize(
    ("before", "is_wrong"),
    [
        (lambda m, x: x + m.conv(x), True),
        (lambda m, x: m.norm(m.conv(x)).relu(), True),
        (lambda m, x: (m.conv(x) * 2).relu(), False),
        (lambda m, x: x.relu(), False),
    ],
)
def test_a_softmax_on_xnnpack_is_foreseen_where_the_layout_reaches_it(before, is_wrong):
    parts = {"conv": torch.nn.Conv2d(3, 3, 1), "norm": torch.nn.BatchNorm2d(3)}
    model = module(lambda m, x: before(m, x).softmax(-1), **parts)
    inputs = (torch.randn(1, 3, 4, 5),)
    assert (on_stock(model, inputs, "xnnpack").effect == "wrong-result") == is_wrong
    assert ("LAY015" in codes(fxmend.diagnose(model, inputs, target="xnnpack"))) == is_wrong
    repaired = fxmend.repair(model, inputs, "xnnpack").program
    assert on_stock(repaired, inputs, "xnnpack").effect in (None, "cpu-fallback")


def test_one_window_in_another_order_is_the_pixel_unshuffle_that_stock_takes_it_for():
    model = module(
        lambda x: x.view(1, 3, 1, 2, 1, 2).permute(0, 2, 4, 1, 3, 5).reshape(1, 12, 1, 1)
    )
    assert fxmend.diagnose(model, torch.randn(1, 3, 2, 2), FP16).ok


@pytest.mark.parametrize(("weight", "is_ok"), [(1.0, False), (1e-4, True)])
def test_a_wrong_power_is_an_alarm_where_it_reaches_the_outputs(weight, is_ok):
    model = module(lambda x: x + weight * 2.0 ** torch.arange(4.0))
    report = fxmend.diagnose(model, torch.randn(3, 4), FP16)
    assert report.ok == is_ok and "CST003" in {finding.code for finding in report.findings}


@pytest.mark.parametrize(
    ("weight", "is_taken"),
    [
        (torch.tensor([[0.7]]), True),
        (torch.tensor([[-0.7]]), False),
        (torch.tensor([[2.0, 2], [2, -2]]), True),
        (torch.tensor([[2.0, 2], [-2, 2]]), False),
        (torch.linspace(-1e-5, 1e-5, 64).view(8, 8), True),
    ],
)
def test_what_the_quantizer_takes_for_a_hadamard_matrix_is_foreseen(weight, is_taken):
    model, x = module(lambda m, x: x @ m.w, w=weight), torch.randn(6, len(weight))
    repaired = fxmend.repair(model, x, W8)
    assert ("QNT007" in {finding.code for finding in repaired.report.findings}) == is_taken
    assert repaired.report.ok and db(run(model, (x,)), run(repaired.program.module(), (x,))) > 100
