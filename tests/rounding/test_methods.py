"""Each method of rounding by itself, on graphs in PyTorch."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from fxmend import InputError, LanguageModel, lower
from fxmend.diagnostics.capabilities import A8W8, A16W4, DA8W4
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.coded import CodedWeight, coded_weights
from fxmend.passes.graph.evaluate import Runner
from fxmend.passes.graph.functional import mark_origins, open_draft
from fxmend.rounding.blocks import quantize_products
from fxmend.rounding.products import float_products
from fxmend.rounding.rounder import Rounder
from fxmend.rounding.samples import RoundingSamples
from fxmend.rounding.weights import in_sixteenths
from support import db, module, run


def rounder_of(model, samples, numbers=A8W8):
    draft = open_draft(capture(model.eval(), samples[0], calibration=samples))
    mark_origins(draft)
    return Rounder(draft, RoundingSamples.of(draft), numbers)


def in_4_bits(rounder):
    draft = rounder.floats.fork()
    quantize_products(draft, DA8W4)
    return draft


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 4, padding="same", dilation=3, bias=False), (2, 4, 11)),
        (nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2, bias=False), (2, 4, 7, 6)),
        (nn.Conv2d(4, 4, 3, groups=4, bias=False), (4, 5, 5)),
        (nn.Conv3d(2, 3, 2, bias=False), (1, 2, 3, 4, 3)),
        (nn.Linear(5, 3, bias=False), (2, 3, 5)),
    ],
)
def test_a_layers_rows_times_its_matrix_are_its_outputs(layer, shape):
    x = torch.randn(shape)
    (product,) = float_products(rounder_of(layer, [(x,)]).floats).values()
    rows = product.rows(x, 10**6, torch.Generator()).unflatten(1, (product.groups, -1))
    matrix = product.matrix(layer.weight).unflatten(0, (product.groups, -1))
    got = torch.einsum("rgc,goc->rgo", rows, matrix).flatten(1)
    want = layer(x).movedim(product.axis, -1).flatten(0, -2)
    torch.testing.assert_close(got.sort(0).values, want.sort(0).values)


# 1,088 columns are two panels.
@pytest.mark.parametrize("width", [96, 1088])
def test_error_feedback_and_bias_correction_gain_on_later_inputs(width):
    model, mixing = nn.Linear(width, 48), torch.randn(8, width)
    *samples, later = [
        (torch.randn(64, 8) @ mixing + 0.3 * torch.randn(64, width) + 1,) for _ in range(9)
    ]
    rounder, before = rounder_of(model, samples), copy.deepcopy(model.state_dict())
    nearest, better = in_4_bits(rounder), in_4_bits(rounder)
    assert set(rounder.improve(better)) == {"scale search", "error feedback", "bias correction"}
    want = run(model, later)
    assert db(want, Runner(better)(later)) > db(want, Runner(nearest)(later)) + 8
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("count", [1, 4])
def test_nothing_is_fitted_to_samples_that_say_nothing_of_later_ones(count):
    rounder = rounder_of(nn.Linear(256, 256), [(torch.randn(4, 256),) for _ in range(count)])
    assert "error feedback" not in rounder.improve(in_4_bits(rounder))


def test_a_weight_that_two_layers_read_is_still_stored_once():
    model = module(lambda m, x: m.fc(m.fc(x).relu()), fc=nn.Linear(64, 64))
    rounder = rounder_of(model, [(torch.rand(32, 64) + 1,) for _ in range(4)])
    assert rounder.improve(draft := in_4_bits(rounder))["error feedback"] == 2
    assert sum(value.shape == (64, 64) for value in draft.stored.values()) == 1


def test_a_large_weight_in_codes_computes_what_it_does_restored():
    rounder = rounder_of(nn.Linear(512, 512), [(x := torch.randn(3, 512),)])
    (weight,) = coded_weights(draft := in_4_bits(rounder)).values()
    runner = Runner(draft)
    assert isinstance(weight, CodedWeight) and db(runner([x]), runner([x])) > 100


def test_qnn_gets_block_scales_that_it_can_store():
    scales = in_sixteenths(torch.tensor([[1.6, 0.52, 0.001]]))
    torch.testing.assert_close(scales, torch.tensor([[1.6, 0.5, 0.1]]))


def uneven(layer):
    with torch.no_grad():
        layer.weight[::5] *= 40
    return layer


def convolutions():
    first = [nn.Conv2d(3, 16, 3), uneven(nn.BatchNorm2d(16)), nn.ReLU(), nn.MaxPool2d(2)]
    second = [uneven(nn.Conv2d(16, 16, 3, groups=4)), nn.LeakyReLU(), nn.AdaptiveAvgPool2d(1)]
    model = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(16, 4))
    with torch.no_grad():
        model[-1].weight[:, ::5] /= 40
    return model, (4, 3, 10, 10)


def gated():
    def forward(m, x):
        return m.down(F.silu(m.gate(x)) * m.up(x))

    down = nn.Linear(32, 8)
    down.weight.data[:, ::5] /= 40
    return module(forward, gate=nn.Linear(8, 32), up=uneven(nn.Linear(8, 32)), down=down), (32, 8)


def post_norm():
    def forward(m, x):
        return (y := m.norm(x)) + m.fc(y)

    layer = nn.Linear(32, 32)
    layer.weight.data[:, ::5] /= 40
    return module(forward, norm=uneven(nn.LayerNorm(32)), fc=layer), (32, 32)


@pytest.mark.parametrize("make", [convolutions, gated, post_norm])
def test_equalization_keeps_the_function_and_its_statistics_true(make):
    model, shape = make()
    *samples, later = [(torch.randn(shape),) for _ in range(7)]
    rounder = rounder_of(model, samples).transformed()
    assert rounder.transforms["equalization"]
    assert db(run(model, later), Runner(rounder.floats)(later)) > 100
    anew = Rounder(rounder.floats, rounder.samples, A8W8).statistics
    for node, kept in rounder.statistics.items():
        assert db([anew[node].outer, anew[node].high], [kept.outer, kept.high]) > 80


@pytest.mark.parametrize(
    "between", [torch.tanh, lambda y: y * y, lambda y: y + 1, lambda y: y.flip(-1), F.relu6]
)
def test_no_scale_passes_an_operator_that_it_does_not_commute_with(between):
    last = nn.Linear(32, 8)
    last.weight.data[:, ::5] /= 40
    model = module(lambda m, x: m.b(between(m.a(x))), a=uneven(nn.Linear(8, 32)), b=last)
    rounder = rounder_of(model, [(torch.randn(32, 8),) for _ in range(4)])
    assert not rounder.transformed().transforms


class Block(nn.Module):
    def __init__(self, norm, width=24):
        super().__init__()
        self.norm, self.gain = norm(width), nn.Parameter(torch.rand(width))
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(8 * width, width)
        for each in self.norm.parameters():
            nn.init.uniform_(each, 0.5, 1.5)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x)))) * self.gain


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm, nn.RMSNorm, transformers.models.llama.modeling_llama.LlamaRMSNorm]
)
def test_rotation_keeps_the_function_and_spreads_a_massive_channel(norm):
    model = nn.Sequential(Block(norm), Block(norm), Block(norm), norm(24))
    *samples, later = [(torch.randn(16, 24),) for _ in range(5)]
    assert "rotation" not in rounder_of(model, samples).transformed().transforms
    for (x,) in (*samples, later):
        x[0, 3] = 100
    rounder = rounder_of(model, samples).transformed()
    assert rounder.transforms["rotation"] == 1
    assert db(run(model, later), Runner(rounder.floats)(later)) > 90
    # In 16 bits this range costs nothing.
    assert "rotation" not in rounder_of(model, samples, A16W4).transformed().transforms


@pytest.mark.parametrize(
    ("family", "target"),
    [
        *((family, "qnn:SM8650:16a8w") for family in ("llama", "gpt2")),
        *((family, "xnnpack:8da4w") for family in ("llama", "gpt2", "mixtral")),
    ],
)
def test_a_language_models_step_writes_more_tokens_than_it_was_given(target, family, monkeypatch):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    counts = []

    def count_and_stop(rounder, _quantized):
        counts.extend(each.count for each in rounder.statistics.values())
        raise InputError("seen enough")

    # The graph that writes is the repaired one, with the backend's form of attention.
    monkeypatch.setattr(Rounder, "improve", count_and_stop)
    monkeypatch.setattr("fxmend.lowering.stages.rounding._AMPLE_DB", math.inf)
    with pytest.raises(InputError, match="seen enough"):
        lower(LanguageModel(model, [[1, 5, 9]], max_length=16), target=target)
    assert len(counts) >= 5 and min(counts) > 80
