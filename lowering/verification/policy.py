"""Every threshold and excuse of the comparison, each with its reason. Ratios are SQNR in dB."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

from fxmend.diagnostics import Target
from fxmend.diagnostics.capabilities import INT8, Precision
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.qdq import is_quantized

Metric = tuple[Callable[[Any, Any], Any], float]
"""A score of the model's outputs and the program's, and the least mean that passes."""


# Floors


class Floors(NamedTuple):
    good: float
    """A program that is this near to its graph needs no explanation."""
    least: float
    """The least that passes, where the number format's rounding explains the error."""
    quantized: float = math.nan
    """The least that passes against the float model, where fxmend does the quantizing."""


def floors_of(numbers: Precision) -> Floors:
    """Give a format's SQNR floors. A quantized one is a few dB under what deep models reach.

    Weights of 4 bits lose the most whatever the activations have, so they set the floor alone.
    """
    if not numbers.quantized:
        return Floors(40, 30) if numbers.float_bits == 16 else Floors(60, 30)
    if numbers.weight_bits == 4:
        return Floors(25, 15, 14)
    return Floors(25, 15, 20 if numbers.activation_bits == 16 else 18)


SHALLOW_OPERATORS, DEEPEST_FP16_DB = 64, 20.0
"""Rounding errors add up in power, so beyond so many operators fp16's floor falls, to this."""
ONE_SAMPLE_DB, FEW_SAMPLES, MOST_FOR_ONE_SAMPLE_DB = 3.0, 8, 8.0
"""A quantized floor holds for the mean, and one sample may lie below it by chance: further among
many samples, as one token does among a text's, but never by more than the last figure."""

# Regions of an output

QUIET_BAND_DB, BAND_DB, BAND_SLACK_DB = 15, 10, 5
"""Indices of an axis that lie so far below the rest are measured in bands of their own. They may
be 5 dB worse, since some of their noise comes from the loud ones."""
RAREST_BAND, CLEAR_GAP_DB = 64, 30
"""A band holds one index in 64 or more, since an embedding has a few quiet channels that are no
output of their own. Of few values some are small by chance, so those need a clear gap too."""
DEEPEST_BAND_DB, RESIDUE_DB = 80, 100
"""A band is held to no finer a scale than the first. Below the second, it is float32's residue."""
MEAN_SLACK_DB, DEEPEST_MEAN_DB, DEEPEST_CLASSES_DB = 10, 30, 25
"""The differences from the mean are measured too, so that an offset hides nothing. An output that
is nearly constant is held to no finer a scale than so far below its size."""
VOCABULARY, VOCABULARY_SLACK_DB = 8192, 10
"""Logits over more classes than this are a vocabulary's. Their common offset changes no
probability, so the whole may be worse, while their differences keep the floor."""
FEW_VALUES, QUIETEST_SAMPLE_DB = 16, 50
"""Fewer values than this may all lie near zero by chance, and are measured by their usual size.
So is a sample that lies further below the usual than the second figure, such as silence."""
DECADES, DECADES_OF_POWERS, VALUES_FOR_DECADES = 100, 10, 32
"""A positive output is read by ratio if its upper tenth is so many times its lower tenth: 100 on
32 values or more, and 10 for an exponential or a quotient."""
RATIO_SHARE, RATIO_DB, SMALLEST_RATIO = 0.95, 20, 1e-6
"""Then 95% of its values must be within the floor, and at least within 10%. Those below a
millionth of the largest count as that large."""

# Choices

CHANGED_SHARE, CHANGED_SHARE_IN_FLOAT = 0.10, 0.05
"""The share of decisions that may tip, and of rows whose top class may change."""
BY_CHANCE = 0.025
"""Few decisions say little, so a count fails only if it is this unlikely at the allowed share."""
TIED_LOGITS, CLEAR_LOGITS = 0.01, 0.5
"""In standard deviations of a row. A classifier's change of class counts unless the model itself
ties. Features, maps and vocabularies only look like a classifier's logits, or are sampled from, so
there it counts where the model had a clear winner."""
LIKELIEST, CONTENDERS, STRAY_SHARE = 3, 64, 0.05
"""A quantized language model may choose any of the model's three likeliest tokens. With the errors
of the 64 likeliest, another may win in one row, and in one of twenty more. That is half of what the
runner's check allows, since the app's texts are not the samples."""
EXACT_TIE_DB = 120
"""Noise this far down tips only what float32 itself leaves open."""
UNSEEN_TIES = 0.05
"""The noisy runs miss some near-ties, so as many again as this share of those found may differ."""

# Telling a miscompile from rounding. This lowers no floor.

NOISY_RUNS, TIE_RUNS = 6, 16
FP16_ERROR, FP32_ERROR, CODES_IN_16_BITS = 2**-8, 1e-6, 16
"""The noise of those runs. The NPU's softmax, norms and activations lose about two bits more than
a rounded exact result in fp16, and four in 16-bit codes."""
REACH, TAIL_REACH, TAIL_SHARE = 2, 6, 0.05
"""Rounding explains an error of twice what any run shows. So few runs understate some elements'
spread, so in fp16 one element in twenty may lie further out."""
EXPLAINED_DB = 60
"""What rounding does not explain must lie so far down, or as far as `Floors.good`."""

# Excuses

MASK, WEAKEST_MASK, MASK_MARGIN = -65504.0, -200.0, 8
"""A constant fill this low stands for minus infinity. In fp16 it may saturate. In integer codes it
may be any value that still masks: below -200, and 8 times the least of the other values."""
TINY = 1e-6
"""Values below this are measured as if they had this size, but only where they are residue."""


class Excuse(Enum):
    """Why some elements are not held to the floor. The report counts them."""

    NEAR_TIE = "a decision nearly ties there"
    EXACT_TIE = "the model itself ties there, and leaves the choice open"
    MASK = "they are a mask's fill, and still mask"
    RESIDUE = "the model's own values there are float32's rounding residue"
    UNSATURATED = "the CPU does not saturate where the q/dq graph does"

    @property
    def is_bounded(self) -> bool:
        """Whether the program fails past a small share. The others lose nothing of the answer."""
        return self in (Excuse.NEAR_TIE, Excuse.UNSATURATED)


def is_too_many(count: float, total: int, share: float) -> bool:
    """Whether `count` of `total` decisions is more than chance gives at the allowed `share`."""
    count = round(count)
    if count <= share * total:
        return False

    def chance_of(hits: int) -> float:
        ways = math.lgamma(total + 1) - math.lgamma(hits + 1) - math.lgamma(total - hits + 1)
        return math.exp(ways + hits * math.log(share) + (total - hits) * math.log1p(-share))

    last = min(total, count + 8 * math.isqrt(total) + 8)
    return sum(map(chance_of, range(count, last + 1))) < BY_CHANCE


@dataclass(frozen=True)
class Limits:
    """The policy as it holds for one comparison."""

    good: float
    least: float
    numbers: Precision
    """The format of what is judged."""
    fine: bool = False
    """Whether each region of a result is held to the floors, or only the whole."""
    leeway: float = 0.0
    """How far one of several samples may lie below `least`, which then holds for their mean."""
    is_given: bool = False
    """Whether the floor is the user's `tolerance`, which nothing lowers."""
    bounds_excuses: bool = True
    """False where only a fault is looked for, and a later check judges the loss."""
    metric: Metric | None = None
    """It decides in place of `least`."""

    @classmethod
    def of(cls, draft: Draft, target: Target, tolerance: float | None = None) -> Limits:
        """Give the limits for a program against the draft that it was made of."""
        quantized = draft.analysis(is_quantized)
        numbers = INT8 if quantized and not target.quantized else target.numbers
        good, least, _ = floors_of(numbers)
        limits = cls(good, least, numbers, fine=not numbers.quantized)
        if tolerance is not None:
            return replace(limits, good=tolerance, least=tolerance, is_given=True)
        if numbers.float_bits != 16:
            return limits
        allowance = 10 * math.log10(max(1, len(draft.operations) / SHALLOW_OPERATORS))
        return replace(limits, least=round(max(DEEPEST_FP16_DB, least - allowance), 1))

    @classmethod
    def of_quantizing(cls, target: Target, tolerance: float | None = None) -> Limits:
        """Give the limits for a quantized program against the float model."""
        if tolerance is not None:
            return cls(tolerance, tolerance, target.numbers, fine=True, is_given=True)
        floors = floors_of(target.numbers)
        return cls(floors.good, floors.quantized, target.numbers, True, ONE_SAMPLE_DB)

    @property
    def changed_share(self) -> float:
        return CHANGED_SHARE if self.numbers.quantized else CHANGED_SHARE_IN_FLOAT

    def leeway_among(self, samples: int) -> float:
        if samples < 2:
            return 0.0
        growth = 1 + 2 * math.log10(max(1, samples / FEW_SAMPLES))
        return round(min(self.leeway * growth, MOST_FOR_ONE_SAMPLE_DB), 1)
