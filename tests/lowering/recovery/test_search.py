"""The search alone, on a planted fault that no piece of the graph shows."""

import pytest
import torch

from fxmend import Target
from fxmend.lowering.recovery.clock import Clock, GaveUp
from fxmend.lowering.recovery.search import Search
from fxmend.lowering.scenarios.samples import Sample
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.marks import Mark
from support import FP16, module

LENGTH = 24


def on_cpu(draft):
    return [place for place, node in enumerate(draft.operations) if Mark.CPU.of(node)]


def search_chain(is_mended):
    def forward(x):
        for step in range(LENGTH):
            x = x + step
        return x

    def attempt(draft, calls):
        if len(draft.operations) == LENGTH and not is_mended(on_cpu(draft)):
            raise Failure("lower", "exception", "the graph does not compile")
        return on_cpu(draft)

    x = torch.randn(3)
    draft = open_draft(capture(module(forward), x))
    search = Search(
        draft, [Sample((x,))], attempt, len, Mark.CPU, Target.parse(FP16), (), Clock(600, None)
    )
    return search.run(lambda failure: None)[1]


@pytest.mark.parametrize("culprit", [0, 7, 13, LENGTH - 1])
def test_a_fault_of_the_whole_graph_moves_only_the_node_that_mends_it(culprit):
    assert search_chain(lambda moved: culprit in moved) == [culprit]


def test_moving_the_whole_graph_to_the_cpu_is_no_recovery():
    with pytest.raises(GaveUp):
        search_chain(lambda moved: len(moved) == LENGTH)
