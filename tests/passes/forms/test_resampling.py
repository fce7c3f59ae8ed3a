"""Resizes and pools in their linear forms equal eager, on NaN, infinities and signed zeros too."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fxmend
from fxmend.passes.forms.interpolating import Filter, interpolated, kernels_fuse
from fxmend.passes.forms.windows import (
    Adaptive,
    Sliding,
    adaptive_averages,
    gathered_averages,
    maxima,
    padded_averages,
)
from support import FP16, module

SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, 6e4, -1e30, 1e-40)
FACTORS = st.sampled_from([0.3, 0.5, 0.77, 1, 1.05, 1.5, 2, 3])
MODES = [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]


def image(data, axes):
    """Normal values or zeros of both signs, with a few special ones among them."""
    shape = (1, 2, *(data.draw(st.integers(1, 11)) for _ in range(axes)))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    x = data.draw(st.sampled_from([x, x * 0, x.abs() * -0.0]))
    for value in data.draw(st.lists(st.sampled_from(SPECIAL), max_size=3)):
        x.view(-1)[data.draw(st.integers(0, x.numel() - 1))] = value
    return x


def assert_same(got, want, x, zero_signs=True):
    scale = float(x.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(got, want, rtol=0, atol=1e-5 * scale + 1e-44, equal_nan=True)
    if zero_signs and not x.any():
        assert torch.equal(got.signbit(), want.signbit())


@settings(max_examples=500)
@given(st.data(), st.sampled_from(MODES), st.booleans(), st.booleans(), st.booleans())
def test_a_resize_equals_eager(data, mode_and_axes, antialias, aligned, by_factor):
    mode, axes = mode_and_axes
    how = Filter(mode == "bicubic", antialias and axes == 2, aligned, fused=False)
    x, factors = image(data, axes), [data.draw(FACTORS) for _ in range(axes)]
    sizes = [int(size * factor) for size, factor in zip(x.shape[2:], factors, strict=True)]
    # PyTorch's own antialiased kernel misreads an image that is one pixel wide.
    assume(all(sizes) and not (how.antialias and sizes[-1] == 1))
    if any(old == new for old, new in zip(x.shape[2:], sizes, strict=True)):
        x = x.nan_to_num(1, 1, 1) + 1  # an axis that keeps its size is passed on as it is
    asked = {"scale_factor": factors} if by_factor else {"size": sizes}
    want = F.interpolate(x, mode=mode, align_corners=aligned, antialias=how.antialias, **asked)
    factors = factors if by_factor else [None] * axes
    got, other = (interpolated(x, sizes, factors, how._replace(fused=f)) for f in (False, True))
    # PyTorch's kernels differ in whether a weight rounds to 0, and so makes NaN of an infinity.
    assume(torch.equal(got.isnan(), other.isnan()))
    assert_same(got, want, x, zero_signs=mode != "bicubic" and not how.antialias)
    assert_same(interpolated(x, sizes, factors, how, coarse=True), want, x, zero_signs=False)


@pytest.mark.parametrize("mode", ["linear", "bicubic"])
def test_a_long_resize_rounds_its_places_as_eager_does(mode):
    cubic = mode == "bicubic"
    x, size = torch.randn(1, 1, *[1] * cubic, 441_000), [*[1] * cubic, 160_000]
    got = interpolated(x, size, [None] * 2, Filter(cubic, False, False, kernels_fuse(cubic)))
    assert_same(got, F.interpolate(x, size, mode=mode), x)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), [(101, 1, 1), (64, 1, 2), (150, 4, 6), (333, 10, 1)]
)
def test_long_windows_along_a_long_row_need_no_index_for_each_tap(kernel, stride, dilation):
    def windows(x):
        pooled = F.max_pool1d(x, kernel, stride, kernel // 2, dilation)
        return pooled, F.unfold(x[:, :, None], (1, kernel), (1, dilation), (0, 3), (1, stride))

    x = torch.randn(1, 2, 20_000)
    want = windows(x)
    axis = Sliding(20_000, want[0].shape[-1], kernel, stride, kernel // 2, dilation)
    assert torch.equal(maxima(x, [axis]), want[0])
    program = fxmend.repair(module(windows), x, FP16).program
    assert all(map(torch.equal, program.module()(x), want))
    assert sum(t.numel() for t in program.constants.values()) < 3 * 20_000


@settings(max_examples=300)
@given(st.data(), st.integers(1, 3))
def test_adaptive_pools_equal_eager(data, axes):
    x = image(data, axes)
    sizes = [data.draw(st.integers(1, 12)) for _ in range(axes)]
    windows = list(map(Adaptive, x.shape[2:], sizes))
    assert_same(maxima(x, windows), getattr(F, f"adaptive_max_pool{axes}d")(x, sizes), x)
    want = getattr(F, f"adaptive_avg_pool{axes}d")(x, sizes)
    assert_same(adaptive_averages(x, windows), want, x, zero_signs=False)


@settings(max_examples=300)
@given(st.data(), st.integers(1, 3), st.booleans(), st.booleans())
def test_sliding_pools_equal_eager(data, axes, ceil_mode, count_padding):
    x = image(data, axes)
    kernel = [data.draw(st.integers(1, min(5, size))) for size in x.shape[2:]]
    stride = [data.draw(st.integers(1, 4)) for _ in kernel]
    padding = [data.draw(st.integers(0, k // 2)) for k in kernel]
    divisor = data.draw(st.sampled_from([None, 3])) if axes > 1 else None
    pool, own = getattr(F, f"avg_pool{axes}d"), [divisor] if divisor else []
    want = pool(x, kernel, stride, padding, ceil_mode, count_padding, *own)
    windows = list(map(Sliding, x.shape[2:], want.shape[2:], kernel, stride, padding, [1] * axes))
    assert_same(padded_averages(x, windows, count_padding, divisor), want, x)
    assert_same(gathered_averages(x, [(0, 0)] * axes, windows, count_padding, divisor), want, x)

    fits = zip(x.shape[2:], kernel, strict=True)
    dilation = [data.draw(st.integers(1, max(1, size // k))) for size, k in fits]
    want = getattr(F, f"max_pool{axes}d")(x, kernel, stride, padding, dilation, ceil_mode)
    windows = list(map(Sliding, x.shape[2:], want.shape[2:], kernel, stride, padding, dilation))
    assert_same(maxima(x, windows), want, x)
