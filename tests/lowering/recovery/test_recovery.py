"""With every rule off, each fault is one that fxmend does not know."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from cases import founding, model_parts, numerics, patches, pooling, quantized, structure, weights
from fxmend import FxmendError, Target
from fxmend.lowering.recovery.fixes import patches_by_matmul
from fxmend.lowering.scenarios.samples import Sample
from fxmend.lowering.verification.comparison import Comparison
from fxmend.lowering.verification.policy import Limits
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from support import FP16, W8, build, db, module, operators, run


def lower_blind(model, inputs, target=FP16, **options):
    steps = []
    lowered = fxmend.lower(
        model, inputs, target=target, select=(), progress=steps.append, **options
    )
    return lowered, sum(step.startswith("probe") for step in steps)


@pytest.mark.parametrize(
    ("case", "target", "code", "status"),
    [
        (weights.conv_weight_norm, FP16, "RUN001", "repaired"),
        (patches.unfold_dilated, FP16, "RUN001", "moved-to-cpu"),
        (model_parts.layer_norm_of_constants, FP16, "RUN001", "repaired"),
        (numerics.selu, FP16, "RUN004", "repaired"),
        (pooling.avg_pool_ceil, FP16, "RUN004", "moved-to-cpu"),
        (pooling.bilinear_fractional_scale, "xnnpack", "RUN004", "moved-to-cpu"),
        (quantized.argmax_of_ids, W8, "RUN001", "kept-in-float"),
        (quantized.masked_fill_minus_inf, W8, None, None),
        (structure.sort_after_conv, FP16, None, None),
    ],
)
def test_an_unknown_fault_is_found_and_mended(case, target, code, status):
    model, inputs = build(case)
    lowered, _ = lower_blind(model, inputs, target)
    assert lowered.report.ok
    assert db(run(model, inputs), lowered.run(*inputs)) > (15 if target == W8 else 30)
    met = [(f.code, f.status) for f in lowered.report.findings if f.code != "APP004"]
    assert (code, status) in met if code else not met


def test_a_piece_with_a_1d_convolution_fails_only_by_its_fault():
    def forward(m, x, y):
        return m.last(x.flatten(2) @ m.first(y))

    model = module(forward, first=nn.Conv1d(16, 16, 1), last=nn.Conv1d(8, 6, 1))
    inputs = torch.randn(1, 8, 4, 4), torch.randn(1, 16, 5)
    assert "MAT006" in [f.code for f in fxmend.diagnose(model, inputs, FP16).findings]
    lowered, _ = lower_blind(model, inputs)
    assert {f.code for f in lowered.report.findings if f.code.startswith("RUN")} == {"RUN004"}
    assert db(run(model, inputs), lowered.run(*inputs)) > 30


def test_a_segfault_is_survived():
    model, inputs = build(quantized.max_dim_both_outputs)
    lowered, _ = lower_blind(model, inputs, W8)
    assert [f.status for f in lowered.report.findings if f.effect == "crash"] == ["moved-to-cpu"]
    assert db(run(model, inputs)[0], lowered.run(*inputs)[0]) > 30


def test_one_wrong_node_among_many_takes_few_probes_and_alone_leaves_the_npu():
    def forward(m, x):
        for place, conv in enumerate(m.convs):
            x = x + conv(x).tanh() * 0.1
            if place == 10:
                x = F.avg_pool2d(x, 2, 2, ceil_mode=True)
        return x

    model = module(forward, convs=nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(16)))
    lowered, probes = lower_blind(model, (torch.randn(1, 4, 5, 7),))
    (finding,) = lowered.report.findings
    assert "results first diverge at avg_pool2d" in finding.message
    assert "avg_pool2d" in finding.source.text
    assert list(lowered.report.placement.cpu_kernels) == ["aten::avg_pool2d.out"]
    assert probes <= 2 * math.log2(65) + 4


def test_a_fault_in_every_layer_is_searched_for_once():
    def layers(count):
        def forward(m, x):
            for kernel in m.kernels:
                x = F.conv2d(x, kernel.flip(2), padding=1).abs()
            return x

        kernels = nn.ParameterList(torch.randn(3, 3, 3, 3) / 5 for _ in range(count))
        return lower_blind(
            module(forward, kernels=kernels), (torch.randn(1, 3, 6, 6),), strict=True
        )

    (_, few), (lowered, many) = layers(2), layers(12)
    assert many <= few
    assert [len(finding.nodes) for finding in lowered.report.findings] == [12]


def test_an_overflow_is_lost_precision_and_no_miscompile():
    model, x = module(lambda x: (x * 300 * 400).relu() / 1000), torch.randn(4, 6)
    lowered, _ = lower_blind(model, (x,))
    assert {finding.code for finding in lowered.report.findings} == {"RUN005"}
    assert db(model(x), lowered.run(x)) > 30


def test_a_model_that_cannot_be_saved_raises_with_its_report():
    model = module(lambda x: x.relu().kthvalue(2).values)
    with pytest.raises(FxmendError, match="cannot be lowered") as raised:
        lower_blind(model, (torch.randn(3, 5),))
    (finding,) = raised.value.report.findings
    assert finding.stands and "kthvalue" in finding.operator and finding.source.file == __file__


def test_the_search_keeps_to_its_budget():
    with pytest.raises(FxmendError) as raised:
        lower_blind(*build(numerics.selu), budget=0)
    assert "budget" in raised.value.report.findings[0].help


def test_zero_inputs_do_not_hide_a_fault():
    model = module(lambda x: F.interpolate(x, scale_factor=0.5))
    lowered, _ = lower_blind(model, (torch.zeros(1, 3, 8, 10),))
    assert db(model(x := torch.randn(1, 3, 8, 10)), lowered.run(x)) > 30


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda y: y * 1.05, "mismatch"),
        (lambda y: y.index_fill(0, torch.tensor([0]), torch.nan), "mismatch"),
        (lambda y: y.flatten(), "mismatch"),
        (lambda y: y.index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(2.0)), "mismatch"),
        (lambda y: y.half().float(), None),
    ],
)
def test_the_comparison_takes_rounding_and_nothing_else(change, kind):
    x = torch.randn(16, 16)
    draft, target = open_draft(capture(module(torch.tanh), x)), Target.parse(FP16)
    comparison = Comparison(draft, [Sample((x,))], Limits.of(draft, target), rounding=target)
    failure = comparison.judge([[change(x.tanh())]]).failure
    assert (failure and failure.kind) == kind


@pytest.mark.parametrize("target", [FP16, W8])
def test_the_patch_convolution_cure_runs_on_the_npu(target):
    class ByMatmul(fxmend.Pass):
        def transform(self, call):
            return patches_by_matmul(call) if call.name == "conv2d" else None

    model, _ = build(founding.vit_patch_embedding)
    image = torch.randn(1, 3, 64, 72)
    program = ByMatmul()(torch.export.export(model, (image,))).program
    assert "aten.conv2d.default" not in operators(program)
    lowered = fxmend.lower(program, target=target, strict=True)
    assert db(model(image), lowered.run(image)) > 30


def test_reduce_writes_a_script_that_fails_alike_without_the_weights(tmp_path):
    layers = [nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.AvgPool2d(2, ceil_mode=True)]
    model = nn.Sequential(*layers, nn.Tanh(), nn.Conv2d(4, 2, 1)).eval()
    reproducer = fxmend.reduce(model, torch.randn(1, 4, 5, 7), target=FP16)
    assert reproducer.operators == ("avg_pool2d",)
    assert not reproducer.holds_user_data and "executorch 1.6" in reproducer.script
    assert "fxmend" not in reproducer.script
    reproducer.save(tmp_path / "repro.py")
    ran = subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True, text=True)
    assert "AssertionError: signal to noise" in ran.stderr


def test_reduce_keeps_an_in_place_fault_and_makes_weights_up():
    assert fxmend.reduce(*build(numerics.add_inplace_alpha), target=FP16).operators == (
        "clone",
        "add",
    )
    model, inputs = build(weights.conv_flipped_kernel)
    script = fxmend.reduce(model, inputs, target=FP16).script
    assert "uniform([4, 3, 2, 5]" in script and f"{model.kernel.flatten()[0]:.4f}" not in script


def test_reduce_says_so_where_nothing_fails():
    with pytest.raises(FxmendError, match="nothing to reduce"):
        fxmend.reduce(module(torch.relu), torch.randn(4), target=FP16)
