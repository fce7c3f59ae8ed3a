"""Programs that are right beyond what the example holds, and fixes that stay small."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from support import FP16, W8, codes, db, module, run

W16 = "qnn:SM8650:16a8w"


def lowered_whole(model, inputs, target=FP16, **options):
    return fxmend.lower(model, inputs, target, budget=0, strict=True, **options)


@pytest.mark.parametrize("target", [FP16, W8])
def test_indices_may_be_negative_though_the_examples_are_not(target):
    def forward(x, at, rows):
        y = x.tanh()
        written = y.index_put((at,), rows.tanh()), y.index_fill(1, at, 0.5)
        return *written, y[at], y.take(at), x.argmax(1)[at]

    x, rows = torch.randn(6, 8) + 6 * torch.eye(6, 8), torch.randn(2, 8) * 3
    lowered = fxmend.lower(module(forward), (x, torch.tensor([0, 1]), rows), target, budget=0)
    later = x, torch.tensor([-1, -4]), rows
    assert db(run(module(forward), later), lowered.run(*later)) > 25


@pytest.mark.parametrize("target", [FP16, W16])
def test_instance_norm_keeps_its_eps_though_the_example_is_bright(target):
    model, bright = nn.InstanceNorm2d(4, eps=1e-3), torch.randn(1, 4, 8, 8)
    lowered = lowered_whole(model, bright, target)
    assert db(model(bright * 0.03), lowered.run(bright * 0.03)) > 35


def test_one_dim_sample_or_channel_is_reported():
    model, bright = nn.InstanceNorm2d(4, eps=1e-3), torch.randn(1, 4, 8, 8)
    assert not codes(fxmend.diagnose(model, bright, FP16))
    samples = [(bright,), (bright * torch.tensor([1, 1, 0.03, 1]).view(4, 1, 1),)]
    assert codes(fxmend.diagnose(model, bright, FP16, calibration=samples)) == {"NRM003"}


def test_a_temperature_is_no_mask():
    x, keep = torch.rand(4, 8) * 0.02, (torch.arange(8) < 6).float()
    softmin = module(lambda x: (x * -300.0).softmax(-1))
    assert not codes(fxmend.diagnose(softmin, x, W16))
    masked = module(lambda x, keep: (x + (1 - keep) * -300.0).softmax(-1))
    assert codes(fxmend.diagnose(masked, (x, keep), W16)) == {"MSK001"}


def norms(x):
    centred = x - x.mean(-1, True)
    by_hand = centred / torch.sqrt(centred.pow(2).mean(-1, True) + 1e-12)
    rms = x * torch.rsqrt((x * x).mean(-1, True) + 1e-12)
    return (
        F.normalize(x, dim=-1),
        x.std(-1),
        x.norm(dim=0),
        F.cosine_similarity(x, x + x[:1]),
        by_hand,
        rms,
    )


@pytest.mark.parametrize(("example", "later"), [(20, 1000), (1e-2, 5e-4)])
def test_squares_near_an_end_of_fp16_get_headroom(example, later):
    x = torch.randn(4, 32)
    lowered = lowered_whole(module(norms), x * example)
    assert db(norms(x * later), lowered.run(x * later)) > 45


def test_ordinary_norms_are_left_as_they_are():
    program = torch.export.export(
        module(lambda x: x / x.norm(dim=-1, keepdim=True)), (torch.randn(4, 32),)
    )
    assert (
        fxmend.repair(program, target=FP16).program.graph_module.code == program.graph_module.code
    )


def test_the_tails_of_exp_and_softplus():
    model = module(lambda x: (x.exp(), F.softplus(x), F.softplus(x / 50).log()))
    lowered = lowered_whole(model, -torch.rand(400))
    later = -torch.arange(400.0)
    for want, got in zip(model(later), lowered.run(later), strict=True):
        torch.testing.assert_close(got, want, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize("target", [FP16, "xnnpack"])
def test_ties_sort_in_pytorchs_order(target):
    model = module(
        lambda x: (x.argsort(stable=True), x.sort(stable=True, dim=0, descending=True)[1])
    )
    x = torch.randint(3, (5, 40)).float()
    lowered = fxmend.lower(model, x, target, budget=0, strict=target == FP16)
    assert all(map(torch.equal, model(x), lowered.run(x)))


@pytest.mark.parametrize("target", [FP16, "xnnpack"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_sort_that_leaves_its_ties_open_keeps_them_in_order(target, dtype):
    def routed(x, keys):
        order = keys.sort().indices
        return (x * 2).index_copy(0, order, x[order] + 1), keys.argsort(descending=True)

    x, keys = torch.randn(80, 4), torch.randint(4, (80,)).to(dtype)
    lowered = fxmend.lower(module(routed), (x, keys), target, budget=0, strict=target == FP16)
    rows, order = lowered.run(x, keys)
    assert lowered.report.ok and torch.allclose(rows, x + 1, atol=0.01)
    assert torch.equal(order, keys.argsort(descending=True, stable=True))


def largest_tensor(program):
    values = (node.meta.get("val") for node in program.graph.nodes)
    return max(value.numel() for value in values if isinstance(value, torch.Tensor))


@pytest.mark.parametrize("right", [False, True])
def test_bucketize_searches(right):
    edges = nn.Buffer(torch.arange(-500, 500.0))
    model = module(lambda m, x: torch.bucketize(x, m.edges, right=right), edges=edges)
    x = torch.randint(-1020, 1020, (2000,)) / 2
    assert largest_tensor(fxmend.repair(model, x, FP16).program) == 2000
    assert torch.equal(lowered_whole(model, x).run(x), model(x))


def test_a_large_scatter_add_is_linear():
    model = module(lambda x, at, values: x.scatter_add(1, at, values))
    inputs = torch.randn(3, 300, 2), torch.randint(300, (2, 400, 2)), torch.randn(3, 400, 2)
    assert largest_tensor(fxmend.repair(model, inputs, FP16).program) == 2400
    assert db(model(*inputs), lowered_whole(model, inputs).run(*inputs)) > 55


@pytest.mark.parametrize("target", [FP16, W16])
def test_a_long_causal_mask_is_not_stored(target):
    model = module(lambda x: F.scaled_dot_product_attention(x * 0.3, x, x, is_causal=True))
    x = torch.randn(1, 1, 2100, 4)
    constants = fxmend.repair(model, x, target).program.constants.values()
    assert sum(constant.numel() for constant in constants) < 5000
    assert db(model(x), lowered_whole(model, x, target).run(x)) > 25


@pytest.mark.parametrize("heads", [4, 2])
def test_a_query_that_sees_no_key_gives_zeros_though_no_sample_has_one(heads):
    def attend(q, kept):
        mask = torch.ones(6, 6).tril().bool() & kept[:, None, None]
        return F.scaled_dot_product_attention(
            q, q[:, :heads] * 2, q[:, :heads] + 1, mask, enable_gqa=True
        )

    model, q, places = module(attend), torch.randn(1, 4, 6, 16), torch.arange(6)[None]
    lowered = fxmend.lower(model, (q, places < 5), FP16, strict=True, budget=0)
    assert db(model(q, places > 1), lowered.run(q, places > 1)) > 50


@pytest.mark.parametrize(
    ("share", "hidden", "effect"),
    [(1.0, 3, "wrong-result"), (0.001, 3, "precision-risk"), (0.001, 0, "wrong-result")],
)
def test_a_mask_is_no_alarm_where_its_damage_is_seen_to_be_slight(share, hidden, effect):
    model = module(lambda x, hide: x + share * 9 * x.masked_fill(hide, -1e9).softmax(-1))
    inputs = torch.randn(4, 8), torch.arange(8).expand(4, 8) < hidden
    [found] = fxmend.diagnose(model, inputs, W8).findings
    assert (found.code, found.effect) == ("MSK001", effect)
    assert [f.status for f in fxmend.repair(model, inputs, W8).report.findings] == ["repaired"]
