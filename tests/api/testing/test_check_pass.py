"""The kinds of pass that `check_pass` takes, and what it leaves alone."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.passes.infra.pass_base import PassResult

from fxmend import Effect, InputError, Pass, Rule, Scope, Violation
from fxmend.passes import Declined, Rewrite
from fxmend.testing import check_pass, seeded_models

aten = torch.ops.aten


@pytest.fixture
def case():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU()).eval(), (torch.randn(2, 3),)


class AnyRelu(Rule):
    code: str = "OWN001"
    ops: frozenset = frozenset({aten.relu})
    effect: Effect = Effect.CRASH

    def check(self, call):
        return Violation("a ReLU")

    @staticmethod
    def fix(x):
        return x.clamp(min=0)


class DoublesAndHalves(Pass):
    def transform(self, call):
        if isinstance(call.result, torch.Tensor) and call.op in (aten.conv2d, aten.add, aten.relu):
            return call.rewritten(lambda *a, **k: call.node.target(*a, **k) * 2 / 2)
        return None


@pytest.mark.parametrize(
    "a_pass", [lambda module: None, copy.deepcopy, lambda module: PassResult(module, False)]
)
def test_a_plain_pass_may_return_nothing_a_module_or_a_result(a_pass, case):
    assert check_pass(a_pass, *case) is None


def test_a_plain_pass_may_not_return_anything_else(case):
    with pytest.raises(AssertionError, match="it returned a Graph,"):
        check_pass(lambda module: module.graph, *case)


@pytest.mark.parametrize("quantized", [False, True])
def test_right_passes_hold_on_any_model(quantized):
    for case in seeded_models(5, 12, quantized=quantized):
        assert check_pass(lambda module: None, *case) is None
        assert check_pass(AnyRelu(), *case).ok


def test_a_pass_with_a_transform_is_checked(case):
    class DropsRelu(Pass):
        def transform(self, call):
            return Rewrite(torch.clone, call["input"]) if call.op is aten.relu else None

    assert not check_pass(DoublesAndHalves(), *case).findings
    with pytest.raises(AssertionError, match=r"DropsRelu: PAS001 .* computes something else"):
        check_pass(DropsRelu(), *case)


def test_a_transform_that_raises_fails(case):
    class Careless(Pass):
        def transform(self, call):
            return call.weight and None

    with pytest.raises(AssertionError, match="Error"):
        check_pass(Careless(), *case)


def test_a_rule_may_decline_with_its_own_reason(case):
    class Declines(AnyRelu):
        def rewrite(self, call):
            raise Declined("the operand is too small to gain anything")

    assert [finding.status for finding in check_pass(Declines(), *case).findings] == [
        "not-repaired"
    ]


def test_an_inexact_fix_is_held_to_the_tolerance():
    ramp = (torch.linspace(-1, 1, 9),)

    class Smooths(AnyRelu):
        exact: bool = False

        @staticmethod
        def fix(x):
            return nn.functional.softplus(x, beta=200)

    with pytest.raises(AssertionError, match="output 0 differs"):
        check_pass(Smooths(), nn.ReLU(), ramp)
    assert check_pass(Smooths(), nn.ReLU(), ramp, tolerance=20).ok


def test_the_target_follows_the_rules_scope(case):
    rule = AnyRelu(scope=Scope(backend="xnnpack", precisions=("int8",)))
    assert check_pass(rule, *case).target.name == "xnnpack:int8"
    with pytest.raises(InputError, match="nothing would be checked"):
        check_pass(rule, *case, target="vulkan")


def test_a_class_in_place_of_a_rule_is_explained(case):
    with pytest.raises(InputError, match="not an instance"):
        check_pass(AnyRelu, *case)


def test_the_users_module_survives_a_pass_that_writes_to_weights(case):
    def zero_weights(module):
        for weight in module.parameters():
            weight.data.zero_()

    before = copy.deepcopy(case[0].state_dict())
    with pytest.raises(AssertionError, match="output 0 differs"):
        check_pass(zero_weights, *case)
    torch.testing.assert_close(case[0].state_dict(), before, rtol=0, atol=0)


def test_a_rule_that_writes_to_weights_fails(case):
    class Scribbles(AnyRelu):
        def check(self, call):
            call.producer().producer("weight").constant().data.zero_()

    with pytest.raises(AssertionError, match=r"it changed 0\.weight in the user's module"):
        check_pass(Scribbles(), *case)


def test_a_pass_that_writes_to_an_input_fails():
    def in_place(module):
        for node in module.graph.find_nodes(op="call_function", target=aten.relu.default):
            node.target = aten.relu_.default

    with pytest.raises(AssertionError, match="other values in input 0"):
        check_pass(in_place, nn.ReLU(), (torch.tensor([-1.0, 1.0]),))
