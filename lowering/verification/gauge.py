"""Measure a float result whole and by regions, since large values hide the errors of small ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.lowering.verification.regions import class_axis_of, parts_of, saturates
from fxmend.passes.graph.marks import origin_of
from fxmend.runtime.compare import (
    EQUAL_DB,
    UNRELATED_DB,
    fills_of,
    is_discrete,
    ratio_of_fills,
    sqnr,
)

# So few values may all lie near zero by chance, and are then measured by their usual size.
_FEW, _RAREST = 16, 64
# Beyond so many classes a result is logits, whose common offset changes no probability.
_VOCABULARY = 8192
_QUIETEST_SAMPLE_DB, _QUIETEST_BAND_DB, _ROUNDING_DB = 50, 80, 100
_FIRST_BAND_DB, _BAND_DB, _CLEAR_GAP_DB = 15, 10, 30


@dataclass(frozen=True)
class Ratio:
    db: float
    where: str = ""
    """The region, or nothing for the whole."""
    slack: float = 0.0
    """How far the region may lie below the limit of the whole."""

    @property
    def score(self) -> float:
        return self.db + self.slack


@dataclass(frozen=True)
class _View:
    """One way to divide a result. Label 0 is for elements that are not measured."""

    labels: Tensor
    names: Sequence[str]
    slack: float = 0.0
    centre: tuple[int, ...] | None = None
    """The axes along which the mean is no signal."""
    depth: float = math.inf
    """A region counts as at most so many dB below the whole."""

    def fits(self, want: Tensor) -> bool:
        sizes = zip(self.labels.shape[::-1], want.shape[::-1], strict=False)
        return all(mine in (1, theirs) for mine, theirs in sizes)

    def centred(self, values: Tensor, kept: Tensor) -> Tensor:
        if self.centre is None:
            return values
        count = kept.sum(self.centre, keepdim=True).clamp_min(1)
        return (values - values.sum(self.centre, keepdim=True) / count) * kept

    def sums(self, values: Tensor) -> Tensor:
        values = values.double().sum_to_size(self.labels.shape)
        return torch.bincount(self.labels.flatten(), values.flatten(), len(self.names) + 1)[1:]


class Gauge:
    """For one result, of which `wants` are some usual values. Without `fine` it has no regions."""

    def __init__(self, result: Any, wants: Sequence[Any], fine: bool) -> None:
        self.views = [_View(torch.tensor(1), [""])]
        self.class_axis: int | None = None
        usual = [_split(w) for w in wants if isinstance(w, Tensor) and w.is_floating_point()]
        if fine and usual and isinstance(result, Node) and usual[0][0].numel() > 1:
            self.class_axis = class_axis_of(result)
            self.views += self._regions(result, usual)
            if self.class_axis is not None and usual[0][0].shape[self.class_axis] > _VOCABULARY:
                self.views[0] = _View(torch.tensor(1), [""], slack=10)
        self.usual = [_usual_power(view, usual) for view in self.views]

    def worst(self, want: Tensor, got: Tensor) -> Ratio:
        if is_discrete(want):
            return Ratio(EQUAL_DB if torch.equal(want, got) else UNRELATED_DB)
        if want.is_complex():
            return Ratio(sqnr(want, got))
        values, kept = _split(want)
        error = torch.where(kept, got.double() - values, 0.0)
        if not error.isfinite().all():
            return Ratio(UNRELATED_DB)
        ratios = [Ratio(ratio_of_fills(want, got, ~kept), "its fill values")]
        for view, signal in self._signals(values, kept):
            # Along classes, an error that all share changes no choice.
            own = view.centred(error, kept) if view.centre == (self.class_axis,) else error
            share, place = (view.sums(own.square()) / signal).max(0)
            db = -10 * math.log10(share) if share else EQUAL_DB
            db = round(min(EQUAL_DB, max(UNRELATED_DB, db)), 1)
            ratios.append(Ratio(db, view.names[int(place)], view.slack))
        return min(ratios, key=lambda ratio: (ratio.score, ratio.where))

    def agreement(self, want: Tensor, got: Tensor) -> float | None:
        """The share of equal integers, or of rows with the same top class."""
        if self.class_axis is not None:
            want, got = want.argmax(self.class_axis), got.argmax(self.class_axis)
        return (want == got).double().mean().item() if is_discrete(want) and want.numel() else None

    def projection(self, want: Tensor, generator: torch.Generator) -> Tensor:
        """Random weights. An error times these, summed and squared, is about its share of noise."""
        values, kept = _split(want)
        total = torch.zeros_like(values)
        for view, signal in self._signals(values, kept):
            weight = (signal * len(signal) * 10 ** (view.slack / 10)).rsqrt()
            weights = torch.cat([weight.new_zeros(1), weight])[view.labels]
            total += view.centred(
                torch.randn(want.shape, generator=generator) * kept * weights, kept
            )
        return (total / math.sqrt(2) ** (len(self.views) > 1)).to(want.dtype)

    def _signals(self, values: Tensor, kept: Tensor) -> Iterator[tuple[_View, Tensor]]:
        """The energy that each region's noise is held against; infinite where it holds nothing."""
        whole = values.square().sum() / kept.sum().clamp_min(1)
        for view, usual in zip(self.views, self.usual, strict=True):
            if not view.fits(values):
                continue
            count = view.sums(kept)
            power = view.sums(view.centred(values, kept).square()) / count.clamp_min(1)
            least = torch.where(count < _FEW, usual, _below(usual, _QUIETEST_SAMPLE_DB))
            power = power.maximum(least)
            is_rounding = (power <= _below(whole, _ROUNDING_DB)) & (power <= 1e-12)
            power = power.maximum(_below(whole, view.depth)).clamp_min(1e-12)
            is_empty = (is_rounding & (view is not self.views[0])) | (count == 0)
            yield view, torch.where(is_empty, math.inf, power * count)

    def _regions(self, result: Node, usual: list[tuple[Tensor, Tensor]]) -> Iterator[_View]:
        labels, sources = parts_of(result)
        if len(sources) > 1:
            yield _View(labels + 1, [f"the part from {origin_of(node)}" for node in sources])
        shape, one = usual[0][0].shape, torch.tensor(1)
        if self.class_axis is not None:
            yield _View(one, ["the differences between classes"], 0, (self.class_axis,), 25)
        elif shape.numel() >= _FEW:
            yield _View(one, ["the differences from its mean"], 10, tuple(range(len(shape))), 30)
        is_graded = ~torch.tensor(list(map(saturates, sources)))[labels]
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            alike = [(v, kept & is_graded) for v, kept in usual if v.shape[axis] == shape[axis]]
            if (bands := _bands(alike, axis)).any():
                names = [
                    f"{_listed(bands == band)} of axis {axis}" for band in range(1, bands.max() + 1)
                ]
                along = bands.view([-1 if a == axis else 1 for a in range(len(shape))])
                yield _View(along * is_graded, names, 5, depth=_QUIETEST_BAND_DB)


def _split(want: Tensor) -> tuple[Tensor, Tensor]:
    """The values with zeros for fills, infinities and NaN; and where the others are."""
    kept = want.isfinite() & ~fills_of(want)
    return torch.where(kept, want.detach().double(), 0.0), kept


def _below(power: Tensor, db: float) -> Tensor:
    return power * 10 ** (-db / 10)


def _usual_power(view: _View, usual: list[tuple[Tensor, Tensor]]) -> Tensor:
    powers = [
        view.sums(view.centred(values, kept).square()) / view.sums(kept).clamp_min(1)
        for values, kept in usual
        if view.fits(values)
    ]
    if not powers:
        return torch.zeros(len(view.names), dtype=torch.float64)
    each = torch.stack(powers)
    middle = each.sort(0).values[len(each) // 2]
    return torch.where(middle > 0, middle, each.mean(0))


def _bands(usual: list[tuple[Tensor, Tensor]], axis: int) -> Tensor:
    """For each index of the axis, how many steps its values lie below the mean; 0 for most."""

    def along(tensor: Tensor) -> Tensor:
        return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1).sum(1)

    count = torch.stack([along(kept) for _, kept in usual]).sum(0)
    energy = torch.stack([along(values.square() * kept) for values, kept in usual]).sum(0)
    depth = 10 * (energy.sum() / count.sum() / (energy / count)).log10().nan_to_num(0, 99)
    is_small = (depth > _FIRST_BAND_DB) & (depth < _ROUNDING_DB)
    if count.max() < _FEW // 2 and is_small.any():
        # Of a few values some are small by chance, but not many, and not so far from the rest.
        ordered = depth[depth < _ROUNDING_DB].sort().values
        gap, place = ordered.diff(prepend=ordered[:1]).max(0)
        is_small &= depth >= ordered[place]
        is_small &= (gap >= _CLEAR_GAP_DB) & (4 * is_small.sum() >= len(depth))
    # An embedding has a few quiet channels, which are no output of their own.
    is_small &= _RAREST * is_small.sum() >= len(depth)
    return torch.where(is_small, (depth - _FIRST_BAND_DB) // _BAND_DB + 1, 0).long()


def _listed(chosen: Tensor) -> str:
    places = chosen.nonzero().flatten().tolist()
    shown = ", ".join(map(str, places[:4])) + (", ..." if len(places) > 4 else "")
    return f"{'index' if len(places) == 1 else 'indices'} {shown}"
