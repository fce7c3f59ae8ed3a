"""What a backend does for the driver."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.export import ExportedProgram

from fxmend.diagnostics import Target
from fxmend.diagnostics.report import PassRecord
from fxmend.lowering.backends.labels import BucketPadding
from fxmend.lowering.quantization.ends import Ends
from fxmend.lowering.toolchain.compat.edge import unchecked_edge
from fxmend.lowering.toolchain.compat.partitioners import honouring_pins
from fxmend.lowering.toolchain.find import require_executorch
from fxmend.lowering.worker.host import Host
from fxmend.passes.checking.toolchain import STOCK, Toolchain
from fxmend.passes.graph.draft import Draft, state_of
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten
from fxmend.rounding.blocks import Keep
from fxmend.rounding.weights import WeightStorage
from fxmend.runtime.session import Executor


@dataclass(frozen=True)
class LoweringOptions:
    toolchain: Toolchain = STOCK
    xnnpack_fallback: bool = False
    compiler_specs: Any = None
    ends: Mapping[str, Ends] = field(default_factory=dict)
    """For each method, the inputs and outputs that are integer codes."""
    constant_methods: Mapping[str, Any] = field(default_factory=dict)
    share_weights: bool = False
    state_inside: tuple[str, ...] = ()
    """The buffers that the delegate keeps."""
    dumps_tensors: bool = False
    max_context_bytes: int | None = None
    """The most bytes of weights in one QNN context, in place of the default."""
    padding: Mapping[str, BucketPadding] = field(default_factory=dict)
    """For each method that is a bucket, what the file is to say of its padding."""


@dataclass
class PassLog:
    """What fxmend's own passes did inside a backend's pipeline."""

    bytes_permuted: dict[frozenset[str], int] = field(default_factory=dict)
    passes: list[PassRecord] = field(default_factory=list)


class Backend:
    """As it stands, a backend that needs only partitioners. Importing one imports no ExecuTorch.

    `partitioners`, `quantizer` and `lower` are called in the worker, and the rest in the caller.
    """

    executor: Executor = Host()
    clips = False
    """Whether its ranges leave outliers out, unless it is told otherwise."""
    weight_storage = WeightStorage()
    options: tuple[str, ...] = ()
    """Those arguments of `fxmend.lower` that are for this backend alone."""
    schema: str | None = None
    """What its compiler hands to flatc, as a path within ExecuTorch."""
    dumps_tensors = False
    """Whether it can compile a delegate that gives its tensors to ETDump."""
    alignment = 128
    """Of the segments of a `.pte`, in bytes."""
    extra = "executorch"
    """The extra of fxmend that installs it."""

    def require_toolchain(self) -> None:
        """Raise what can be known to be missing before any work is done."""
        require_executorch(self.extra)

    def misfits(self, specs: list[Any], target: Target) -> list[tuple[str, str]]:
        """Where a user's compiler specs and the target disagree, each with its way out."""
        return []

    def prepare(self, draft: Draft) -> None:
        """Mark the repaired and quantized draft as `lower` needs it."""
        for node in state_of(draft).values():
            readers = [user for user in node.users if user.target is not aten.copy_.default]
            if [reader.target for reader in readers] == [aten.index_copy.default]:
                Mark.IN_PLACE.set(readers[0], "index_copy takes no negative index")

    def with_state_inside(self, draft: Draft) -> tuple[Draft, tuple[str, ...]]:
        """The buffers that its delegate can keep, and the draft that they then need."""
        return draft, ()

    def lifts(self, target: Target) -> tuple[Mark, ...]:
        """The marks by which its quantizer gives a node more bits, cheapest first."""
        return (Mark.FLOAT,)

    def needs_pt2e(self, draft: Draft, target: Target) -> bool:
        return True

    def quantize_further(self, draft: Draft, target: Target, keep: Keep) -> None:
        """Quantize what its PT2E quantizer leaves."""

    def with_codes(self, draft: Draft, ends: Ends) -> Draft:
        """The draft that `lower` needs for a program that takes and gives codes."""
        return ends.without_conversions(draft)

    def partitioners(self, target: Target) -> list[Any]:
        return []

    def own_partitioners(self, target: Target) -> list[Any]:
        return list(map(honouring_pins, self.partitioners(target)))

    def quantizer(self, target: Target, stock: bool, clips: bool = False) -> Any:
        """`clips` says whether ranges may leave outliers out."""
        raise NotImplementedError

    def edge_passes(self, program: ExportedProgram) -> list[Any]:
        """Give the passes that run on the program's Edge graph before it is partitioned."""
        return []

    def last_passes(self, options: LoweringOptions) -> list[Any]:
        """Those that run just before the program is serialized."""
        return []

    def lower(
        self, programs: Mapping[str, ExportedProgram], target: Target, options: LoweringOptions
    ) -> dict[str, tuple[Any, PassLog]]:
        """Each method as an `EdgeProgramManager`."""
        return {name: self._lower(name, each, target, options) for name, each in programs.items()}

    def _lower(
        self, name: str, program: ExportedProgram, target: Target, options: LoweringOptions
    ) -> tuple[Any, PassLog]:
        from executorch.exir import to_edge_transform_and_lower as to_edge

        if options.toolchain.is_stock:
            return to_edge({name: program}, partitioner=self.partitioners(target)), PassLog()
        passes, partitioners = self.edge_passes(program) or None, self.own_partitioners(target)
        edge = to_edge({name: program}, passes, partitioners, compile_config=unchecked_edge())
        return edge, PassLog()


def backend_of(target: Target) -> Backend:
    return importlib.import_module(f"{__package__}.{target.backend}").BACKEND
