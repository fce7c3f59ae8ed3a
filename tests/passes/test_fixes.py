"""Each fix, over its operators' whole argument space, whether or not the rule's check fires."""

import pytest
import torch

import fxmend
from fxmend import Violation
from fxmend._catalogue import all_rules
from fxmend.passes import Declined
from fxmend.testing import check_pass, operator_names, seeded_models
from support import FP16, W8, db, run

RULES = {rule.code: rule for rule in all_rules()}
NAMES = operator_names()


def named(*parts):
    return [name for name in NAMES if any(part in name for part in parts)]


OPERATORS = {
    **dict.fromkeys(["COL001", "COL002", "COL003", "COL004", "COL005"], ("unfold",)),
    **dict.fromkeys(["COL006", "COL007"], ("fold",)),
    "CNV001": ["conv1d", "conv2d", "conv3d"],
    "CNV002": named("conv"),
    "CNV003": ["conv3d"],
    "CNV004": ["conv1d", "conv2d"],
    "CNV005": ["conv1d", "conv2d"],
    "CNV007": ["conv1d", "conv2d", "conv3d"],
    "POL007": ["avg_pool1d", "avg_pool2d"],
    "MAT006": ["matmul", "bmm", "einsum"],
    "RNK003": ["gather", "scatter", "embedding", *named("index_")],
    "CNV006": named("conv_transpose"),
    "CNV008": named("conv"),
    "CNV009": ["conv1d", "conv2d"],
    "CNV010": ["conv2d"],
    "CNV011": ["conv_transpose2d", "conv_transpose3d"],
    "CNV012": ["conv1d", "conv2d"],
    "CNV013": ["conv1d", "conv2d"],
    "LAY015": ["softmax"],
    "ARI009": ["lerp"],
    "LAY014": ["triangle"],
    "RNK004": ["leaky_relu"],
    "LAY013": ["cumsum"],
    "IDX008": ["index"],
    "NRM006": ["batch_norm"],
    "MAT005": ["cosine_similarity"],
    "CST001": ["conv2d", "layer_norm", "group_norm", "prelu", "embedding"],
    "CST002": named("conv_transpose"),
    "POL001": ["max_pool2d", "avg_pool2d", "avg_pool3d"],
    "POL002": named("pool", "pixel"),
    "POL003": ["avg_pool1d", "avg_pool2d", "avg_pool3d"],
    "POL004": ["max_pool1d", "max_pool2d", "max_pool3d"],
    "POL005": named("adaptive_max"),
    "POL006": named("adaptive_avg"),
    "RSZ001": named("nearest"),
    "RSZ002": ["interpolate_bilinear", "interpolate_bicubic"],
    "RSZ003": ["interpolate_linear", "interpolate_trilinear"],
    "PAD001": ["pad_negative"],
    "PAD002": named("pad_"),
    **dict.fromkeys(["PAD004", "PAD005"], ("pad_constant", "pad_negative")),
    "NRM001": ["batch_norm"],
    "NRM003": ["instance_norm"],
    "NRM004": ["group_norm"],
    "NRM005": ["layer_norm", "rms_norm"],
    "ARI001": ["elu", "selu", "celu"],
    "ARI002": ["add", "sub", "arithmetic_in_place"],
    "ARI003": ["softplus", "mish"],
    "ARI004": ["erf"],
    "ARI008": ["tanh"],
    "MAT004": named("attention"),
    "CAS001": ["cast_to_integer"],
    "MAT001": ["matmul"],
    "RED001": ["max", "min"],
    "RED002": ["sum", "mean", "max", "amin"],
    "RED004": ["topk", "sort"],
    "IDX001": ["index", "index_two_axes"],
    "IDX003": ["scatter_add"],
    "IDX006": ["roll"],
    "QNT002": ["stack", "slice_assignment"],
    "LAY001": ["amin"],
    "LAY002": ["stack"],
    "LAY003": ["repeat"],
    "LAY004": ["maximum", "where", "masked_fill"],
    "LAY005": ["bmm"],
    "LAY009": ["softmax", "log_softmax", "topk", "sort"],
    "LAY010": ["narrow"],
    "LAY011": ["prelu"],
    "OPS002": [
        "tensor_unfold",
        "triangle",
        "logical",
        "logsumexp",
        "softshrink",
    ],
    "OPS005": ["logsigmoid", "std"],
}
# These fixes are right, or can be traced, only where the rule's own check says so.
ONLY_WHERE_BROKEN = {"CNV008", "POL001", "LAY009", "CAS001", "RED001", "RED002", "MAT001"}
ONLY_WHERE_BROKEN |= {"OPS002", "OPS005"}


def on_every_node(rule):
    """The rule as one that each of the model's own nodes breaks, where its fix does not decline."""

    class Everywhere(type(rule)):
        def check(self, call):
            if call.draft.changed:
                return None
            try:
                self.rewrite(call)
            except Declined:
                return None
            return Violation("always")

    return Everywhere(scope=fxmend.Scope())


@pytest.mark.parametrize("code", OPERATORS)
def test_a_fix_equals_its_operator(code):
    rule = RULES[code] if code in ONLY_WHERE_BROKEN else on_every_node(RULES[code])
    target = FP16 if rule.scope.covers(fxmend.Target.parse(FP16)) else W8
    applied = 0
    for model, inputs in seeded_models(0, 7, OPERATORS[code], max_operators=1, corners=True):
        tolerance = None if rule.exact else 60
        report = check_pass(rule, model, inputs, target=target, tolerance=tolerance)
        applied += any(finding.status == "repaired" for finding in report.findings)
    assert applied


@pytest.mark.parametrize("target", [FP16, W8, "xnnpack"])
def test_repair_keeps_the_results_of_whole_graphs_and_is_idempotent(target):
    for model, inputs in seeded_models(1, 15, corners=True):
        once = fxmend.repair(model, inputs, target=target)
        exact = all(finding.fix.exact for finding in once.report.findings if finding.fix)
        assert db(run(model, inputs), run(once.program.module(), inputs)) > (80 if exact else 55), (
            model
        )
        twice = fxmend.repair(once.program, inputs, target=target)
        assert twice.program.graph_module.code == once.program.graph_module.code, model


def test_a_graph_that_breaks_no_rule_comes_back_unchanged():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(True)
    )
    exported = torch.export.export(model.eval(), (torch.randn(1, 3, 8, 8),))
    repaired = fxmend.repair(exported, target=FP16)
    assert repaired.program.graph_module.code == exported.graph_module.code
    assert not repaired.report.findings
