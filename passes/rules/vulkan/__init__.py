"""What Vulkan's partitioner accepts and its runtime cannot do. Nearly all lowers without a word."""

from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import Rule
from fxmend.passes.rules.vulkan import elements, newer, weights, windows


class Vulkan(RuleSet):
    preconditions: tuple[Rule, ...] = (
        weights.UnstoredWeight(),
        weights.NormArguments(),
        weights.TransposedOperand(),
        weights.ScaledRmsNorm(),
        weights.WeightOfRankFive(),
        windows.NamedPadding(),
        windows.PointwiseRow(),
        windows.TransposedArguments(),
        windows.UnevenGroups(),
        windows.DepthwiseStride(),
        windows.BatchedConvolution(),
        windows.PoolArguments(),
        windows.NearestRounds(),
        windows.ResizeArguments(),
        elements.ScalarResult(),
        elements.SoftmaxAcrossBatch(),
        elements.NegativePlacesOnGpu(),
        elements.Quotient(),
        elements.NegativeBase(),
        elements.Conversion(),
        elements.EqualIntegers(),
        elements.InfinitePadding(),
        elements.KeptWholeAtRankFive(),
        newer.IndexOfLaterAxis(),
        newer.NewerOperator(),
        newer.GatedSilu(),
        newer.GridSampleMode(),
    )
