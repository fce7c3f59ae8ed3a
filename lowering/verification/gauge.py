"""Measure an output's SQNR overall and by regions, since large values hide small ones' errors."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.lowering.verification import policy, regions
from fxmend.lowering.verification.choices import ChoiceCount, equal_integers, top_classes
from fxmend.lowering.verification.fills import fills_of, worst_fill_error
from fxmend.lowering.verification.policy import Limits
from fxmend.passes.graph.marks import origin_of
from fxmend.runtime.compare import EQUAL_DB, UNRELATED_DB, is_discrete

_LEAST_POWER = 1e-200


@dataclass(frozen=True)
class Ratio:
    """The SQNR of an output, or of one region of it."""

    db: float
    where: str = ""
    """The region. It is empty for the entire output."""
    slack: float = 0.0
    """How many dB the region may lie below the floor."""

    @classmethod
    def of_noise(cls, share: float, where: str = "", slack: float = 0.0) -> Ratio:
        """Compute the SQNR from the noise's share of the signal's power."""
        db = -10 * math.log10(share) if share else EQUAL_DB
        return cls(round(min(EQUAL_DB, max(UNRELATED_DB, db)), 1), where, slack)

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
    """Measures the SQNR of one output. `wants` are some of the model's usual values of it."""

    def __init__(self, result: Any, wants: Sequence[Any], limits: Limits) -> None:
        self.limits, self.views = limits, [_View(torch.tensor(1), [""])]
        self.class_axis: int | None = None
        self.is_classifier, self.by_ratio = False, torch.tensor(False)
        usual = [_split(w) for w in wants if isinstance(w, Tensor) and w.is_floating_point()]
        if limits.fine and usual and isinstance(result, Node):
            labels, sources = regions.parts_of(result)
            if any(values.numel() > 1 for values, _ in usual):
                self.class_axis = regions.class_axis_of(result)
                self.views += self._regions(labels, sources, usual)
            has_bands = any(view.slack == policy.BAND_SLACK_DB for view in self.views)
            for number, source in enumerate(sources):
                part = torch.cat([values[kept & (labels == number)] for values, kept in usual])
                if _spans_decades(source, part, has_bands):
                    self.by_ratio = self.by_ratio | (labels == number)
            classes = 0 if self.class_axis is None else usual[0][0].shape[self.class_axis]
            self.is_classifier = 0 < classes <= policy.VOCABULARY and regions.is_head(result)
            if classes > policy.VOCABULARY and not limits.is_given:
                self.views[0] = replace(self.views[0], slack=policy.VOCABULARY_SLACK_DB)
        self.usual = [_usual_power(view, usual) for view in self.views]

    def with_usual(self, wants: Sequence[Any]) -> Gauge:
        """The same regions, for calls whose values have another usual size."""
        other = copy.copy(self)
        if usual := [_split(w) for w in wants if isinstance(w, Tensor) and w.is_floating_point()]:
            other.usual = [_usual_power(view, usual) for view in self.views]
        return other

    def worst(self, want: Tensor, got: Tensor, resolution: float = 0.0) -> Ratio:
        """Give the SQNR that is nearest to its floor. No value counts as below `resolution`."""
        if is_discrete(want):
            return Ratio(EQUAL_DB if torch.equal(want, got) else UNRELATED_DB)
        if want.is_complex():
            want, got = torch.view_as_real(want.resolve_conj()), torch.view_as_real(got)
        values, kept = _split(want)
        error = torch.where(kept, got.double() - values, 0.0)
        if not error.isfinite().all() or not torch.equal(want.isnan(), got.isnan()):
            return Ratio(UNRELATED_DB)
        fill_error = worst_fill_error(want, got, ~kept & ~want.isnan())
        ratios = [Ratio.of_noise(min(fill_error, 1e50) ** 2, "its fill values")]
        for view, signal in self._signals(values, kept, resolution):
            # Along classes, an error that all share changes no choice.
            own = view.centred(error, kept) if view.centre == (self.class_axis,) else error
            share, place = (view.sums(own.square()) / signal).max(0)
            ratios.append(Ratio.of_noise(float(share), view.names[int(place)], view.slack))
        if self.by_ratio.any() and (relative := kept & self.by_ratio).any():
            errors = (error / _sizes(values))[relative].abs()
            share = errors.kthvalue(math.ceil(policy.RATIO_SHARE * len(errors))).values.square()
            ratios.append(Ratio.of_noise(float(share), "its values by ratio", self._ratio_slack))
        if self.limits.is_given:
            # A region that has slack shows only where it fails, so no figure is below a tolerance.
            ratios = [r for r in ratios if not r.slack or r.score < self.limits.least]
        return min(ratios, key=lambda ratio: (ratio.score, ratio.where))

    def choices(self, want: Tensor, got: Tensor) -> ChoiceCount | None:
        """Count the equal integers, or the rows with the same top class."""
        if self.class_axis is not None and want.numel():
            return top_classes(want, got, self.class_axis, _split(want)[1], self.is_classifier)
        return equal_integers(want, got) if is_discrete(want) and want.numel() else None

    def projection(self, want: Tensor, generator: torch.Generator) -> Tensor:
        """Draw weights whose dot product with an error, squared, estimates its noise share."""
        values, kept = _split(want)
        total = torch.zeros_like(values)
        for view, signal in self._signals(values, kept, 0.0 if values.any() else policy.TINY):
            weight = (signal * len(signal) * 10 ** (view.slack / 10)).rsqrt()
            weights = torch.cat([weight.new_zeros(1), weight])[view.labels]
            total += view.centred(
                torch.randn(want.shape, generator=generator) * kept * weights, kept
            )
        if self.by_ratio.any():
            weights = 10 ** (-self._ratio_slack / 20) / _sizes(values) / want.numel() ** 0.5
            total += torch.randn(want.shape, generator=generator) * (kept & self.by_ratio) * weights
        return (total / math.sqrt(2) ** (len(self.views) > 1)).to(want.dtype)

    @property
    def _ratio_slack(self) -> float:
        return 0.0 if self.limits.is_given else min(0.0, self.limits.least - policy.RATIO_DB)

    def _signals(
        self, values: Tensor, kept: Tensor, resolution: float
    ) -> Iterator[tuple[_View, Tensor]]:
        """The energy that each region's noise is held against; infinite where it holds nothing."""
        whole = values.square().sum() / kept.sum().clamp_min(1)
        for view, usual in zip(self.views, self.usual, strict=True):
            if not view.fits(values):
                continue
            count = view.sums(kept)
            power = view.sums(view.centred(values, kept).square()) / count.clamp_min(1)
            quietest = _below(usual, policy.QUIETEST_SAMPLE_DB)
            power = power.maximum(torch.where(count < policy.FEW_VALUES, usual, quietest))
            is_blank = (power <= _below(whole, policy.RESIDUE_DB)) & (power <= resolution**2)
            power = power.maximum(_below(whole, view.depth)).clamp_min(resolution**2 + _LEAST_POWER)
            is_empty = (is_blank & (view is not self.views[0])) | (count == 0)
            yield view, torch.where(is_empty, math.inf, power * count)

    def _regions(
        self, labels: Tensor, sources: list[Node], usual: list[tuple[Tensor, Tensor]]
    ) -> Iterator[_View]:
        if len(sources) > 1:
            yield _View(labels + 1, [f"the part from {origin_of(node)}" for node in sources])
        shape, one = max((values.shape for values, _ in usual), key=math.prod), torch.tensor(1)
        if self.class_axis is not None:
            name = "the differences between classes"
            yield _View(one, [name], 0, (self.class_axis,), policy.DEEPEST_CLASSES_DB)
        elif shape.numel() >= policy.FEW_VALUES:
            name, axes = "the differences from its mean", tuple(range(len(shape)))
            yield _View(one, [name], policy.MEAN_SLACK_DB, axes, policy.DEEPEST_MEAN_DB)
        is_graded = ~torch.tensor(list(map(regions.saturates, sources)))[labels]
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            alike = [(v, kept & is_graded) for v, kept in usual if v.shape[axis] == shape[axis]]
            if (bands := _bands(alike, axis)).any():
                names = [
                    f"{_listed(bands == band)} of axis {axis}" for band in range(1, bands.max() + 1)
                ]
                along = bands.view([-1 if a == axis else 1 for a in range(len(shape))])
                slack, depth = policy.BAND_SLACK_DB, policy.DEEPEST_BAND_DB
                yield _View(along * is_graded, names, slack, depth=depth)


def _split(want: Tensor) -> tuple[Tensor, Tensor]:
    """The values with zeros for fills, infinities and NaN; and where the others are."""
    kept = want.isfinite() & ~fills_of(want)
    return torch.where(kept, want.detach().double(), 0.0), kept


def _below(power: Tensor, db: float) -> Tensor:
    return power * 10 ** (-db / 10)


def _sizes(values: Tensor) -> Tensor:
    return values.abs().clamp_min(policy.SMALLEST_RATIO * float(values.abs().max()) + 1e-100)


def _spans_decades(source: Node, values: Tensor, has_bands: bool) -> bool:
    """Whether the values are a positive quantity, such as a depth, whose small ones count too."""
    # An exponential or a quotient that stays within 1 is a probability, spelt out.
    if len(values) < 2 or values.min() <= 0 or 0.01 < values.max() <= 1:
        return False
    tenth = len(values) // 10
    span = values.kthvalue(len(values) - tenth).values / values.kthvalue(tenth + 1).values
    if regions.is_power(source):
        return bool(span >= policy.DECADES_OF_POWERS)
    # Columns of different sizes are measured as bands.
    is_plain = not (has_bands or regions.is_switched(source))
    return is_plain and len(values) >= policy.VALUES_FOR_DECADES and bool(span >= policy.DECADES)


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
    is_small = (depth > policy.QUIET_BAND_DB) & (depth < policy.RESIDUE_DB)
    if count.max() < policy.FEW_VALUES // 2 and is_small.any():
        ordered = depth[depth < policy.RESIDUE_DB].sort().values
        gap, place = ordered.diff(prepend=ordered[:1]).max(0)
        is_small &= depth >= ordered[place]
        is_small &= (gap >= policy.CLEAR_GAP_DB) & (4 * is_small.sum() >= len(depth))
    is_small &= policy.RAREST_BAND * is_small.sum() >= len(depth)
    return torch.where(is_small, (depth - policy.QUIET_BAND_DB) // policy.BAND_DB + 1, 0).long()


def _listed(chosen: Tensor) -> str:
    places = chosen.nonzero().flatten().tolist()
    shown = ", ".join(map(str, places[:4])) + (", ..." if len(places) > 4 else "")
    return f"{'index' if len(places) == 1 else 'indices'} {shown}"
