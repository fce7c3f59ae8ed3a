"""The toolchain that a graph goes on into: unmodified ExecuTorch, or that of `fxmend.lower`."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxmend.passes.checking.planning import Planner


class Feature(Enum):
    """One thing that a toolchain does beyond unmodified ExecuTorch. The value names it to users."""

    TIDYING = "harmless rewrites in a graph that is not handed back as it came"
    PRECAUTIONS = "rewrites for values that no sample shows"
    QUANTIZER = "fxmend's choice of observers and bits"
    EMITTER = "fxmend's writing of the program file"
    # Each of the following needs a patch of torch or ExecuTorch, and so a probe that passes.
    PARTITIONER = "keeping chosen nodes and state on the CPU"
    EDGE_PASSES = "fxmend's LayoutTransform and FoldQDQ"
    INT64_ON_CPU = "keeping 64-bit integers whole on the CPU"
    SUPPORT_CHECK = "fxmend's check of what QNN supports"
    NO_HADAMARD = "switching RecomposeHadamard off"
    NONZERO_BY_ROWS = "tracing nonzero by rows"
    STATE_APART = "storing state apart from a constant that equals it"
    QUANTIZED_SCALARS = "quantizing a scalar on its way into XNNPACK"
    FEWER_TRACES = "one trace in place of three"
    FEWER_OVERRIDES = "registering only the operators that occur"
    CACHED_OPERATOR_LISTS = "listing torch's operators once"
    CODE_ON_DEMAND = "generating no unused Python code"
    PATTERNS_ON_DEMAND = "exporting no unused Vulkan patterns"
    NO_DEAD_PATTERNS = "exporting no XNNPACK patterns that cannot match"
    CACHED_SIGNATURES = "listing a program's weights once"
    NO_IDLE_RETRACES = "skipping passes that replace nothing"
    QUICK_SHAPES = "finding the shapes of quantized tensors directly"
    ONE_SWEEP_FOR_NORMS = "removing dead code once for all batch norms"
    QUICK_OBSERVERS = "adding each observer in constant time"
    PAGED_OUT_WEIGHTS = "freeing the weights while QNN compiles"


@dataclass(frozen=True)
class Toolchain:
    """Says which rules a pipeline deals with by itself, and which passes run on the Edge graph.

    A rule names the feature that makes it needless in `handled_by`, and one that it `needs`.
    """

    features: frozenset[Feature] = frozenset()
    edge_passes: tuple[Planner, ...] = ()
    """These very objects run inside the backend's pipeline."""
    failed_probes: tuple[tuple[Feature, str], ...] = ()
    """The features that the installed ExecuTorch has no place for, each with the reason."""

    @property
    def is_stock(self) -> bool:
        return not self.features

    def has(self, feature: Feature | None) -> bool:
        return feature in self.features


STOCK = Toolchain()
"""Unmodified ExecuTorch, for which `diagnose` and `repair` work."""
