"""Models in the forms that people have them in."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fxmend
from fxmend import Target
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.lowering.worker.host import Host
from fxmend.passes.forms.shifting import shifted_left, shifted_right
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.rules.buffers import CopiedBuffer
from support import FP16, W8, codes, db, lowered_on, module, on_stock, operators, run


def noise(count, *shape, dtype=torch.float32):
    return [(torch.randn(shape).to(dtype),) for _ in range(count)]


@pytest.mark.parametrize(
    ("dtype", "target"),
    [(torch.bfloat16, W8), (torch.float64, FP16), (torch.float16, "xnnpack")],
)
def test_other_floats_are_delegated_whole_and_keep_their_types(dtype, target):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).to(dtype).eval()
    samples = noise(8, 4, 8, dtype=dtype)
    lowered = lowered_on(model, samples, target, strict=True)
    got = lowered.run(*samples[0])
    assert lowered.report.ok and got.dtype is dtype and db(run(model, samples[0]), got) > 25
    assert next(model.parameters()).dtype is dtype


def test_rounding_and_precision_that_are_meant_stay():
    for function in (lambda x: x.bfloat16().float(), lambda x: x.double().cumsum(1).float()):
        repaired = fxmend.repair(module(function), x := torch.randn(2, 9), "xnnpack")
        assert torch.equal(repaired.program.module()(x), function(x))


def test_a_models_own_rounding_is_not_blamed_on_the_program():
    model = module(lambda m, x: m.fc(x.bfloat16() + 12).float(), fc=nn.Linear(16, 16, bias=False))
    model.fc.weight.data -= model.fc.weight.data.mean(1, keepdim=True)
    model, samples = model.bfloat16(), noise(2, 4, 16)
    for target, is_widened in (("xnnpack", True), ("portable", False)):
        lowered = lowered_on(model, samples, target, strict=True)
        assert ("as it computes in float32" in " ".join(lowered.report.notes)) == is_widened
        assert lowered.report.ok and fxmend.verify(model, lowered.buffer, samples).ok


def test_the_reference_representation_becomes_pairs():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    def forward(m, x):
        y = m.a(x).tanh()
        return m.b((y + x).relu()) + y

    model, (x,) = module(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), noise(1, 16, 8)[0]
    quantizer = xq.XNNPACKQuantizer().set_global(xq.get_symmetric_quantization_config(False))
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    prepared(x)
    reference = convert_pt2e(prepared, use_reference_representation=True)
    lowered = fxmend.lower(reference, x, "xnnpack:int8", strict=True)
    assert lowered.report.ok and "REF001" in codes(lowered.report)
    assert db(reference(x), lowered.run(x)) > 25


def test_a_camera_frame_is_cast_before_it_is_moved():
    def forward(m, frame):
        return m.conv(frame[:, 1:7, 2:8, [2, 1, 0]].permute(0, 3, 1, 2) / 255)

    model, frame = module(forward, conv=nn.Conv2d(3, 4, 3)), torch.randint(256, (1, 8, 9, 3)).byte()
    lowered = fxmend.lower(model, frame, FP16, strict=True)
    assert lowered.report.ok and db(run(model, (frame,)), lowered.run(frame)) > 50


def test_attention_with_a_dynamic_batch_is_delegated():
    def forward(x):
        y = x.reshape(x.shape[0] * 2, 5, 4)
        return F.scaled_dot_product_attention(y, y, y).reshape(x.shape[0], 10, 4)

    model, shapes = module(forward), {"inputs": ({0: Dim("n", min=1, max=5)},)}
    lowered = fxmend.lower(model, torch.randn(2, 2, 5, 4), "xnnpack", dynamic_shapes=shapes)
    assert lowered.report.ok and not lowered.report.placement.cpu_operators
    assert db(forward(x := torch.randn(5, 2, 5, 4)), lowered.run(x)) > 100


def test_state_may_equal_constants_and_a_method_may_only_write_it():
    total, zeros = nn.Buffer(torch.zeros(4)), torch.zeros(4)
    models = {
        "add": module(lambda m, x: m.total.add_(x) * 2, total=total),
        "a_norm": nn.LayerNorm(4).eval(),
        "reset": module(lambda m, x: (m.total.fill_(3), x + 1)[1], total=total),
    }
    inputs = {"add": (torch.ones(4),), "a_norm": (torch.randn(4),), "reset": (zeros,)}
    assert "PRG001" in codes(fxmend.diagnose(models, inputs, "portable"))
    eager = copy.deepcopy(models)
    with fxmend.lower(models, inputs, "portable").session() as session:
        for name in ("add", "a_norm", "add", "reset", "add"):
            want = run(eager[name], inputs[name])
            torch.testing.assert_close(session.run_method(name, *inputs[name]), want)


def test_a_copy_of_another_buffer_is_written():
    model, (x,) = CopiedBuffer.witness.build()
    stock = Attempt(Target.parse("portable")).lower(open_draft(capture(model, x)), [])
    twice = [("forward", [x])] * 2
    torch.testing.assert_close(Host().run(stock.compiled.buffer, twice, 60)[1], [x])
    buffer = fxmend.lower(model, x, "portable").buffer
    torch.testing.assert_close(Host().run(buffer, twice, 60)[1], [x + model.initial])


def test_a_reader_is_calibrated_and_checked_on_what_a_reset_leaves():
    def step(m, x):
        return (m.fc(m.last + x), m.last.copy_(x))[0]

    last = nn.Buffer(torch.zeros(2, 4))
    models = {
        "step": module(step, fc=nn.Linear(4, 4), last=last),
        "reset": module(lambda m, x: (m.last.fill_(9), x * 2)[1], last=last),
    }
    samples, eager = {"step": noise(8, 2, 4), "reset": noise(1, 1)}, copy.deepcopy(models)
    inputs = {name: each[0] for name, each in samples.items()}
    with fxmend.lower(models, inputs, "xnnpack:int8", calibration=samples).session() as session:
        for name in ("reset", "step"):
            assert db(run(eager[name], inputs[name]), session.run_method(name, *inputs[name])) > 25


def test_a_count_that_no_answer_depends_on_is_no_state():
    model = module(
        lambda m, x: (m.batches.add_(1), x.relu())[1], batches=nn.Buffer(torch.tensor(7))
    )
    assert "PRG001" not in codes(fxmend.diagnose(model, torch.randn(3), FP16))
    report = fxmend.lower(model, torch.randn(3), "xnnpack", strict=True).report
    assert report.ok and not report.state


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_shifts_by_a_tensor_are_exact_at_every_count(dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([[limits.min], [limits.min // 3], [0], [1], [limits.max]], dtype=dtype)
    bits = torch.arange(-1, limits.bits + 2).to(dtype)
    assert torch.equal(shifted_left(x, bits), x << bits)
    assert torch.equal(shifted_right(x, bits), x >> bits)
    repaired = fxmend.repair(module(lambda a, n: (a >> n) + (a << n)), (x, bits), "portable")
    assert repaired.report.ok and "shift" not in str(operators(repaired.program))


def test_masked_select_may_give_more_than_it_has_values():
    x, keep = torch.randn(3), torch.rand(6, 3) < 0.7
    model = module(torch.masked_select)
    repaired = fxmend.repair(model, (x, keep), "portable")
    assert repaired.report.ok and on_stock(repaired.program, (x, keep), "portable").effect is None
    for given in (model, torch.export.export(model, (x, keep))):
        lowered = fxmend.lower(given, (x, keep), "portable")
        assert lowered.report.ok and torch.equal(lowered.run(x, keep | True), x.repeat(6))
