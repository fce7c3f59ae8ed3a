"""Draws spread over all operators, go where the pass acts, and say where it never did."""

import pytest
import torch
from hypothesis import Phase, given, settings

from fxmend.passes import DecomposeColIm
from fxmend.testing import IdlePassWarning, check_pass, models, operator_names, record_activity

aten = torch.ops.aten


def search(a_pass, examples, strategy):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(strategy)
    def check(case):
        check_pass(a_pass, *case)

    check()


def test_few_draws_reach_every_operator():
    drawn = set()

    @settings(max_examples=80)
    @given(models())
    def draw(case):
        drawn.update(case[0].recipe.operators)

    draw()
    assert drawn == set(operator_names())


@pytest.mark.parametrize(
    ("old", "new"),
    [(aten.amin.default, aten.amax.default), (aten.maximum.default, aten.minimum.default)],
)
def test_a_swap_of_opposites_is_found_among_all_operators(old, new):
    def swap(module):
        for node in module.graph.find_nodes(op="call_function", target=old):
            node.target = new

    with pytest.raises(AssertionError, match="differs"):
        search(swap, 20, models())


def test_a_pass_that_never_acts_is_a_warning():
    with pytest.warns(IdlePassWarning, match="DecomposeColIm acted on 0 of 3 models.*COL002"):
        search(DecomposeColIm(), 3, models(["relu"]))


def test_the_activity_names_the_rules_that_never_fired():
    model = torch.nn.Unfold(3, dilation=2)
    with record_activity() as activities:
        check_pass(DecomposeColIm(), model, torch.randn(1, 2, 8, 8))
    activity = activities["DecomposeColIm"]
    assert (activity.models, activity.changed) == (1, 1)
    assert "COL002" in activity.acted and "COL006" in activity.idle
