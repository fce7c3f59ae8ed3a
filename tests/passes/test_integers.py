"""Integer arithmetic on QNN is exact, whatever the example holds."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves

import fxmend
from fxmend.passes.graph.bounds import is_integer, proven_bounds
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.evaluate import Runner
from fxmend.passes.graph.functional import open_draft
from support import FP16, W8, module, operators, run

DIVISIONS = {
    "floor": lambda x, d: x // d,
    "trunc": lambda x, d: torch.div(x, d, rounding_mode="trunc"),
    "remainder": lambda x, d: x % d,
    "fmod": torch.fmod,
}


def assert_same(model, lowered, inputs):
    for want, got in zip(
        *map(tree_leaves, (run(model, inputs), lowered.run(*inputs))), strict=True
    ):
        torch.testing.assert_close(got, want, rtol=0, atol=0.1 if want.is_floating_point() else 0)


def on_cpu(lowered):
    return {operator.op for operator in lowered.report.placement.cpu_operators}


@pytest.mark.parametrize("target", [FP16, W8])
def test_row_and_column_of_a_peak_stay_on_the_npu(target):
    def peak(x):
        at = x.flatten(2).argmax(-1)
        return torch.stack([at // 96, at % 96], -1)

    def draw():
        heat = torch.zeros(1, 8, 96 * 96).scatter(2, torch.randint(96 * 96, (1, 8, 1)), 1.0)
        return (heat.view(1, 8, 96, 96),)

    lowered = fxmend.lower(module(peak), draw(), target, budget=0)
    assert not on_cpu(lowered)
    assert_same(module(peak), lowered, draw())


def test_long_division_is_exact_on_the_npu_for_all_of_int32():
    model = module(lambda i: [divide(i, 997) for divide in DIVISIONS.values()])
    lowered = fxmend.lower(model, (torch.ones(64, dtype=torch.int32),), FP16, budget=0)
    assert not on_cpu(lowered)
    later = torch.randint(-(2**31), 2**31, (64,), dtype=torch.int32)
    later[:6] = torch.tensor([-(2**31), 2**31 - 1, 0, -1, -997, 997])
    assert_same(model, lowered, (later,))


@pytest.mark.parametrize("target", [FP16, W8])
def test_unbounded_integers_keep_64_bits_beside_delegated_work(target):
    def forward(m, x, ids):
        hashed = (ids[:, 1:] * 1000003 + ids[:, :-1]) % 997
        divided = [divide(ids, -7) for divide in DIVISIONS.values()]
        exact = ids.sum(1), ids.cumsum(1), ids // (ids[:, :1].abs() + 1), ids >> 3, ids.sum()
        return m.fc(x), m.table(hashed), hashed + 1, *exact, *divided

    model = module(forward, fc=nn.Linear(16, 4), table=nn.Embedding(997, 4))
    model.table.weight.data.uniform_(-1, 1)[4:36:3] = torch.tensor([-1.0, 1.0, 0.0, 0.0])
    x = torch.randn(2, 16)
    lowered = fxmend.lower(model, (x, torch.arange(16).view(2, 8)), target, budget=0)
    assert not on_cpu(lowered) & {"linear", "addmm", "embedding"}
    assert_same(model, lowered, (x, torch.randint(-(2**40), 2**40, (2, 8))))


@pytest.mark.parametrize("target", [FP16, W8])
def test_large_integers_that_become_floats(target):
    def forward(m, t, scores):
        gaps = (t[:, 1:] - t[:, :-1]).float() / 1e6
        return m.fc(gaps), t > 17 * 10**11, (scores.argmax(1) / 7).long()

    model = module(forward, fc=nn.Linear(7, 4))
    scores = torch.zeros(8, 30000).scatter(1, torch.randint(30000, (8, 1)), 1.0)
    inputs = 17 * 10**11 + torch.randint(-(10**6), 10**6, (2, 8)), scores
    lowered = fxmend.lower(model, inputs, target, budget=0)
    assert not on_cpu(lowered) & {"linear", "addmm", "argmax"}
    assert_same(model, lowered, inputs)


def test_bytes_wrap_around():
    model = module(lambda a, i: (a + 200, a - a.flip(0), i.to(torch.uint8)))
    ones = torch.ones(16, dtype=torch.uint8), torch.ones(16, dtype=torch.int32)
    lowered = fxmend.lower(model, ones, FP16, budget=0)
    assert_same(model, lowered, (torch.randint(256, (16,)).byte(), torch.randint(999, (16,)).int()))


def test_the_integers_of_an_attention_mask_stay_on_the_npu():
    def forward(m, ids, mask):
        places = (mask.cumsum(1) - 1).clamp(min=0)
        states = m.words(ids) + m.places(places)
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), (ids != 0).sum(1)

    model = module(forward, words=nn.Embedding(50, 4), places=nn.Embedding(8, 4))
    inputs = torch.randint(50, (2, 8)), torch.ones(2, 8, dtype=torch.int64)
    assert not on_cpu(fxmend.lower(model, inputs, FP16, budget=0))


def test_repair_does_not_narrow_a_sum_that_may_be_large():
    program = fxmend.repair(module(lambda t: t.sum(1)), (torch.ones(2, 8).long(),), FP16).program
    large = torch.randint(2**60, (2, 8))
    assert torch.equal(program.module()(large), large.sum(1))


def test_the_cpu_sums_large_integers_exactly():
    model = module(lambda t: (t.sum(1), t.sum(0, keepdim=True)))
    lowered = fxmend.lower(model, (torch.ones(2, 8).long(),), "xnnpack", budget=0)
    assert_same(model, lowered, (torch.randint(2**59, (2, 8)),))


STEPS = [
    *(lambda a, b, f=f, d=d: f(a, d) for f in DIVISIONS.values() for d in (7, -7)),
    *(lambda a, b, f=f: f(a, b.abs() + 1) for f in DIVISIONS.values()),
    *(torch.add, torch.sub, torch.mul, torch.maximum),
    *(torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor),
    lambda a, b: torch.add(a, b, alpha=-3),
    lambda a, b: 5 - a.clamp(-3, 900),
    lambda a, b: ~a >> 2,
    lambda a, b: -a << 3,
    lambda a, b: a**3,
    lambda a, b: a.cumsum(0) + b.sum(),
    lambda a, b: torch.where(a > b, a.sort().indices, -9),
    lambda a, b: a.to(torch.int8).long(),
]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(STEPS), min_size=3, max_size=6))
def test_proven_bounds_hold(steps):
    def forward(a, b):
        values = [a.long(), b.long()]
        for step in steps:
            values.append(step(values[-1], values[-2]))
        return values

    ends = torch.tensor([-128, -127, -1, 0, 1, 127], dtype=torch.int8)
    inputs = ends.repeat(6), ends.repeat_interleave(6)
    draft = open_draft(capture(module(forward), inputs))

    def observe(node, value):
        if is_integer(node) and isinstance(value, torch.Tensor):
            low, high = draft.analysis(proven_bounds)[node]
            assert low <= int(value.min()) <= int(value.max()) <= high, node.format_node()
        return value

    Runner(draft, observe)(inputs)


def test_integers_keep_their_bounds_through_other_shapes():
    def forward(x, mask):
        steps = torch.atleast_2d(F.pad(mask.cumsum(0), (1, 0))).diff() - 1
        return x.gather(1, steps.clamp(min=0).expand_as(x))

    model, inputs = module(forward), (torch.randn(3, 6), torch.tensor([1, 0, 3, 1, 2, 0]))
    lowered = fxmend.lower(model, inputs, FP16, strict=True, budget=0)
    torch.testing.assert_close(lowered.run(*inputs), model(*inputs), atol=2e-3, rtol=0)


@pytest.mark.parametrize("target", [FP16, W8])
def test_masks_are_built_on_the_npu(target):
    def forward(x, places):
        mask = x > 0
        moved = mask.roll(1, 1), F.pad(mask, (1, 0), value=True)[:, :-1], mask.flip(1)
        written = mask.scatter(1, places, True), mask.scatter(1, places, mask.gather(1, places + 1))
        return torch.stack([*moved, *written, torch.where(mask, *written)])

    model, places = module(forward), torch.tensor([[0, 2], [1, 3], [2, 0]])
    x, later = torch.randn(2, 3, 5).sign()
    lowered = fxmend.lower(model, (x, places), target, strict=True, budget=0)
    assert torch.equal(lowered.run(later, places), model(later, places))


def test_a_batch_of_outer_products_is_exact():
    model, k = module(lambda k: k[:, :, None] * k[:, None] > 9), torch.randint(9, (2, 6))
    assert torch.equal(fxmend.lower(model, k, FP16, budget=0).run(k), model(k))


def test_a_product_with_a_mask_is_never_left_to_chance():
    model = module(lambda ids: (mask := ids.ne(1).int()).cumsum(1) * mask)
    ids, later = torch.randint(3, (2, 2, 9))
    lowered = fxmend.lower(model, ids, FP16, strict=True, budget=0)
    assert torch.equal(lowered.run(later), model(later))
    assert "aten.mul.Tensor" not in operators(fxmend.repair(model, ids, FP16).program)


def test_infinities_are_found_on_the_cpu():
    model = module(lambda x, bias: x.masked_fill(bias.isinf(), 0.0) * 2)
    x, bias = torch.ones(4), torch.tensor([0, -torch.inf, 6e4, torch.inf])
    lowered = fxmend.lower(model, (x, torch.zeros(4)), FP16, budget=0)
    assert lowered.run(x, bias).round().tolist() == [2, 0, 2, 0]
