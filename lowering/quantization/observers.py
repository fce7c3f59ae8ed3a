"""How calibration chooses an activation's range. Only the worker imports this."""

from __future__ import annotations

import math
from statistics import fmean, stdev
from typing import Any

from torch import Tensor
from torchao.quantization.pt2e import (
    HistogramObserver,
    MinMaxObserver,
    UniformQuantizationObserverBase,
)

from fxmend.lowering.scenarios.blends import ENOUGH_VALUES

_WIDE_HEADROOM, _HEADROOM = 2.0, 1.25
# The extremes of fewer values than this say less of later ones than their spread does.
_FEW_VALUES, _VALUES_FOR_A_SIGN, _MOST_HEADROOM = 256, 32, 8.0
# One normal value in 2,000 lies so many standard deviations above the mean.
_DEVIATIONS = 3.3


class Headroom(UniformQuantizationObserverBase):
    """Adds some room to an observer's extremes, where that is free or few values were seen."""

    is_fxmends, is_whole, seen = True, True, 0
    first_values: tuple[float, ...] = ()
    counts = True
    """False for calls that were made of the user's samples, which tell nothing new of extremes."""

    def forward(self, value: Tensor) -> Tensor:
        self.seen += value.numel() if self.counts else 0
        # Masks and pixels have no larger values, and would no longer fall on codes.
        self.is_whole = self.is_whole and bool((value == value.round()).all())
        if self.counts and self.seen < _FEW_VALUES:
            self.first_values += tuple(value.flatten().tolist())
        return super().forward(value)

    def calculate_qparams(self) -> Any:
        is_wide = self.quant_max - self.quant_min > 255
        factor = _WIDE_HEADROOM if is_wide else _HEADROOM if self.seen < ENOUGH_VALUES else 1.0
        factor = 1.0 if self.is_whole else factor
        low, high = self.min_val * factor, self.max_val * factor
        if (
            1 < self.seen < _FEW_VALUES
            and not self.is_whole
            and math.isfinite(sum(self.first_values))
        ):
            least, most = self._prediction_interval(_WIDE_HEADROOM if is_wide else 1.0)
            low, high = low.clamp(max=least), high.clamp(min=most)
        return self._calculate_qparams(low, high)

    def _prediction_interval(self, factor: float) -> tuple[float, float]:
        """Predict a further value's range, by Student's t. A ReLU's values keep their sign."""
        count, freedom, z = self.seen, self.seen - 1, _DEVIATIONS
        t = z * (1 + (z**2 + 1) / (4 * freedom) + (5 * z**4 + 16 * z**2 + 3) / (96 * freedom**2))
        mean, low, high = fmean(self.first_values), float(self.min_val), float(self.max_val)
        reach = factor * t * stdev(self.first_values) * math.sqrt(1 + 1 / count)
        reach = min(reach, _MOST_HEADROOM * max(-low, high))
        keeps_sign = low == 0 or (low > 0 and count >= _VALUES_FOR_A_SIGN)
        return 0.0 if keeps_sign else mean - reach, mean + reach


class RangeWithHeadroom(Headroom, MinMaxObserver):
    """A min-max observer. The backends' moving average keeps only the first sample's range."""


class RangeWithoutOutliers(Headroom, HistogramObserver):
    """A histogram observer, which clips outliers. Too few values to tell them get headroom."""

    def calculate_qparams(self) -> Any:
        chooser = Headroom if self.seen < ENOUGH_VALUES else HistogramObserver
        return chooser.calculate_qparams(self)
