"""How calibration chooses an activation's range. Only the worker imports this."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torchao.quantization.pt2e import MinMaxObserver, UniformQuantizationObserverBase

_WIDE_HEADROOM, _HEADROOM, _ENOUGH_VALUES = 2.0, 1.25, 2048


class Headroom(UniformQuantizationObserverBase):
    """Adds some room to an observer's extremes, where that is free or few values were seen."""

    seen, is_whole = 0, True

    def forward(self, value: Tensor) -> Tensor:
        self.seen += value.numel()
        # Masks and pixels have no larger values, and would no longer fall on codes.
        self.is_whole = self.is_whole and bool((value == value.round()).all())
        return super().forward(value)

    def calculate_qparams(self) -> Any:
        is_wide = self.quant_max - self.quant_min > 255
        factor = _WIDE_HEADROOM if is_wide else _HEADROOM if self.seen < _ENOUGH_VALUES else 1.0
        factor = 1.0 if self.is_whole else factor
        return self._calculate_qparams(self.min_val * factor, self.max_val * factor)


class RangeWithHeadroom(Headroom, MinMaxObserver):
    """The backends' default is a moving average, which forgets all but the first sample's range."""
