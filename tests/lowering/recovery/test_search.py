"""The search alone, on a planted fault that no piece of the graph shows."""

import pytest
import torch
import torch.nn.functional as F

from fxmend import Target
from fxmend.lowering.recovery.clock import Clock
from fxmend.lowering.recovery.cut import Cutter
from fxmend.lowering.recovery.search import Search
from fxmend.lowering.scenarios.samples import Sample
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.engine import Engine
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.marks import Mark
from support import FP16, module

LENGTH = 24


def on_cpu(draft):
    return [place for place, node in enumerate(draft.operations) if Mark.CPU.of(node)]


def chain(x):
    for step in range(LENGTH):
        x = x + step
    return x


def search_chain(is_mended):
    def attempt(draft, calls):
        if len(draft.operations) == LENGTH and not is_mended(on_cpu(draft)):
            raise Failure("lower", "exception", "the graph does not compile")
        return on_cpu(draft)

    x = torch.randn(3)
    draft = open_draft(capture(module(chain), x))
    engine = Engine((), Target.parse(FP16))
    search = Search(draft, [Sample((x,))], attempt, len, Mark.CPU, engine, Clock(600, None))
    outcome = search.run(lambda failure: None)
    return outcome if isinstance(outcome, Failure) else outcome[1]


@pytest.mark.parametrize("culprit", [0, 7, 13, LENGTH - 1])
def test_a_fault_of_the_whole_graph_moves_only_the_node_that_mends_it(culprit):
    assert search_chain(lambda moved: culprit in moved) == [culprit]


def test_moving_the_whole_graph_to_the_cpu_is_no_recovery():
    assert "fails on the CPU too" in search_chain(lambda moved: len(moved) == LENGTH).why_unfixed


def test_an_error_of_the_search_is_not_taken_for_a_subgraph_that_passes(monkeypatch):
    def cut(self, units, like):
        if len(units) > 3:
            raise KeyError("a bug in the cutter")
        return working(self, units, like)

    def attempt(draft, calls):
        if any(n.args[1] == 13 and not Mark.CPU.of(n) for n in draft.operations):
            raise Failure("lower", "exception", "13 does not compile")
        return on_cpu(draft)

    working, x = Cutter.cut, torch.randn(3)
    monkeypatch.setattr(Cutter, "cut", cut)
    draft, engine = open_draft(capture(module(chain), x)), Engine((), Target.parse(FP16))
    search = Search(draft, [Sample((x,))], attempt, len, Mark.CPU, engine, Clock(600, None))
    assert search.run(lambda failure: None)[1] == [13]
    assert "a bug in the cutter" in search.own_error


def test_fixes_that_mend_each_part_and_never_the_model_do_not_take_turns():
    def attempt(draft, calls):
        attempts.append(draft)
        assert len(attempts) < 200
        if len(calls) > 1:
            raise Failure("execute", "exception", "only a later call fails")
        return on_cpu(draft)

    x, attempts = torch.randn(3), []
    draft = open_draft(capture(module(lambda x: F.softplus(F.silu(x))), x))
    engine, samples = Engine((), Target.parse(FP16)), [Sample((x,)), Sample((x[:2],))]
    search = Search(draft, samples, attempt, len, Mark.CPU, engine, Clock(600, None))
    assert "fails on the CPU too" in search.run(lambda failure: None).why_unfixed
