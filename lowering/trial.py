"""One attempt at a draft on the real toolchain. Each returns its result, or raises a `Failure`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fxmend.diagnostics import Target
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.report import OutputError
from fxmend.lowering import wire
from fxmend.lowering.backends import LoweringOptions
from fxmend.lowering.failure import Failure
from fxmend.lowering.jobs import Compile, Compiled, Execute, Quantize
from fxmend.lowering.quantize import quantize
from fxmend.lowering.verify import QUANTIZED_DB, Reference
from fxmend.lowering.worker.client import submit
from fxmend.partition.costs import multiply_adds
from fxmend.partition.survey import Survey
from fxmend.passes.draft import Draft
from fxmend.passes.evaluate import Runner
from fxmend.passes.functional import as_given, open_draft
from fxmend.passes.tensors import bytes_of
from fxmend.runtime.compare import ratios

Calls = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Lowering:
    """A method that lowered. `outputs` is empty where it was not executed."""

    packed: bytes
    compiled: Compiled
    survey: Survey
    outputs: list[OutputError]


@dataclass(frozen=True)
class Trial:
    target: Target
    options: LoweringOptions = field(default_factory=LoweringOptions)
    tolerance: float | None = None
    quantizer: Any = None
    timeout: float | None = None
    method: str = "forward"

    def lower(self, draft: Draft, calls: Calls) -> Lowering:
        """Compile the draft, execute it on `calls` if there are any, and compare."""
        packed = self._pack(draft, "lower")
        job = Compile({self.method: packed}, self.target, self.options)
        compiled = submit(job, self.seconds(draft))
        outputs = self.verify(compiled.buffer, draft, calls) if calls else []
        return Lowering(packed, compiled, compiled.surveys[self.method], outputs)

    def verify(self, buffer: bytes, draft: Draft, calls: Calls) -> list[OutputError]:
        outputs = submit(Execute(buffer, self.method, calls), self.seconds(draft))
        return Reference(draft, calls, self.target, self.tolerance).judge(outputs)

    def quantize(self, draft: Draft) -> Draft:
        """The draft's q/dq graph, calibrated on its subject's samples."""
        packed, samples = self._pack(draft, "quantize"), draft.subject.samples
        if self.quantizer is None:
            job = Quantize(packed, self.target, samples, self.options.stock)
            program = wire.unpack(submit(job, self.seconds(draft) * len(samples)))
        else:
            try:
                # The user's quantizer may not pickle, and its imports are already made here.
                program = quantize(wire.unpack(packed), self.quantizer, samples)
            except Exception as error:
                raise Failure("quantize", "exception", summarize(error)) from error
        return open_draft(dataclasses.replace(draft.subject, program=program, from_module=False))

    def quantize_faithfully(self, draft: Draft, calls: Calls) -> Draft:
        """`quantize`, failing where the q/dq graph is far from the float one on its own samples."""
        quantized = self.quantize(draft)
        sample = draft.subject.samples[0]
        want = Runner(draft)(sample)
        try:
            got = Runner(quantized)(sample)
        except Exception as error:
            raise Failure("quantize", "exception", summarize(error)) from error
        for expected, actual in zip(want, got, strict=True):
            # A mask's infinities cannot be quantized, and an index may flip on a tie.
            if isinstance(expected, Tensor) and expected.is_floating_point():
                kept = expected.abs() < 6e4
                (db,) = ratios([expected[kept]], [actual[kept]])
                if db < QUANTIZED_DB[1]:
                    message = f"quantization alone takes the result to {db:.1f} dB"
                    raise Failure("quantize", "precision", message, db=db)
        return quantized

    def seconds(self, draft: Draft) -> float:
        """When to call it a hang: some ten times what the slowest step takes on one core."""
        if self.timeout is not None:
            return self.timeout
        work = (
            sum(map(multiply_adds, draft.calls)) / 2e6 + sum(map(bytes_of, draft.graph.nodes)) / 1e6
        )
        return 90 + len(draft.graph.nodes) / 2 + work

    def _pack(self, draft: Draft, stage: Any) -> bytes:
        try:
            untouched = self.options.stock and not draft.changed
            return wire.dump(as_given(draft)) if untouched else wire.pack(draft)
        except Exception as error:
            raise Failure(stage, "exception", f"cannot be saved: {summarize(error)}") from error
