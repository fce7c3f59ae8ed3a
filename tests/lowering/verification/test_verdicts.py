"""A report says ok only of a program that gives the model's answers."""

import pytest
import torch
from torch import nn

import fxmend
from fxmend import Effect, Rule, Target, Violation
from fxmend.diagnostics import Status
from fxmend.lowering.scenarios.samples import Sample
from fxmend.lowering.scenarios.values import made_up_samples
from fxmend.lowering.verification.comparison import Comparison
from fxmend.lowering.verification.policy import Limits
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.runtime.compare import sqnr
from support import FP16, W8, module, quantized_by_stock

aten = torch.ops.aten


class Always(Rule):
    code: str = "OWN001"
    effect: Effect = Effect.CRASH
    exact: bool = False

    def check(self, call):
        return Violation("it is there")


class LeastForGreatest(Always):
    ops: frozenset = frozenset({aten.argmax})
    fix = staticmethod(torch.argmin)


class RoughTanh(Always):
    ops: frozenset = frozenset({aten.tanh})
    fix = staticmethod(lambda x: (2 * x).sigmoid() * 2.04 - 1.02)


def failure_of(function, x, given, target=FP16):
    draft, target = open_draft(capture(module(function), x)), Target.parse(target)
    comparison = Comparison(draft, [Sample((x,))], Limits.of(draft, target), rounding=target)
    return comparison.judge([[given]]).failure


def test_a_crash_without_a_fix_stands_where_nothing_was_executed():
    report = fxmend.lower(module(torch.lgamma), torch.rand(4), "portable", verify=False).report
    assert not report.ok
    assert [(f.code, f.status) for f in report.findings] == [("OPS001", Status.NOT_REPAIRED)]


def test_an_inexact_fix_may_not_change_an_index():
    model, x = module(lambda x: x.argmax(-1)), torch.randn(4, 9)
    lowered = fxmend.lower(model, x, "portable", rules=[LeastForGreatest()])
    assert lowered.report.ok and torch.equal(lowered.run(x), model(x))
    (finding,) = lowered.report.findings
    assert finding.status is Status.NOT_SEEN and "4 of 4 differ" in finding.help


def test_the_tolerance_holds_for_an_inexact_fix():
    model, x = module(torch.tanh), torch.randn(4, 9)
    lowered = fxmend.lower(model, x, "portable", rules=[RoughTanh()])
    assert 30 < lowered.report.verification.db < 40
    lowered = fxmend.lower(model, x, "portable", rules=[RoughTanh()], tolerance=80)
    assert lowered.report.ok and sqnr(model(x), lowered.run(x)) > 80


def test_integers_must_be_equal_and_of_their_type():
    ids = torch.arange(40_000, 40_016)
    assert failure_of(lambda i: i + 1, ids, ids + 1) is None
    assert failure_of(lambda i: i + 1, ids, ids + 9).kind == "mismatch"
    assert "int32" in failure_of(lambda i: i + 1, ids, (ids + 1).int()).message


def test_a_fill_hides_nothing():
    x, banned = torch.randn(4, 10), torch.arange(10) < 2

    def ban(x):
        return x.masked_fill(banned, -1e9)

    assert failure_of(ban, x, ban(x), "portable") is None
    assert failure_of(ban, x, ban(-x), "portable").kind == "mismatch"


def test_a_written_input_is_compared_and_reaches_the_caller():
    model = module(lambda x, cache: cache.add_(x).sum(0))
    x, cache = torch.randn(3, 4), torch.ones(3, 4)
    lowered = fxmend.lower(model, (x, cache), "xnnpack")
    assert len(lowered.report.verification.outputs) == 2
    assert torch.equal(cache, torch.ones(3, 4))
    lowered.run(x, cache)
    torch.testing.assert_close(cache, x + 1)


@pytest.mark.parametrize("ids", [torch.arange(12), torch.full((12,), 7)])
def test_integer_inputs_are_varied(ids):
    (sample,), notes = made_up_samples(open_draft(capture(nn.Embedding(12, 2), ids)), False)
    assert not torch.equal(sample.inputs[0], ids) and not notes


def test_a_sample_that_the_model_refuses_leaves_a_note():
    model, x = module(torch.linalg.cholesky), torch.eye(6)
    samples, notes = made_up_samples(open_draft(capture(model, x)), False)
    assert not samples and "Not checked on other values" in notes[0]


def test_a_lossy_program_is_held_to_the_real_limit():
    model, x = module(lambda x: ((x + 1000) - 1000).tanh()), torch.randn(8, 8)
    report = fxmend.lower(model, x, FP16, select=[], budget=0).report
    (output,) = report.verification.outputs
    assert not report.ok and output.db < output.required_db == 30


def test_a_model_that_came_quantized_has_no_loss_of_fxmends():
    program = quantized_by_stock(nn.Conv2d(2, 2, 1).eval(), (x := torch.randn(1, 2, 4, 4),), W8)
    verification = fxmend.lower(program, x, W8).report.verification
    assert verification.executed and verification.quantization_db is None
