"""Each option of `lower`, and the figures of its report."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from fxmend import FxmendError, InputError
from fxmend.diagnostics import Status
from fxmend.lowering import run_program
from fxmend.passes.graph.isolation import undisturbed
from support import FP16, W8, db, module, run


class Chain(nn.Module):
    """Three convolutions of 2 * 4, 4 * 4 and 4 * 3 multiply-adds for each of 64 pixels."""

    def __init__(self):
        super().__init__()
        self.first, self.middle = nn.Conv2d(2, 4, 1), nn.Conv2d(4, 4, 1)
        self.last = nn.Conv2d(4, 3, 1)

    def forward(self, x):
        x = self.first(x).relu()
        x = self.middle(x)
        return self.last(x)


MIDDLE_LINE = inspect.getsourcelines(Chain.forward)[1] + 2


@pytest.fixture
def chain():
    return Chain().eval(), torch.randn(1, 2, 8, 8)


def ratio(lowered, model, x):
    return db(run(model, (x,)), lowered.run(x))


@pytest.mark.parametrize(
    ("target", "backend", "least"),
    [
        (FP16, "QnnBackend", 55),
        (W8, "QnnBackend", 30),
        ("qnn:SM8650:16a8w", "QnnBackend", 40),
        ("xnnpack", "XnnpackBackend", 100),
        ("xnnpack:int8", "XnnpackBackend", 30),
        ("portable", None, 100),
    ],
)
def test_each_target_that_executes(chain, target, backend, least):
    lowered = fxmend.lower(*chain, target, strict=True)
    assert lowered.report.placement.delegate_calls == ({backend: 1} if backend else {})
    assert lowered.report.placement.operator_share == (1 if backend else 0)
    assert "not on a device" in lowered.report.verification.how
    assert ratio(lowered, *chain) > least


def test_vulkan_is_lowered_and_not_executed(chain):
    lowered = fxmend.lower(*chain, "vulkan")
    assert lowered.report.placement.delegate_calls == {"VulkanBackend": 1}
    assert not lowered.report.verification.executed
    with pytest.raises(FxmendError, match="cannot be executed"):
        lowered.run(chain[1])


def test_the_figures_of_a_split_program(chain):
    lowered = fxmend.lower(*chain, FP16, keep_on_cpu=["middle"], strict=True)
    placement = lowered.report.placement
    plane = 64 * 4
    assert [
        (p.operators, p.multiply_adds, p.bytes_in, p.bytes_out, p.bytes_permuted)
        for p in placement.partitions
    ] == [
        (2, 8 * 64, 2 * plane, 4 * plane, 6 * plane),
        (1, 12 * 64, 4 * plane, 3 * plane, 7 * plane),
    ]
    (left,) = placement.cpu_operators
    assert (left.op, left.multiply_adds) == ("convolution", 16 * 64)
    assert left.reason == "kept there on request"
    assert (left.source.file, left.source.line) == (__file__, MIDDLE_LINE)
    assert (placement.operator_share, placement.multiply_add_share) == (3 / 4, 20 / 36)
    places = [(node.partition, node.on_cpu) for node in lowered.report.graph[1:]]
    assert places == [(0, False), (0, False), (None, True), (1, False)]
    assert ratio(lowered, *chain) > 55


@pytest.mark.parametrize("target", [W8, "xnnpack:int8"])
def test_keep_on_cpu_in_a_quantized_model(chain, target):
    lowered = fxmend.lower(*chain, target, keep_on_cpu="middle")
    assert [
        (op.op, op.source.module, op.reason) for op in lowered.report.placement.cpu_operators
    ] == [("convolution", "middle", "kept there on request")]
    assert ratio(lowered, *chain) > 30


@pytest.mark.parametrize("target", [W8, "xnnpack:int8"])
def test_fused_and_decomposed_nodes_have_a_place(target):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2)).eval()
    graph = fxmend.lower(model, torch.randn(1, 2, 8, 8), target).report.graph
    assert {node.op: node.partition for node in graph[1:]} == dict.fromkeys(
        ["conv2d", "batch_norm", "relu", "max_pool2d"], 0
    )


@pytest.mark.parametrize("target", [W8, "xnnpack:int8"])
def test_keep_float_stays_float_and_delegated(target):
    model = module(
        lambda m, x: (m.exact(x), m.rough(x)), exact=nn.Conv2d(2, 2, 1), rough=nn.Conv2d(2, 2, 1)
    )
    x = torch.randn(1, 2, 8, 8)
    lowered = fxmend.lower(model, x, target, keep_float=["exact"], strict=True)
    exact, rough = map(db, run(model, (x,)), lowered.run(x))
    assert exact > 55 > rough > 25


def test_keep_float_between_quantized_modules(chain):
    lowered = fxmend.lower(*chain, W8, keep_float=["mid*"], strict=True)
    assert lowered.report.placement.delegate_calls == {"QnnBackend": 1}
    assert ratio(lowered, *chain) > 30


def test_strict_refuses_what_falls_back():
    model = module(lambda x: torch.atan2(x, x.sigmoid()))
    with pytest.raises(FxmendError, match=r"Strict mode refuses .*atan2 at .*test_options") as no:
        fxmend.lower(model, torch.randn(4), "xnnpack", strict=True)
    assert [op.op for op in no.value.report.placement.cpu_operators] == ["atan2"]


def test_xnnpack_takes_what_qnn_leaves():
    model = module(lambda x: (x.relu().view(2, 2, 2, 2, 2, 2) + 1).flatten().sigmoid())
    x = torch.randn(64)
    lowered = fxmend.lower(model, x, FP16, select=[], budget=0, xnnpack_fallback=True)
    assert set(lowered.report.placement.delegate_calls) == {"QnnBackend", "XnnpackBackend"}
    assert ratio(lowered, model, x) > 45


def test_a_small_partition_is_given_back(chain):
    lowered = fxmend.lower(*chain, FP16, keep_on_cpu="middle", min_partition_operators=2)
    placement = lowered.report.placement
    assert [part.operators for part in placement.partitions] == [2]
    assert placement.cpu_operators[-1].reason == "its partition had fewer than 2 operators"
    assert ratio(lowered, *chain) > 55


def test_without_verification_the_report_says_so(chain):
    steps = []
    lowered = fxmend.lower(*chain, FP16, verify=False, progress=steps.append)
    assert lowered.report.verification.how == "lowered, not executed: verification was switched off"
    assert steps == ["repairing", "lowering"]
    assert ratio(lowered, *chain) > 55


def test_a_tolerance_is_held_within_the_budget(chain):
    (output,) = fxmend.lower(*chain, FP16, tolerance=50).report.verification.outputs
    assert output.required_db == 50 < output.db
    with pytest.raises(FxmendError, match="precision") as refusal:
        fxmend.lower(*chain, FP16, tolerance=120, budget=0)
    assert "budget of 0 s" in refusal.value.report.findings[0].help


def test_the_two_losses_of_a_quantized_model_are_apart(chain):
    (output,) = fxmend.lower(*chain, W8, tolerance=20).report.verification.outputs
    assert output.db > 20 and 30 < output.quantization_db < 60


def test_the_report_shows_the_node_at_which_quantization_loses_precision():
    model = module(lambda x: x.relu() + 100 - 101)
    graph = fxmend.lower(model, torch.randn(8, 64), W8, mixed_precision=False).report.graph
    ratios = {node.op: node.db for node in graph}
    assert ratios["input"] is None
    assert ratios["add"] > 45 and ratios["relu"] > 35 and 10 < ratios["sub"] < 28


def test_a_timeout_counts_as_a_hang(chain):
    with pytest.raises(FxmendError, match=r"no answer in 0\.01 s") as refusal:
        fxmend.lower(*chain, "xnnpack", timeout=0.01, budget=0)
    assert [finding.code for finding in refusal.value.report.findings] == ["RUN003"]


def test_calibration_sets_the_range(chain):
    model, x = chain
    narrow = fxmend.lower(model, x, W8)
    wide = fxmend.lower(model, x, W8, calibration=(scale * x for scale in (1, 10, 1)))
    assert any("example inputs alone" in note for note in narrow.report.notes)
    assert wide.report.notes == ()
    assert ratio(narrow, model, 10 * x) < 10 and ratio(wide, model, 10 * x) > 30


def test_the_users_quantizer_is_used_and_left_unchanged(chain):
    with undisturbed():
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(weight_qmin=-3, weight_qmax=3)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    before = dict(vars(quantizer))
    lowered = fxmend.lower(*chain, "xnnpack:int8", quantizer=quantizer, keep_float="middle")
    assert 10 < ratio(lowered, *chain) < 30
    assert vars(quantizer) == before


def test_saving_running_and_the_edge_program(chain, tmp_path):
    model, x = chain
    lowered = fxmend.lower(model, x, FP16)
    lowered.save(tmp_path / "a model.pte")
    saved = (tmp_path / "a model.pte").read_bytes()
    assert db(run(model, (x,)), run_program(saved, [x])) > 55
    calls = [n for n in lowered.edge_program.graph.nodes if "call_delegate" in str(n.target)]
    assert len(calls) == 1
    with pytest.raises(InputError, match=r"takes float32\[1, 2, 8, 8\]"):
        run_program(saved, [x.double()])
    with pytest.raises(InputError, match="takes 1 input, not 2"):
        run_program(saved, [x, x])
    with pytest.raises(InputError, match="no method 'decode'"):
        run_program(saved, [x], "decode")


def test_a_deep_diagnosis_finds_what_no_rule_knows():
    model, x = module(lambda x: F.unfold(x, 2, dilation=2)), torch.randn(1, 2, 6, 6)
    assert fxmend.diagnose(model, x, FP16, select=[]).ok
    report = fxmend.diagnose(model, x, FP16, select=[], deep=True)
    assert (report.command, report.ok) == ("diagnose", False)
    assert [(f.code, f.status, f.source.file) for f in report.findings] == [
        ("RUN001", Status.FOUND, __file__)
    ]


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        (FP16, {"tolerance": "high"}, "tolerance cannot be 'high'"),
        (FP16, {"tolerance": 30, "verify": False}, "verify=False"),
        (FP16, {"timeout": 0}, "timeout"),
        (FP16, {"budget": -1}, "budget"),
        (FP16, {"progress": True}, "progress"),
        (FP16, {"keep_on_cpu": [nn.ReLU()]}, r"keep_on_cpu cannot be ReLU\(\)"),
        (FP16, {"keep_on_cpu": ["midle"]}, "Did you mean middle"),
        (FP16, {"keep_float": ["middle"]}, "float target"),
        (FP16, {"compiler_specs": ["fast"]}, "compiler_specs"),
        (W8, {"quantizer": "qnn"}, "quantizer is a str"),
        ("xnnpack", {"xnnpack_fallback": True}, "for QNN targets"),
    ],
)
def test_a_bad_option_names_its_cause(chain, target, options, cause):
    with pytest.raises(InputError, match=cause):
        fxmend.lower(*chain, target, **options)


def test_keep_float_holds_in_each_part_of_a_composed_quantizer():
    with undisturbed():
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
        from torchao.quantization.pt2e.quantizer import ComposableQuantizer

    part = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    model = module(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    x, quantizer = torch.randn(4, 8), ComposableQuantizer([part])
    lowered = fxmend.lower(model, x, "xnnpack:int8", quantizer=quantizer, keep_float="a")
    exact, rough = map(db, run(model, (x,)), lowered.run(x))
    assert exact > 100 and 60 > rough > 25


@pytest.mark.parametrize("target", ["xnnpack", "xnnpack:int8"])
def test_weights_in_blocks_of_four_bits_stay_so(target):
    with undisturbed():
        from torchao import quantization as ao

    model, x = nn.Sequential(nn.Linear(256, 256)).eval(), torch.randn(2, 256)
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))
    lowered = fxmend.lower(model, x, target, strict=True)
    assert len(lowered.buffer) < 0.75 * 256 * 256
    assert lowered.report.verification.quantization_db is None
    assert ratio(lowered, model, x) > 30


@pytest.mark.parametrize("align_corners", [True, False])
def test_xnnpack_still_takes_a_bilinear_resize_by_a_factor(align_corners):
    resize = torch.nn.Upsample(scale_factor=2, mode="bilinear", align_corners=align_corners)
    lowered = fxmend.lower(resize, x := torch.randn(1, 3, 5, 4), "xnnpack", strict=True)
    assert not lowered.report.findings and db(resize(x), lowered.run(x)) > 100
