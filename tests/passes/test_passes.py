"""A pass checks its preconditions first, and the report says what it did with each node."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from fxmend import Effect, Pass, Rule, Scope, Violation
from fxmend.passes import DecomposeColIm
from support import FP16, W8, module, operators, quantized_by_stock

aten = torch.ops.aten


def record(report, name):
    (found,) = (each for each in report.passes if each.name == name)
    return found


@pytest.fixture
def windows():
    """One unfold that tiles the image, and one that is dilated."""

    def forward(m, x):
        x = m.conv(x).relu()
        return F.unfold(x, 2, stride=2), F.unfold(x, 2, dilation=2)

    return module(forward, conv=nn.Conv2d(2, 2, 1)), (torch.randn(1, 2, 6, 6),)


def test_diagnose_only_reports(windows):
    done = record(fxmend.diagnose(*windows, FP16), "DecomposeColIm")
    assert (done.checked, done.transformed, done.fallbacks) == (2, (), ())
    assert ("im2col_1", "COL002") in {(unfit.node, unfit.code) for unfit in done.reported}


@pytest.mark.parametrize(
    "run",
    [
        lambda *model: fxmend.repair(*model, FP16),
        lambda *model: fxmend.lower(*model, FP16),
        lambda *model: DecomposeColIm()(torch.export.export(*model)),
    ],
)
def test_a_fit_node_is_transformed_and_an_unfit_one_gets_the_fallback(windows, run):
    report = run(*windows).report
    done = record(report, "DecomposeColIm")
    assert done.own and done.transformed == ("im2col",) and not done.reported
    assert {unfit.node for unfit in done.fallbacks} == {"im2col_1"}
    assert "DecomposeColIm" in str(report)
    assert "DecomposeColIm" in {each["name"] for each in json.loads(report.to_json())["passes"]}


def test_the_edge_passes_come_back_from_the_worker(windows):
    report = fxmend.lower(*windows, W8).report
    for name in ("LayoutTransform", "FoldQDQ"):
        done = record(report, name)
        assert (done.stage, done.own) == ("edge", True)
        assert done.checked and {"conv2d", "relu"} & set(done.transformed)


class Raises(Rule):
    code: str = "OWN001"
    ops: frozenset = frozenset({aten.relu})
    effect: Effect = Effect.CRASH

    def check(self, call):
        raise KeyError("a bug in the rule")


class ReluByClamp(Pass):
    preconditions: tuple[Rule, ...] = (Raises(),)

    def transform(self, call):
        return call.rewritten(lambda x: x.clamp(min=0)) if call.name == "relu" else None


def test_a_node_whose_precondition_cannot_be_checked_is_not_transformed():
    result = ReluByClamp()(torch.export.export(module(torch.relu), (torch.randn(3),)))
    assert operators(result.program) == ["aten.relu.default"]
    assert [unfit.code for unfit in result.report.passes[0].reported] == ["OWN001"]
    assert [each.code for each in result.report.unchecked] == ["OWN001"]


class AnyConvolution(Rule):
    code: str = "OWN002"
    ops: frozenset = frozenset({aten.conv2d})
    effect: Effect = Effect.DEVICE_RISK

    def check(self, call):
        return Violation(f"it is in {call.precision.name}")


@pytest.fixture
def two_convolutions():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh(), nn.Conv2d(2, 2, 1)).eval()
    return model, (torch.randn(1, 2, 4, 4),)


def test_a_quantized_node_is_in_scope_on_a_float_target(two_convolutions):
    program = quantized_by_stock(*two_convolutions, W8)
    rules = [AnyConvolution(scope=Scope(quantized=True))]
    report = fxmend.diagnose(program, two_convolutions[1], FP16, rules=rules, select=["OWN"])
    assert {finding.message for finding in report.findings} == {"it is in 8a8w"}
    assert not fxmend.diagnose(*two_convolutions, FP16, rules=rules, select=["OWN"]).findings


def test_a_module_kept_in_float_gets_the_float_rules(two_convolutions):
    rules = [AnyConvolution(scope=Scope(quantized=False))]
    lowered = fxmend.lower(*two_convolutions, W8, rules=rules, select=["OWN"], keep_float=["2"])
    assert [(f.nodes, f.message) for f in lowered.report.findings] == [
        (("conv2d_1",), "it is in fp16")
    ]


class NeedsCodes(AnyConvolution):
    def check(self, call):
        if "dequantize" in str(call.node.args[0].target):
            raise KeyError("a bug in the rule")


def test_the_check_after_quantizing_keeps_what_it_could_not_check(two_convolutions):
    report = fxmend.lower(*two_convolutions, "xnnpack:int8", rules=[NeedsCodes()]).report
    assert [each.code for each in report.unchecked] == ["OWN002"]
