"""How many milliseconds each kind of work takes on a chip, and how far that can be trusted."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fxmend.cost.npu import Work
from fxmend.diagnostics import Target

FITTED_CHIP = "SM8650"
NPU_RATES = {
    Work.CALLS: 0.188,
    Work.PRODUCTS: 2.34e-11,
    Work.MEMORY: 5.21e-9,
    Work.TENSORS: 5.61e-9,
    Work.VECTOR: 1.02e-8,
    Work.RESCALED: 5.59e-8,
}
"""`benchmarks/cost.py` fits these to the times that Qualcomm has published for that chip."""
_GENERATIONS, _FITTED_GENERATION, _FITTED_VTCM_MB = (68, 69, 73, 75, 79, 81), 75, 8
# No times of other chips were fitted. This is an assumption, as is the root of the VTCM's size.
_GAIN_OF_A_GENERATION = 1.35
# The first factor is the worst error of a model that was left out of the fit.
_FITTED_SPREAD, _ASSUMED_SPREAD = 1.8, 3.0


@dataclass(frozen=True)
class CpuRates:
    """Round figures for a phone's CPU, in milliseconds. They are assumed, and not fitted."""

    multiply_add: float
    byte: float
    operator: float = 0.002


PORTABLE = CpuRates(multiply_add=1e-6, byte=5e-7)
XNNPACK = CpuRates(multiply_add=2e-8, byte=1e-7)


@dataclass(frozen=True)
class Scaling:
    """How the estimate for a target follows from the rates."""

    factor: float
    spread: float
    basis: str


def scaling_of(target: Target) -> Scaling:
    """Scale the fitted chip's times by a chip's generation and the size of its VTCM."""
    if target.backend != "qnn":
        return Scaling(1, _ASSUMED_SPREAD, "from assumed rates of a phone's CPU, not fitted")
    fitted, chip = f"fitted to Qualcomm's published times on {FITTED_CHIP}", target.chip
    if target.soc == FITTED_CHIP:
        return Scaling(1, _FITTED_SPREAD, fitted)
    if chip is None:
        return Scaling(1, _ASSUMED_SPREAD, f"{fitted}, and not scaled, since the chip is unknown")
    behind = _GENERATIONS.index(_FITTED_GENERATION) + 1 - sum(g <= chip.htp for g in _GENERATIONS)
    factor = _GAIN_OF_A_GENERATION**behind * math.sqrt(max(1, _FITTED_VTCM_MB / chip.vtcm_mb))
    scaled = f"times an assumed {factor:.2g} for HTP v{chip.htp} with {chip.vtcm_mb} MB of VTCM"
    return Scaling(factor, _ASSUMED_SPREAD, f"{fitted}, {scaled}")
