"""A session keeps its state from call to call, whatever stands behind it."""

import pytest
import torch
from torch import nn

import fxmend
from fxmend import Target
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.scenarios.samples import Sample, answers
from support import FP16, module


@pytest.mark.parametrize("target", [FP16, "xnnpack"])
def test_two_sessions_count_apart_and_start_anew(target):
    model = module(lambda m, x: m.total.add_(x) * 2, total=nn.Buffer(torch.ones(4)))
    buffer = fxmend.lower(model, x := torch.ones(4), target).buffer
    executor = backend_of(Target.parse(target)).executor
    one, other = executor.open(buffer, 60), executor.open(buffer, 60)
    assert one.call("forward", [x])[0][0].round() == 4
    samples = [Sample((x,)), Sample((x,)), Sample((x,), fresh=True)]
    assert [results[0][0].round() for results in answers(other, samples)] == [4, 6, 4]
    assert [results[0][0].round() for results in answers(one, samples[:1])] == [6]
