"""The kit's own comparison tells rounding from faults."""

import pytest
import torch
from torch import nn

from fxmend import Target
from fxmend.testing.agreement import Leeway, disagreement

FP16 = Leeway.of(Target.parse("qnn:SM8650:fp16"))


class Winner(nn.Module):
    def forward(self, x):
        return x.argmax(-1)


def test_a_near_tie_may_fall_either_way_but_a_clear_winner_may_not():
    inputs = (torch.tensor([[1.0, 1.0001, 0.0], [0.0, 2.0, 1.0]]),)
    assert disagreement(Winner(), inputs, [torch.tensor([0, 1])], FP16) is None
    assert "at [1] it is 2, not 1" in disagreement(Winner(), inputs, [torch.tensor([1, 2])], FP16)


@pytest.mark.parametrize(
    ("spoil", "symptom"),
    [
        (lambda y: [y.half().float()], None),
        (lambda y: [y.roll(1)], "differs"),
        (lambda y: [y.index_fill(0, torch.tensor(3), torch.nan)], "at [3] it is nan"),
        (lambda y: [y.double()], "is float64[20], not float32[20]"),
        (lambda y: [y[None]], "is float32[1, 20], not float32[20]"),
        (lambda y: [y, y], "2 outputs, not 1"),
    ],
)
def test_only_rounding_passes(spoil, symptom):
    x = torch.linspace(-2, 2, 20)
    said = disagreement(nn.Tanh(), (x,), spoil(x.tanh()), FP16)
    assert said is None if symptom is None else symptom in said
