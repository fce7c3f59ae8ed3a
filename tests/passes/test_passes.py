"""A pass checks its preconditions first, and the report says what it did with each node."""

import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from fxmend import Effect, Pass, Rule, Scope, Violation
from fxmend.layout import LayoutTransform
from fxmend.passes import DecomposeColIm, FoldQDQ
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


class RaisesLater(Rule):
    """It has no fix, and its check raises once another rule has rewritten the operand."""

    code: str = "OWN003"
    ops: frozenset = frozenset({aten.tanh})
    effect: Effect = Effect.CRASH

    def check(self, call):
        return {"relu": Violation("a tanh of a relu")}[call.producers[0].name]


class NoRelu(Rule):
    code: str = "OWN004"
    ops: frozenset = frozenset({aten.relu})
    effect: Effect = Effect.CRASH

    def check(self, call):
        return Violation("a relu")

    @staticmethod
    def fix(x):
        return x.clamp(min=0)


def test_a_finding_stands_where_its_check_raises_on_a_later_walk():
    model, rules = module(lambda x: x.relu().tanh()), [RaisesLater(), NoRelu()]
    report = fxmend.repair(model, torch.randn(3), FP16, rules=rules, select=["OWN"]).report
    assert {f.code: f.stands for f in report.findings} == {"OWN003": True, "OWN004": False}
    assert not report.ok


class ForgetsToWork(DecomposeColIm):
    def transform(self, call):
        return None


def test_a_pass_that_breaks_its_postcondition_is_reported(windows):
    report = ForgetsToWork()(torch.export.export(*windows)).report
    (broken,) = (finding for finding in report.findings if finding.code == "PAS002")
    assert broken.nodes == ("im2col",) and "is left in the graph" in broken.message
    assert not report.ok


class DropsPermutes(LayoutTransform):
    def work(self, edge, unfit):
        changed = super().work(edge, unfit)
        edge.plan = dataclasses.replace(edge.plan, permutes=())
        return changed


class DropsEncodings(FoldQDQ):
    def work(self, edge, unfit):
        changed = super().work(edge, unfit)
        edge.plan = dataclasses.replace(edge.plan, encodings={})
        return changed


@pytest.mark.parametrize("planner", [DropsPermutes(), DropsEncodings()])
def test_a_plan_that_breaks_its_postcondition_is_refused(two_convolutions, planner):
    with pytest.raises(fxmend.FxmendError, match="breaks its postcondition"):
        planner.plan(quantized_by_stock(*two_convolutions, W8))


class NoTanhInChannelsLast(Rule):
    code: str = "OWN005"
    ops: frozenset = frozenset({aten.tanh})
    effect: Effect = Effect.CRASH

    def check(self, call):
        return Violation("a tanh")


def test_the_users_own_layout_transform_is_the_one_that_runs(two_convolutions):
    own = LayoutTransform(own_preconditions=(NoTanhInChannelsLast(),))
    usual, changed = (
        fxmend.lower(*two_convolutions, FP16, select=[], passes=passes).report
        for passes in ([], [own])
    )
    assert [each.name for each in usual.passes] == ["FoldQDQ", "LayoutTransform"]
    assert "tanh" in record(usual, "LayoutTransform").transformed
    done = record(changed, "LayoutTransform")
    assert [unfit.code for unfit in done.fallbacks] == ["OWN005"] and "tanh" not in done.transformed
    assert changed.ok and changed.verified


def test_each_fallback_in_a_record_has_its_finding(windows):
    report = fxmend.lower(*windows, W8).report
    fallbacks = {u.code for each in report.passes if each.stage == "aten" for u in each.fallbacks}
    assert fallbacks and fallbacks <= {finding.code for finding in report.findings}


class Untraceable(NoRelu):
    @staticmethod
    def fix(x):
        raise KeyError("a bug in the fix")


class Specializes(NoRelu):
    @staticmethod
    def fix(x):
        return torch.stack([x[row].clamp(min=0) for row in range(len(x))])


@pytest.mark.parametrize(
    ("rule", "why"), [(Untraceable(), "a bug in the fix"), (Specializes(), "dynamic dimension")]
)
def test_a_dynamic_dimension_is_blamed_only_for_its_own_errors(rule, why):
    shapes, x = (({0: torch.export.Dim("n", max=9)},),), torch.randn(3, 2)
    options = {"dynamic_shapes": shapes, "rules": [rule], "select": ["OWN"]}
    (finding,) = fxmend.repair(module(torch.relu), x, "xnnpack", **options).report.findings
    assert why in finding.help
