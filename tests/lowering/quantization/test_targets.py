"""Dynamic activations, weights of 4 bits, tables, and integer inputs and outputs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from fxmend import Effect, InputError
from fxmend.lowering import run_program
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.lowering.worker.failure import Failure
from fxmend.runtime import read_pte
from fxmend.runtime.pte.render import render
from support import W8, codes, db, module, run

WIDTH = 512


def layers():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)).eval()


def rows(count=4):
    return [(torch.randn(1, 4, WIDTH),) for _ in range(count)]


@pytest.mark.parametrize(
    ("target", "bytes_each", "least"),
    [
        ("xnnpack:8da8w", 1.05, 35),
        ("xnnpack:8da4w", 0.62, 16),
        ("qnn:SM8650:16a4w", 0.8, 16),
        ("qnn:QCM6490:16a4w", 1.3, 14),
    ],
)
def test_weights_have_the_bits_that_were_asked_for(target, bytes_each, least):
    model, samples, (later,) = layers(), rows(), rows(1)
    lowered = fxmend.lower(model, samples[0], target, calibration=samples, strict=True)
    assert lowered.report.ok and not lowered.report.lifted
    assert len(lowered.buffer) < bytes_each * 2 * WIDTH**2
    assert least < db(run(model, later), lowered.run(*later)) < least + 15


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 520), (576, 1536), (1536, 576)])
def test_a_wide_layer_with_weights_in_blocks_stays_on_the_npu(inputs, outputs):
    model, (later, *samples) = nn.Linear(inputs, outputs), torch.randn(5, 1, 2, inputs).unbind()
    calls = [(x,) for x in samples]
    lowered = fxmend.lower(model, calls[0], "qnn:SM8650:16a4w", calibration=calls, strict=True)
    assert not codes(lowered.report) and not lowered.report.lifted
    assert lowered.report.verification.outputs[0].graph_db > 30
    assert db(run(model, (later,)), lowered.run(later)) > 18


def test_a_passing_failure_on_weights_in_blocks_blames_no_node(monkeypatch):
    execute, failures = Attempt.execute, [Failure("execute", "abort", "the process died")]

    def fails_once(*arguments):
        if failures:
            raise failures.pop()
        return execute(*arguments)

    monkeypatch.setattr(Attempt, "execute", fails_once)
    model, x, steps = nn.Linear(64, 32), torch.randn(1, 2, 64), []
    report = fxmend.lower(model, x, "qnn:SM8650:16a4w", progress=steps.append).report
    # QNN may fail by itself on the second try, and a search for that failure is right.
    assert report.ok and report.verified and not failures
    assert not any("the process died" in str(step) for step in steps)


def test_dynamic_activations_need_no_calibration():
    model, (later,) = layers(), rows(1)[0]
    lowered = fxmend.lower(model, torch.randn(1, 4, WIDTH), "xnnpack:8da8w")
    assert db(run(model, (later * 1000,)), lowered.run(later * 1000)) > 35
    assert not lowered.report.assumptions and not lowered.report.notes


def test_dynamic_convolutions_and_products_with_a_stored_matrix():
    def both(m, x):
        return m.conv(x).flatten(2).transpose(1, 2) @ m.matrix

    model = module(both, conv=nn.Conv2d(64, 64, 3), matrix=nn.Parameter(torch.randn(64, 576)))
    lowered = fxmend.lower(model, x := torch.randn(1, 64, 6, 6), "xnnpack:8da8w")
    assert lowered.report.ok and len(lowered.buffer) < 1.3 * 2 * 64 * 576
    assert db(run(model, (x,)), lowered.run(x)) > 30


@pytest.mark.parametrize("target", ["xnnpack:8da4w", "qnn:SM8650:16a4w"])
def test_only_the_layer_that_needs_more_bits_gets_them(target):
    model, samples = layers(), rows()
    with torch.no_grad():
        model[0].weight[:, ::32] = 1
    samples = [(x.index_fill(-1, torch.arange(0, WIDTH, 32), 0),) for (x,) in samples]
    report = fxmend.lower(model, samples[0], target, calibration=samples).report
    (lifted,) = report.lifted
    assert report.ok and (lifted.source.module, lifted.tensor) == ("0", "weight")
    assert (lifted.precision, lifted.added_bytes) == ("8 bits", WIDTH**2 // 2)


@pytest.mark.parametrize("target", ["xnnpack:8da8w", "xnnpack:int8"])
def test_a_table_is_quantized_row_by_row(target):
    model, ids = nn.Embedding(2000, 64).eval(), torch.randint(2000, (2, 9))
    with torch.no_grad():
        model.weight *= torch.logspace(-3, 1, 2000)[:, None]
    lowered = fxmend.lower(model, ids, target)
    assert lowered.report.ok and len(lowered.buffer) < 1.2 * 2000 * 64
    small = torch.randint(100, (2, 9))
    assert db(run(model, (small,)), lowered.run(small)) > 35


def test_a_chip_without_fp16_lifts_to_the_cpu_last():
    banned = nn.Buffer(torch.arange(10) < 2)
    model = module(lambda m, x: m.fc(x).masked_fill(m.ban, -6e4), fc=nn.Linear(8, 10), ban=banned)
    report = fxmend.lower(model, torch.randn(64, 8), "qnn:QCM6490:8a8w").report
    assert report.ok and report.placement.multiply_add_share == 1
    assert "fp32 on the CPU" in [each.precision for each in report.lifted]


@pytest.mark.parametrize(
    ("target", "dtype"), [(W8, "uint8"), ("qnn:SM8650:16a8w", "uint16"), ("xnnpack:int8", "int8")]
)
def test_inputs_and_outputs_as_codes(target, dtype):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval(), torch.rand(1, 3, 8, 8)
    lowered = fxmend.lower(model, x, target, quantized_io=True)
    given, result = lowered.report.quantized_io
    assert lowered.report.ok and given.dtype == result.dtype == dtype
    assert not lowered.report.placement.cpu_kernels
    (method,) = (file := read_pte(lowered.buffer)).methods
    assert (method.inputs[0].dtype, method.inputs[0].scale) == (dtype, given.scale)
    assert f"zero point {result.zero_point}" in render(file) and "zero point" in str(lowered.report)
    codes = ((x / given.scale).round() + given.zero_point).to(getattr(torch, dtype))
    (got,) = run_program(lowered.buffer, [codes])
    assert db(run(model, (x,)), (got.float() - result.zero_point) * result.scale) > 30
    assert db(run(model, (x,)), lowered.run(x)) > 30
    assert fxmend.verify(model, lowered.buffer, [x], target).ok


def test_codes_need_fixed_ranges():
    with pytest.raises(InputError, match="fixed ranges"):
        fxmend.lower(layers(), rows(1)[0], "xnnpack:8da8w", quantized_io=True)


def test_diagnose_foresees_the_layer_that_loses_most():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4)).eval()
    samples = [(torch.randn(8, 16),) for _ in range(3)]
    assert not fxmend.diagnose(model, samples[0], W8, calibration=samples).findings
    with torch.no_grad():
        model[1].bias[0], model[2].weight[:, 0] = 500, 0
    report = fxmend.diagnose(model, samples[0], W8, calibration=samples)
    (finding,) = report.findings
    assert report.ok and (finding.effect, finding.source.module) == (Effect.PRECISION_RISK, "1")
    assert not fxmend.diagnose(model, samples[0], "qnn:SM8650:16a8w", calibration=samples).findings


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_torchao_quantized_keeps_its_codes(dynamic):
    from torchao import quantization as ao

    model, (x,) = layers(), rows(1)[0]
    config = ao.IntxWeightOnlyConfig(torch.int4, granularity=ao.PerGroup(32))
    if dynamic:
        config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))
    ao.quantize_(model, config)
    lowered = fxmend.lower(model, x, "xnnpack", strict=True)
    assert lowered.report.ok and len(lowered.buffer) < 0.62 * 2 * WIDTH**2
    assert db(run(model, (x,)), lowered.run(x)) > 30


@pytest.mark.parametrize(
    "forward", [lambda x, s: x * s, lambda x, s: x + x.max(), lambda x, s: (x * x).mean() * s + s]
)
def test_a_quantized_scalar_enters_xnnpack(forward):
    model, samples = module(forward), [(torch.rand(3, 7), torch.rand(()) + 1) for _ in range(8)]
    assert "QNT010" in codes(fxmend.diagnose(model, samples[0], "xnnpack:int8"))
    lowered = fxmend.lower(model, samples[0], "xnnpack:int8", calibration=samples)
    assert lowered.report.ok and db(run(model, samples[1]), lowered.run(*samples[1])) > 30


@pytest.mark.parametrize("target", ["xnnpack:int8", "xnnpack:8da8w"])
@pytest.mark.parametrize(
    ("layer", "shapes"),
    [(F.linear, [(2, 3, 8), (5, 8), (5,)]), (F.conv2d, [(1, 3, 6, 6), (4, 3, 3, 3)])],
)
def test_a_weight_may_be_an_input(layer, shapes, target):
    later, *samples = (tuple(map(torch.randn, shapes)) for _ in range(9))
    lowered = fxmend.lower(module(layer), samples[0], target, calibration=samples)
    assert lowered.report.ok and db(layer(*later), lowered.run(*later)) > 30


def test_nothing_beside_weights_in_blocks_is_lifted_to_fp16():
    model, samples = nn.Sequential(nn.RMSNorm(WIDTH), *layers()), rows()
    for (x,) in samples:
        x[0, 0] *= 3000
    report = fxmend.lower(model, samples[0], "qnn:SM8650:16a4w", calibration=samples).report
    assert not codes(report) & {"RUN001"} and all(x.precision != "fp16" for x in report.lifted)
