import torch
from torch import nn

import fxmend
from fxmend import Call, Effect, Rule, Scope, Violation


class SteepSlope(Rule):
    """The backend computes max(x, slope * x), which is a leaky ReLU only for slopes up to 1."""

    code: str = "OWN001"
    ops: frozenset = frozenset({torch.ops.aten.leaky_relu})
    effect: Effect = Effect.WRONG_RESULT
    scope: Scope = Scope(backend="qnn")

    def check(self, call: Call) -> Violation | None:
        if call.negative_slope > 1:
            return Violation(f"the slope is {call.negative_slope}, and the backend needs at most 1")
        return None


target = "qnn:SM8650:fp16"
model, inputs = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(1.5)).eval(), (torch.randn(2, 4),)
report = fxmend.diagnose(model, inputs, target, rules=[SteepSlope()], select=["OWN"])
assert [finding.code for finding in report.findings] == ["OWN001"]

from fxmend.passes import Witness


class MendedSteepSlope(SteepSlope):
    remedy: str = "writes it as two ReLUs"

    witness = Witness(lambda x: nn.functional.leaky_relu(x, 1.5), (2, 4))

    @staticmethod
    def fix(x, negative_slope):
        return x.relu() - negative_slope * (-x).relu()


rule = MendedSteepSlope()
model, inputs = rule.witness.build()
fixed = fxmend.repair(model, inputs, target, rules=[rule], select=["OWN"])
assert [finding.status for finding in fixed.report.findings] == ["repaired"]
torch.testing.assert_close(fixed.program.module()(*inputs), model(*inputs))

from hypothesis import given, settings

from fxmend.testing import check_pass, models, single_operators

seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)
findings = []


@seeded
@given(single_operators("leaky_relu") | models(["leaky_relu", "conv2d", "add"], max_operators=3))
def test_steep_slope(case):
    findings.extend(check_pass(rule, *case).findings)


test_steep_slope()
assert findings

def rebuild_layer_norms(module: torch.fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if node.target is torch.ops.aten.layer_norm.default:
            node.args = node.args[:4]


@seeded
@given(single_operators("layer_norm"))
def test_layer_norms(case):
    check_pass(rebuild_layer_norms, *case)


try:
    test_layer_norms()
except AssertionError as error:
    print(error)
else:
    raise SystemExit("the bug was not found")
