"""The excuses of the policy, applied to one answer. Each counts the elements that it leaves out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.lowering.verification import policy
from fxmend.lowering.verification.fills import still_masking
from fxmend.lowering.verification.gauge import Gauge, Ratio
from fxmend.lowering.verification.noise import within_reach
from fxmend.lowering.verification.policy import Excuse
from fxmend.lowering.verification.regions import is_masked
from fxmend.passes.graph.qdq import Encoding, is_dq, is_q, operand_of
from fxmend.runtime.compare import is_discrete


@dataclass(frozen=True)
class Answer:
    """A result and its reference. In `got`, the excused elements have the reference's values."""

    gauge: Gauge
    want: Tensor
    got: Tensor
    excused: Mapping[Excuse, int] = field(default_factory=dict)
    resolution: float = 0.0

    @functools.cached_property
    def ratio(self) -> Ratio:
        return self.gauge.worst(self.want, self.got, self.resolution)

    @property
    def figure(self) -> str:
        """How it differs, for a message."""
        want, got = self.want, self.got
        if is_discrete(want):
            return f"{int((want != got).sum())} of {want.numel()} differ"
        if self.ratio.db > 0:
            return f"{self.ratio.db:.1f} dB"
        if (want.isnan() & ~got.isnan()).any():
            return "numbers where the model has NaN"
        has_nan = (want.isfinite() & ~got.isfinite()).any()
        return f"{self.ratio.db:.1f} dB" + (", with NaN or infinity" if has_nan else "")

    def with_format_limits(self, result: Any, enough: float) -> Answer:
        """Excuse saturated infinities and masks, and codes that the CPU did not saturate."""
        if not self.want.is_floating_point() or self.ratio.score >= enough:
            return self
        is_mask = isinstance(result, Node) and is_masked(result)
        masking = still_masking(self.want, self.got, self.gauge.limits.numbers, is_mask)
        answer = self._excusing(masking, Excuse.MASK)
        if isinstance(result, Node) and is_dq(result) and is_q(operand_of(result)):
            encoding = Encoding.of(result)
            if encoding.is_plain:
                clamped = answer.got.clamp(*encoding.range)
                at_the_end = torch.isclose(clamped, self.want, atol=encoding.scale / 2)
                answer = answer._excusing(at_the_end & (clamped != answer.got), Excuse.UNSATURATED)
        return answer

    def without_residue(self, noisy: Callable[[], list[Tensor]]) -> Answer:
        """Tiny values count as zeros where the model's own rounding moves them by their size."""
        if is_discrete(self.want):
            return self
        coarser = replace(self, resolution=policy.TINY)
        if coarser.ratio.score <= self.ratio.score:
            return self
        tiny = self.want.abs() < policy.TINY
        if self.want[tiny].any():
            moved = within_reach(self.want, torch.zeros_like(self.want), noisy())
            energy = self.want.abs().double().square()
            if 2 * energy[tiny & moved].sum() < energy[tiny].sum():
                return self
        count = int((tiny & (self.want != self.got)).sum())
        return replace(coarser, excused={**self.excused, Excuse.RESIDUE: count})

    def without_ties(self, nudged: list[Tensor], excuse: Excuse) -> Answer:
        """Excuse the places that the `nudged` runs move as far."""
        want, got = self.want, self.got
        if not (nudged := [other for other in nudged if other.shape == want.shape]):
            return self
        tied = within_reach(want, got, nudged)
        if is_discrete(want):
            differs, usual = got != want, max(int((other != want).sum()) for other in nudged)
            if differs.sum() > usual + 1:
                return self
            tied |= (differs & ~tied).sum() <= policy.UNSEEN_TIES * tied.sum()
        else:
            # Where the program is about as near as elsewhere, no decision has tipped.
            error = (got - want).abs().nan_to_num(torch.inf)
            size = want[want.isfinite()].abs().square().mean().sqrt()
            tied &= error > size * 10 ** (-self.gauge.limits.good / 20)
        return self._excusing(tied & (want != got), excuse)

    def with_exact_ties(self, plain: Answer, nudged: list[Tensor]) -> Answer:
        """Count apart those near-ties that are exact. `plain` is the answer before any tie."""
        runs = [other for other in nudged if other.shape == self.want.shape]
        tied = self.got != plain.got
        exact = int((tied & within_reach(self.want, plain.got, runs)).sum())
        near = self.excused[Excuse.NEAR_TIE] - exact
        counts = {**self.excused, Excuse.NEAR_TIE: near, Excuse.EXACT_TIE: exact}
        return replace(self, excused={excuse: n for excuse, n in counts.items() if n})

    def _excusing(self, places: Tensor, excuse: Excuse) -> Answer:
        if not (count := int(places.sum())):
            return self
        got = torch.where(places, self.want, self.got)
        return replace(self, got=got, excused={**self.excused, excuse: count})
