"""Spectra, order statistics and the like, in operators that the backends have."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn
from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralSparseMoeBlock

import fxmend
from cases import field
from support import FP16, build, db, module, operators, run

WINDOW = torch.hann_window(12)
as_real = torch.view_as_real


def spectrum(x):
    return torch.stft(x, 16, 5, 12, WINDOW, normalized=True, return_complex=True)


SPECTRAL = {
    "long": lambda x: as_real(fft.fft(x.repeat(1, 20), 750, norm="ortho")),
    "long and back": lambda x: fft.irfft(fft.rfft(x, 1024).conj() * 0.5j, 1023),
    "prime": lambda x: fft.ifft(x, 131, norm="forward").imag,
    "two axes": lambda x: fft.irfft2(fft.fftshift(fft.rfft2(x, (5, 30)), 0)),
    "all axes": lambda x: fft.ifftn(fft.fftn(x) / (2 + 1j)).real,
    "stft": lambda x: spectrum(x).abs() + spectrum(x).angle().cos(),
    "istft": lambda x: torch.istft(spectrum(x).square(), 16, 5, 12, WINDOW, length=38),
    "rotary": lambda x: as_real(torch.view_as_complex(x.view(3, -1, 2)) * fft.fft(WINDOW, 20)),
    "pieces": lambda x: as_real(torch.cat(fft.fft(x).chunk(3, 1)[::-1], 1).sum(0).exp().T),
    "products": lambda x: (torch.einsum("ab,cb->ac", z := fft.rfft(x), z) @ z - 1).imag,
}


@pytest.mark.parametrize("function", SPECTRAL.values(), ids=SPECTRAL)
def test_complex_work_becomes_real_pairs(function):
    model, inputs = module(function), (torch.randn(3, 40) / 4,)
    repaired = fxmend.repair(model, inputs, "portable")
    values = (node.meta.get("val") for node in repaired.program.graph.nodes)
    assert repaired.report.ok and not any(torch.is_tensor(v) and v.is_complex() for v in values)
    assert db(run(model, inputs), run(repaired.program.module(), inputs)) > 90


def test_a_long_transform_stores_little():
    model, x = module(lambda x: fft.rfft(x).abs()), torch.randn(1, 2**16)
    program = fxmend.repair(model, x, FP16).program
    assert sum(constant.numel() for constant in program.constants.values()) < 6 * 2**16
    assert db(model(x), program.module()(x)) > 90


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (*x.median(0, True), x.median(), *x.kthvalue(2, 1)),
        lambda x: (
            x.quantile(0.3),
            x.quantile(torch.tensor([0.1, 0.8]), 1, interpolation="nearest"),
        ),
        lambda x: F.adaptive_max_pool2d(x[None], (3, 4), return_indices=True),
        lambda x: F.embedding_bag(
            torch.tensor([1, 4, 0, 4]), x, torch.tensor([0, 3, 3]), mode="max"
        ),
        lambda x: F.embedding_bag(torch.tensor([[1, 4], [0, 2]]), x, padding_idx=2),
    ],
)
def test_an_operator_without_a_kernel_runs_on_the_cpu(function):
    model, inputs = module(function), (torch.randn(5, 7),)
    assert not fxmend.diagnose(model, inputs, "portable").ok
    assert db(run(model, inputs), fxmend.lower(model, inputs, "portable").run(*inputs)) > 100


@pytest.mark.parametrize(
    "case", [field.istft_head, field.fourier_unit, field.routed_experts, field.refine_in_while_loop]
)
def test_models_of_public_reports_lower_whole(case):
    model, inputs = build(case)
    lowered = fxmend.lower(model, inputs, FP16, strict=True)
    assert lowered.report.ok and db(run(model, inputs), lowered.run(*inputs)) > 40


@pytest.mark.parametrize("target", [FP16, "xnnpack"])
def test_a_shape_that_depends_on_data_stays_on_the_cpu(target):
    model, inputs = build(field.where_one_argument)
    lowered = fxmend.lower(model, inputs, target)
    assert lowered.report.ok and lowered.report.placement.multiply_add_share == 1
    assert db(run(model, other := (inputs[0].abs(),)), lowered.run(*other)) > 50


def test_a_loop_whose_length_depends_on_data_is_refused_with_the_reason():
    def halve(m, x):
        return torch.while_loop(lambda y: y.sum() > 1, lambda y: (m.fc(y) / 2,), (x,))[0]

    repaired = fxmend.repair(module(halve, fc=nn.Linear(4, 4)), torch.ones(4), "portable")
    assert "while_loop" in operators(repaired.program) and "depends on the data" in str(
        repaired.report
    )


@pytest.mark.parametrize(("tokens", "experts"), [(40, 4), (1, 8)])
def test_the_experts_of_transformers_run_on_the_npu(tokens, experts):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_local_experts": experts}
    config = MixtralConfig(**sizes, experts_implementation="grouped_mm")
    model = MixtralSparseMoeBlock(config).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    x, later = torch.randn(2, 1, tokens, 16)
    lowered = fxmend.lower(model, x, FP16, strict=True, budget=0)
    assert lowered.report.verification.executed
    assert db(run(model, (later,)), lowered.run(later)) > 40


def test_a_histogram_has_its_ends():
    model, x = module(lambda x: torch.histc(x, 4, -1, 1)), torch.arange(-6, 7) / 4
    assert torch.equal(fxmend.lower(model, x, "portable").run(x), model(x))


def test_vmap_is_traced_away():
    model, x = module(torch.vmap(lambda row: row[row.argmax()] * row)), torch.randn(3, 5)
    assert db(model(x), fxmend.lower(model, x, "xnnpack").run(x)) > 100


def test_running_and_uncommon_operators():
    def several(x, y):
        running = (*x.round().cummax(1), *x.round().cummin(0), x.cumprod(-1), x.logcumsumexp(1))
        products = (
            torch.addmv(x[:, 0], x, y[0], beta=0.5),
            torch.addbmm(x[:, :4], x[None], y.T[None]),
        )
        holes = torch.where(y > 0, y, torch.nan)
        pairs = x.copysign(y), x.fmax(holes), holes.fmin(x), x.ldexp(y.round())
        pairs += (x.hypot(y), x.dist(y, 3), x.round(decimals=1), x.signbit(), x.angle())
        products += (F.bilinear(x, y, y[:2, :, None] * x[0]), torch.searchsorted(x.cummax(1)[0], y))
        return *running, *products, *pairs, x.diagonal_scatter(y[0, :4], 2)

    model, inputs = module(several), tuple(torch.randn(2, 4, 7))
    torch.testing.assert_close(fxmend.lower(model, inputs, "portable").run(*inputs), model(*inputs))


def test_an_adaptive_maximum_gives_its_indices_on_the_npu():
    model = module(lambda x: F.adaptive_max_pool2d(x, (5, 7), True))
    x = torch.randperm(2 * 9 * 8).view(1, 2, 9, 8).float()
    torch.testing.assert_close(fxmend.lower(model, x, FP16).run(x), model(x))


@pytest.mark.parametrize("shape", [(), (6,), (1, 6), (1,)])
def test_one_row_for_all_masked_places_stays_on_the_npu(shape):
    model = module(
        lambda m, x, ids: (x * 2).index_put((ids == 1,), m.row), row=nn.Buffer(torch.randn(shape))
    )
    x, (ids, later) = torch.randn(2, 5, 6), torch.randint(3, (2, 2, 5))
    lowered = fxmend.lower(model, (x, ids), FP16, strict=True, budget=0)
    assert db(model(x, later), lowered.run(x, later)) > 60


@pytest.mark.parametrize(("target", "least"), [("xnnpack", 100), ("xnnpack:int8", 25)])
def test_a_split_stays_on_xnnpack(target, least):
    def forward(m, x):
        first, _, rest = m.wide(x).split([2, 1, 3], 1)
        return m.narrow(first), torch.add(*rest.chunk(2, -1))

    model = module(forward, wide=nn.Conv2d(3, 6, 3), narrow=nn.Conv2d(2, 2, 1))
    x = torch.randn(1, 3, 7, 8)
    lowered = fxmend.lower(model, x, target, strict=True, budget=0)
    assert db(model(x), lowered.run(x)) > least


def test_experts_take_a_dynamic_number_of_tokens():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_local_experts": 4}
    model = MixtralSparseMoeBlock(
        MixtralConfig(**sizes, experts_implementation="grouped_mm")
    ).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    shapes = ({1: torch.export.Dim("tokens", max=40)},)
    lowered = fxmend.lower(
        model, torch.randn(1, 12, 16), "xnnpack", dynamic_shapes=shapes, budget=0
    )
    for later in (torch.randn(1, tokens, 16) for tokens in (1, 5, 40)):
        assert db(run(model, (later,)), lowered.run(later)) > 100


def test_a_sort_of_dynamic_length_keeps_its_ties_in_order():
    model, shapes = (
        module(lambda x: tuple(x.sort(stable=True, dim=0))),
        (({0: torch.export.Dim("n", max=50)},),),
    )
    lowered = fxmend.lower(model, torch.randn(9, 3), "portable", dynamic_shapes=shapes, budget=0)
    later = torch.randint(3, (50, 3)).float()
    assert all(map(torch.equal, model(later), lowered.run(later)))


@pytest.mark.parametrize("target", ["portable", FP16])
def test_messages_are_reduced_where_they_arrive(target):
    def reduced(x, index, source):
        spread = index[:, None].expand(source.shape)
        return [
            x.scatter_reduce(0, spread, source, how, include_self=include_self)
            for how in ("sum", "mean", "amax", "amin", "prod")
            for include_self in (True, False)
        ] + [x.T.index_reduce(1, index, source.T, "amax", include_self=False)]

    def draw():
        return torch.randn(9, 3), torch.randint(9, (12,)), torch.randn(12, 3)

    model, later = module(reduced), draw()
    lowered = fxmend.lower(model, draw(), target, budget=0)
    assert db(run(model, later), lowered.run(*later)) > 50


def test_an_einsum_of_six_letters_stays_on_the_npu():
    def unpatched(x):
        return torch.einsum("nhwpqc->nchpwq", x.relu().view(1, 4, 3, 2, 2, 5)).reshape(1, 5, 8, 6)

    model, x = module(unpatched), torch.randn(1, 12, 20)
    assert db(model(x), fxmend.lower(model, x, FP16, strict=True, budget=0).run(x)) > 60


def test_a_sum_of_sizes_that_depend_on_data_stays_on_the_cpu():
    def forward(m, x):
        rows = torch.cat([x[x[:, 0] > 0], x])
        return m.fc((rows + rows.new_ones(rows.shape[0], 4)).sum(0, True))

    model, (x, later) = module(forward, fc=nn.Linear(4, 4)), torch.randn(2, 6, 4)
    assert db(run(model, (later,)), fxmend.lower(model, x, FP16, budget=0).run(later)) > 50


def test_the_pieces_of_a_weight_are_computed_ahead_of_time():
    def forward(m, x):
        (scale, _), (_, shift) = m.table.unbind(0), (1 + m.table).chunk(2)
        return x * scale + shift

    model, x = module(forward, table=nn.Parameter(torch.randn(2, 8))), torch.randn(3, 8)
    program = fxmend.repair(model, x, FP16).program
    assert not any("unbind" in name or "chunk" in name for name in operators(program))
    assert db(run(model, (x,)), run(program.module(), (x,))) > 100
