"""Fourier transforms of real pairs, as products with small matrices in n log n."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmend.passes.forms.pieces import gathered, take

# Up to this length, one product with a stored matrix is a transform.
_DIRECT = 128


class Pair(NamedTuple):
    re: Tensor
    im: Tensor

    def map(self, function: Any) -> Pair:
        return Pair(function(self.re), function(self.im))

    def times(self, other: Pair, product: Any = torch.mul) -> Pair:
        return Pair(
            product(self.re, other.re) - product(self.im, other.im),
            product(self.re, other.im) + product(self.im, other.re),
        )


def transform(
    x: Tensor | Pair, sizes: Sequence[int], dims: Sequence[int], kind: str, norm: str | None
) -> Any:
    """`torch.fft`'s fftn, ifftn, rfftn or irfftn, where `sizes` are the lengths in time."""
    inverse, axes = kind.startswith("i"), list(zip(dims, sizes, strict=True))
    for dim, size in axes if inverse else axes[::-1]:
        is_half = "r" in kind and dim == dims[-1]
        scale = size**-0.5 if norm == "ortho" else 1 / size if (norm == "forward") != inverse else 1
        kept = size // 2 + 1 if is_half else size
        rows = _each(x, lambda t, d=dim, n=kept if inverse else size: _rows(t, d, n))
        if is_half and inverse:
            result: Tensor | Pair = _real_inverse(_as_pair(rows), size, scale)
        else:
            result = _dft(rows, kept, 1 if inverse else -1, scale)
        shape = _first(x).movedim(dim, -1).shape[:-1]
        x = _each(result, lambda t, d=dim, s=shape: _moved(t.reshape(*s, -1), -1, d))
    return x


def short_time(x: Tensor, size: int, hop: int, window: Tensor, bins: int, scale: float) -> Pair:
    """`stft` of a padded signal, as (..., bin, frame)."""
    places = torch.arange(0, x.shape[-1] - size + 1, hop)[:, None] + torch.arange(size)
    frames = gathered(x, -1, places).reshape(-1, size) * window[None]
    spectra = _dft(frames, bins, -1, scale)
    return spectra.map(lambda t: t.reshape(*x.shape[:-1], -1, bins).transpose(-1, -2))


def overlap_added(frames: Tensor, hop: int) -> Tensor:
    """Frames (..., frame, place), each `hop` after the last, summed into one signal."""
    *batch, count, size = frames.shape
    parts = -(-size // hop)
    frames = F.pad(frames, (0, parts * hop - size)) if size % hop else frames
    pieces = (frames[..., at * hop : (at + 1) * hop].reshape(*batch, -1) for at in range(parts))
    first, *rest = (F.pad(p, (at * hop, (parts - 1 - at) * hop)) for at, p in enumerate(pieces))
    return sum(rest, first)[..., : size + hop * (count - 1)]


def _dft(x: Tensor | Pair, bins: int, sign: int, scale: float) -> Pair:
    """Of each row. A long one is split into two shorter transforms, as by Cooley and Tukey."""
    size, like = _first(x).shape[-1], _first(x)
    inner = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    if size <= _DIRECT or inner == 1:
        matrix = _waves(bins, size, size, sign, scale, like)
        if isinstance(x, Pair):
            return x.times(matrix, F.linear)
        return matrix.map(lambda wave: F.linear(x, wave))
    outer = size // inner

    def turned(rows: int, columns: int) -> Any:
        return lambda t: t.reshape(-1, rows, columns).transpose(1, 2).reshape(-1, rows)

    # The scale is split, so that neither step leaves what fp16 holds.
    first = _dft(_each(x, turned(outer, inner)), outer, sign, scale**0.5)
    twiddle = _waves(inner, outer, size, sign, 1, like).map(lambda t: t.reshape(1, -1))
    middle = first.map(lambda t: t.reshape(-1, size)).times(twiddle).map(turned(inner, outer))
    last = _dft(middle, inner, sign, scale**0.5).map(turned(outer, inner))
    return last.map(lambda t: take(t.reshape(-1, size), 1, range(bins)))


def _real_inverse(x: Pair, size: int, scale: float) -> Tensor:
    """Each bin but the first and the middle one stands for its mirror image too."""
    bins = torch.arange(x.re.shape[-1])
    weights = torch.where((bins == 0) | (2 * bins == size), 1.0, 2.0).to(x.re.dtype)[None]
    if size > _DIRECT:
        whole = x.map(lambda t: F.pad(t * weights, (0, size - len(bins))))
        return _dft(whole, size, 1, scale).re
    waves = _waves(size, len(bins), size, 1, scale, x.re)
    return F.linear(x.re, waves.re * weights) - F.linear(x.im, waves.im * weights)


def _waves(rows: int, columns: int, period: int, sign: int, scale: float, like: Tensor) -> Pair:
    steps = torch.arange(rows)[:, None] * torch.arange(columns) % period
    angles = steps.double() * (sign * 2 * math.pi / period)
    # Exact zeros: the sign of a real bin's imaginary part decides its angle.
    sines = torch.where(2 * steps % period == 0, 0.0, angles.sin())
    return Pair(angles.cos(), sines).map(lambda wave: (wave * scale).to(like.dtype))


def _rows(x: Tensor, dim: int, size: int) -> Tensor:
    rows = _moved(x, dim, -1).reshape(-1, x.shape[dim])
    return (
        F.pad(rows, (0, size - x.shape[dim])) if size > x.shape[dim] else take(rows, 1, range(size))
    )


def _moved(x: Tensor, source: int, place: int) -> Tensor:
    return x if source % x.dim() == place % x.dim() else x.movedim(source, place)


def _each(x: Tensor | Pair, function: Any) -> Any:
    return x.map(function) if isinstance(x, Pair) else function(x)


def _first(x: Tensor | Pair) -> Tensor:
    return x.re if isinstance(x, Pair) else x


def _as_pair(x: Tensor | Pair) -> Pair:
    return x if isinstance(x, Pair) else Pair(x, torch.zeros_like(x))
