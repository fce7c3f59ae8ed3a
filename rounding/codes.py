"""Round one matrix: a search for scales, error feedback across columns (GPTQ), bias correction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxmend.passes.graph.coded import TILE
from fxmend.rounding.statistics import InputStatistics

SCALE_SEARCH, ERROR_FEEDBACK, BIAS_CORRECTION = "scale search", "error feedback", "bias correction"
# A layer keeps the nearest codes unless its noise falls to this share, which is by 0.5 dB.
_WORTHWHILE = 0.89
# The scales that are tried, as shares of that which clips nothing. A larger one may fit a block's
# few values better, and leaves room for the errors that are fed back. A whole row has rarer peaks.
_OF_A_BLOCK, _OF_A_ROW = torch.linspace(1.25, 0.75, 26), torch.linspace(1, 0.3, 15)
# No input counts as quieter than this share of the usual power, since it may wake up later.
_QUIETEST, _LEAST_SHRINKAGE = 0.02, 0.01
_COLUMNS_AT_A_TIME, _VALUES_AT_A_TIME, _JUDGED_OUTPUTS = 32, 2**23, 512


@dataclass(frozen=True)
class RoundedMatrix:
    """Symmetric integer codes from `least` to `most`, with a scale for each row or block of it."""

    codes: Tensor
    scales: Tensor
    """Of shape [rows, blocks]."""
    least: int
    most: int
    bias_shift: Tensor | None = None
    """What to add to the bias."""
    methods: tuple[str, ...] = ()

    def values(self, rows: slice | Tensor = slice(None)) -> Tensor:
        return self.codes[rows] * self.steps(rows)

    def steps(self, rows: slice | Tensor = slice(None)) -> Tensor:
        return _for_each_column(self.scales[rows], self.codes.shape[1])


def improved(
    weight: Tensor,
    nearest: RoundedMatrix,
    inputs: InputStatistics | None,
    has_bias: bool,
    storable: Callable[[Tensor], Tensor] | None,
) -> RoundedMatrix | None:
    """Give the rounding of `weight` that does best on the held-out rows, if it beats `nearest`.

    Scales are searched for only with `storable`, which rounds them to what the backend stores.
    """
    scales, limits = nearest.scales, (nearest.least, nearest.most)
    feedback = _Feedback(inputs) if inputs else None
    methods: tuple[str, ...] = ()
    tried = {methods: nearest.codes}
    if storable:
        importance = feedback.importance if feedback else torch.ones(1, weight.shape[1])
        scales, methods = storable(_searched_scales(weight, nearest, importance)), (SCALE_SEARCH,)
        blocks = (weight.reshape(*scales.shape, -1) / scales[..., None]).round_().clamp_(*limits)
        tried = {methods: blocks.flatten(1).to(nearest.codes.dtype)}
    if feedback:
        tried[(*methods, ERROR_FEEDBACK)] = feedback.codes(weight, scales, *limits, nearest.codes)
    best, least_noise = None, _WORTHWHILE * _noise(weight, nearest, inputs)
    for used, codes in tried.items():
        candidate = RoundedMatrix(codes, scales, *limits, methods=used)
        if inputs and has_bias:
            errors = (weight - candidate.values()).view(inputs.groups, -1, inputs.columns)
            shift = (errors @ inputs.by_group(inputs.mean[None]).mT).flatten()
            candidate = RoundedMatrix(codes, scales, *limits, shift, (*used, BIAS_CORRECTION))
        if (noise := _noise(weight, candidate, inputs)) < least_noise:
            best, least_noise = candidate, noise
    return best


def _for_each_column(scales: Tensor, columns: int) -> Tensor:
    return scales[..., None].expand(*scales.shape, columns // scales.shape[-1]).flatten(-2)


def _noise(weight: Tensor, rounded: RoundedMatrix, inputs: InputStatistics | None) -> float:
    """The squared error of some outputs on the held-out rows, or else of their weights."""
    groups = inputs.groups if inputs else 1
    outputs = torch.arange(len(weight)).view(groups, -1)
    some = outputs[:, :: max(1, outputs.shape[1] // _JUDGED_OUTPUTS)].flatten()
    errors = (rounded.values(some) - weight[some]).view(groups, -1, weight.shape[1])
    if inputs:
        errors = errors @ inputs.by_group(inputs.held_out).mT
    if rounded.bias_shift is not None:
        errors += rounded.bias_shift[some].view(groups, -1, 1)
    return float(errors.square().sum())


def _searched_scales(weight: Tensor, nearest: RoundedMatrix, importance: Tensor) -> Tensor:
    """Choose each scale for the least squared error, with each column weighted by `importance`."""
    count, least, most = nearest.scales.shape[1], nearest.least, nearest.most
    shares, found = _OF_A_BLOCK if count > 1 else _OF_A_ROW, []
    group_of = torch.arange(len(weight)) // (len(weight) // len(importance))
    for rows in torch.arange(len(weight)).split(max(1, TILE // weight.shape[1])):
        blocks = weight[rows].view(len(rows), count, -1)
        weights = importance[group_of[rows]].view(blocks.shape)
        whole = (blocks.amax(-1) / most).maximum(blocks.amin(-1) / least)
        whole = torch.where(whole > 1e-30, whole, nearest.scales[rows])
        blocks /= whole[..., None]
        errors = []
        for share in shares.tolist():
            scaled = blocks * (1 / share)
            error = scaled.round().clamp_(least, most).sub_(scaled).square_().mul_(weights)
            errors.append(error.sum(-1) * share**2)
        found.append(whole * shares[torch.stack(errors, -1).argmin(-1)])
    return torch.cat(found)


class _Feedback:
    """Rounds column after column, and lets the later ones make up for the error of each.

    With the inputs' second moments as L Lᵀ, a row of errors e adds the noise |e L|². Going from
    the last column to the first, each code can cancel one term of that sum.
    """

    def __init__(self, inputs: InputStatistics) -> None:
        self.inputs, moments = inputs, _second_moments(inputs)
        # The loudest columns are rounded first, while the most others can still make up for them.
        power, self.order = moments.diagonal(0, 1, 2).sort(dim=-1, stable=True)
        order, spread = self.order[..., None].expand(moments.shape), power.sqrt()[..., None]
        correlations = moments.gather(1, order).gather(2, order.mT) / spread / spread.mT
        factor, failed = torch.linalg.cholesky_ex(correlations)
        factor[failed != 0] = torch.eye(inputs.width)
        factor *= spread
        unexplained = factor.diagonal(0, 1, 2)
        self.gains = (factor / unexplained[:, None]).mT.contiguous()
        """At [panel, j, k], how much of the error of column k goes into column j."""
        power = torch.empty_like(power).scatter_(1, self.order, unexplained.square())
        self.importance = inputs.from_panels(power[..., None])[:, 0]
        """For each group and column, what its squared error costs after the feedback."""

    def codes(self, weight: Tensor, scales: Tensor, least: int, most: int, like: Tensor) -> Tensor:
        inputs, parts = self.inputs, []
        count = max(1, _VALUES_AT_A_TIME // (inputs.groups * inputs.columns))
        tiles = (t.reshape(inputs.groups, -1, t.shape[1]).split(count, 1) for t in (weight, scales))
        places = torch.arange(len(self.order))[:, None], self.order
        for rows, some_scales in zip(*tiles, strict=True):
            steps = inputs.in_panels(_for_each_column(some_scales, inputs.columns))[places]
            codes = self._rounded(
                inputs.in_panels(rows)[places], steps.clamp_min_(1e-30), least, most
            )
            unsorted = torch.empty_like(codes, dtype=like.dtype)
            unsorted[places] = codes.to(like.dtype)
            parts.append(inputs.from_panels(unsorted))
        return torch.cat(parts, 1).reshape(weight.shape).contiguous()

    def _rounded(self, weights: Tensor, steps: Tensor, least: int, most: int) -> Tensor:
        """All three tensors are [panels, columns, rows]. `weights` become the errors."""
        codes = torch.empty_like(weights)
        for end in range(weights.shape[1], 0, -_COLUMNS_AT_A_TIME):
            start = max(0, end - _COLUMNS_AT_A_TIME)
            gains, errors = self.gains[:, start:end], weights[:, start:end]
            earlier = gains[..., end:] @ weights[:, end:]
            # The gains are 1 on the diagonal and 0 before it, so a row of them adds the column's
            # own weight to the errors of those that were rounded.
            views = earlier, gains[..., start:end], errors, steps[:, start:end], codes[:, start:end]
            for base, gain, error, step, code in reversed(
                list(zip(*(view.split(1, 1) for view in views), strict=True))
            ):
                torch.div(base.baddbmm_(gain, errors), step, out=code).round_().clamp_(least, most)
                error.addcmul_(code, step, value=-1)
        return codes


def _second_moments(inputs: InputStatistics) -> Tensor:
    """Estimate them for later inputs. The fewer rows were seen, the less correlations count."""
    mean = inputs.in_panels(inputs.by_group(inputs.mean[None]))
    moments = inputs.outer / inputs.count
    power = moments.diagonal(0, 1, 2).clone()
    shrinkage = max(_LEAST_SHRINKAGE, inputs.width / (inputs.width + inputs.count) / 2)
    moments.baddbmm_(mean, mean.mT, beta=1 - shrinkage, alpha=shrinkage)
    # A language model has a few massive activations, which must not set the usual power.
    usual = power.clamp_max(power.quantile(0.9, dim=1, keepdim=True)).mean(1, keepdim=True)
    floor = _QUIETEST * torch.where(usual > 0, usual, power.mean().clamp_min(1e-20))
    moments.diagonal(0, 1, 2).copy_(power * 1.0001 + floor)
    return moments
