import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fxmend
from fxmend.passes.graph.tensors import rank_of
from support import FP16, module

STEPS = {
    "permute": lambda x, order: x.permute(order),
    "softmax": lambda x, order: x.softmax(order[0]),
    "sum": lambda x, order: x.sum(order[:3], keepdim=True),
    "flip": lambda x, order: x.flip(order[:2]),
    "cumsum": lambda x, order: x.cumsum(order[0]),
    "broadcast": lambda x, order: x * x.amax(sorted(order)[::2], keepdim=True).sigmoid(),
    "where": lambda x, order: torch.where(x.mean(order[0], keepdim=True) > 0, x, 0.5),
    "cat": lambda x, order: torch.cat([x, x.narrow(order[0], 0, 1)], order[0]),
    "chunk": lambda x, order: x.chunk(2, order[0])[0],
    "repeat": lambda x, order: x.repeat([1 + (dim in order[:2]) for dim in range(x.dim())]),
    "matmul": lambda x, order: x @ x.mean(order[0] % 3, keepdim=True).mT,
    "linear": lambda x, order: F.linear(x, torch.ones(2, x.shape[-1]).tril()),
}


@st.composite
def chains(draw):
    shape = draw(st.lists(st.integers(1, 3), min_size=6, max_size=7))
    steps = st.tuples(st.sampled_from(list(STEPS)), st.permutations(range(len(shape))))
    return shape, draw(st.lists(steps, min_size=1, max_size=3))


@settings(max_examples=25)
@given(chains())
def test_no_tensor_of_high_rank_is_left(chain):
    shape, steps = chain

    def forward(x):
        x = x.reshape(shape)
        for name, order in steps:
            x = STEPS[name](x, order)
        return x.flatten()

    model, x = module(forward), torch.randn(shape).flatten()
    repaired = fxmend.repair(model, x, target=FP16)
    assert not [finding for finding in repaired.report.findings if finding.stands]
    torch.testing.assert_close(repaired.program.module()(x), model(x))
    if repaired.report.findings:
        assert max(map(rank_of, repaired.program.graph.nodes)) <= 5


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_convex_upsampling_is_one_partition(precision):
    def forward(mask, flow):
        weights = mask.view(1, 1, 9, 2, 2, 4, 5).softmax(2)
        near = F.unfold(flow, 3, padding=1).view(1, 2, 9, 1, 1, 4, 5)
        return (weights * near).sum(2).permute(0, 1, 4, 2, 5, 3).reshape(1, 2, 8, 10)

    inputs = torch.randn(1, 36, 4, 5), torch.randn(1, 2, 4, 5)
    report = fxmend.lower(module(forward), inputs, target=f"qnn:SM8650:{precision}").report
    assert (report.placement.delegate_calls, report.placement.cpu_kernels) == (
        {"QnnBackend": 1},
        {},
    )
    assert report.verification.db > 25
