"""Better rounding in `lower`: its gain, its recipe, the share of lifted work, and `max_bytes`."""

import pytest
import torch
from torch import nn

import fxmend
from fxmend import FxmendError, InputError
from support import W8, db, lowered_on, module, run


def uneven_network():
    """A few channels are a hundred times the others, and matter no more."""
    layers = [nn.Conv2d(4, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 8, 3)]
    with torch.no_grad():
        layers[1].weight[::8] *= 100
        layers[3].weight[:, ::8] /= 100
    return nn.Sequential(*layers).eval(), [(torch.randn(1, 4, 12, 12),) for _ in range(9)]


@pytest.mark.parametrize("target", [W8, "xnnpack:int8"])
def test_rounding_reaches_the_floor_in_8_bits_and_its_recipe_needs_the_samples(target):
    model, (later, *samples) = uneven_network()
    lowered = lowered_on(model, samples, target, mixed_precision=False)
    assert lowered.report.ok and db(run(model, later), lowered.run(*later)) > 25
    assert f"multiply-adds: 100% in {target.split(':')[-1]}" in str(lowered.report).splitlines()[2]
    assert "rounding: equalization in 1 place" in str(lowered.report)
    again = lowered_on(model, samples[::-1], target, recipe=lowered.recipe)
    assert again.recipe == lowered.recipe and torch.equal(again.run(*later), lowered.run(*later))
    with pytest.raises(InputError, match="rounded on calibration samples"):
        fxmend.lower(model, later, target, recipe=lowered.recipe)


def test_no_codes_go_to_what_a_relu_discards():
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU()).eval()
    model[0].bias.data[::2] = -300
    lowered = fxmend.lower(model, x := torch.randn(64, 16), W8, mixed_precision=False)
    assert lowered.report.ok and db(run(model, (x,)), lowered.run(x)) > 35


def test_most_work_leaves_8_bits_only_for_the_floor_and_the_first_lines_say_so():
    model = module(lambda m, x: m.fc(x), fc=nn.Linear(32, 32))
    model.fc.weight.data[:, 0] = 0

    def report_with(outlier):
        x = torch.randn(128, 32).index_fill(1, torch.tensor(0), outlier)
        return fxmend.lower(model, x, W8).report

    enough, short = report_with(70), report_with(2000)
    assert enough.ok and 18 < enough.verification.db < 23
    assert list(enough.quantization[0].multiply_adds) == ["8a8w"]
    assert short.ok and sum(each.multiply_adds for each in short.lifted) == 128 * 32 * 32
    assert "100% in 16a8w; more than a quarter had to leave 8a8w" in str(short).splitlines()[2]


def test_max_bytes_gives_the_most_accurate_program_that_fits():
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))).eval(), torch.randn(8, 256)
    with pytest.raises(FxmendError, match=r"smallest program .* has 1\d\d,\d+ bytes"):
        fxmend.lower(model, x, "xnnpack:8da4w", max_bytes=50_000)
    limits = 160_000, 220_000
    small = fxmend.lower(model, x, "xnnpack:8da4w", max_bytes=limits[0])
    large = fxmend.lower(model, x, "xnnpack:8da4w", max_bytes=limits[1], tolerance=30)
    assert len(small.buffer) <= limits[0] < len(large.buffer) <= limits[1]
    assert small.report.lifted and large.report.verification.db > small.report.verification.db + 10


def test_max_bytes_does_not_excuse_a_tolerance():
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).eval(), torch.randn(8, 256)
    with pytest.raises(FxmendError, match="lost its precision"):
        fxmend.lower(model, x, "xnnpack:8da4w", max_bytes=100_000, tolerance=60)


def test_methods_that_share_a_weight_get_the_same_codes():
    model, mixing = nn.Linear(256, 256).eval(), torch.randn(4, 256)
    samples = {
        name: [(torch.randn(n, 4) @ mixing,) for _ in range(4)]
        for name, n in [("a", 16), ("b", 32)]
    }
    inputs = {name: each[0] for name, each in samples.items()}
    lowered = fxmend.lower(dict.fromkeys("ab", model), inputs, "xnnpack:8da4w", calibration=samples)
    assert all(each.rounding["error feedback"] for each in lowered.report.quantization)
    assert lowered.report.ok and len(lowered.buffer) < 0.8 * 256**2
