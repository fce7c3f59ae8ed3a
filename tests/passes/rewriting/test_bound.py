"""The bound on what a fix may cost."""

import pytest
import torch
import torch.nn.functional as F

import fxmend
from fxmend import Effect, Rule, Violation
from fxmend.passes.graph.ops import ops
from support import module, operators


def repaired(name, function, model, *inputs):
    class Unwanted(Rule):
        """The operator is not wanted."""

        code: str = "MY001"
        ops: frozenset = ops(name)
        effect: Effect = Effect.CRASH
        fix = staticmethod(function)

        def check(self, call):
            return Violation(name)

    return fxmend.repair(module(model), inputs, "portable", rules=[Unwanted()], select=["MY"])


def by_matrix(x):
    return F.linear(x, torch.eye(x.shape[-1]) * -1)


def by_all_pairs(x):
    return (x[..., None] * -1 + x[..., None, :] * 0).mean(-1)


def by_long_filter(x):
    taps = F.pad(torch.full((1, 1, 1), -1.0), (2000, 2000))
    return F.conv1d(x, taps, padding=2000)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (by_matrix, "add 3,814,697.27 MB of constants, for an operator that works on 7.63 MB"),
        (by_all_pairs, "make a tensor of 3,814,697.27 MB"),
        (by_long_filter, "take 4,002,000,000 multiply-adds"),
    ],
)
def test_a_costly_fix_declines_before_it_allocates(function, reason):
    assert repaired("neg", function, torch.neg, torch.randn(1, 1, 50)).report.ok
    result = repaired("neg", function, torch.neg, torch.randn(1, 1, 1_000_000))
    (finding,) = result.report.findings
    assert finding.status == "not-repaired" and reason in finding.help
    assert operators(result.program) == ["aten.neg.default"]


def test_a_composite_operator_may_cost_what_its_parts_cost():
    x = torch.randn(512, 512)
    model = lambda a, b: torch.einsum("ij,jk->ik", a, b)  # noqa: E731
    result = repaired("einsum", lambda _, pair, path: pair[0] @ pair[1], model, x, x.clone())
    assert operators(result.program) == ["aten.matmul.default"]
