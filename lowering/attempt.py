"""One attempt to quantize or lower a draft. Each gives its result, or raises a `Failure`."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from fxmend.diagnostics import Target
from fxmend.diagnostics.errors import summarize
from fxmend.lowering.backends.backend import LoweringOptions, backend_of
from fxmend.lowering.failure import Failure
from fxmend.lowering.jobs import Compile, Compiled, Quantize
from fxmend.lowering.quantization.pt2e import quantize
from fxmend.lowering.quantization.sensitivity import without_rounding
from fxmend.lowering.verification.comparison import Comparison
from fxmend.lowering.verification.samples import Answers, GraphSession, Samples, answers
from fxmend.lowering.verification.verdict import Limits, Verdict
from fxmend.lowering.worker import wire
from fxmend.lowering.worker.client import retried, submit
from fxmend.partition.costs import multiply_adds
from fxmend.partition.survey import Survey
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import compute
from fxmend.passes.graph.functional import as_given, open_draft
from fxmend.passes.graph.tensors import bytes_of


@dataclass(frozen=True)
class Result:
    """A method that lowered. `answers` is empty where it was not executed."""

    packed: bytes
    compiled: Compiled
    survey: Survey
    answers: Answers
    verdict: Verdict
    """The program against the draft that it was made of."""


@dataclass(frozen=True)
class Attempt:
    target: Target
    options: LoweringOptions = field(default_factory=LoweringOptions)
    tolerance: float | None = None
    quantizer: Any = None
    timeout: float | None = None
    method: str = "forward"

    def lower(self, draft: Draft, samples: Samples, takes_loss: bool = False) -> Result:
        """Compile the draft, execute it on `samples` where that can be done, and compare."""
        packed = self._pack(draft, "lower")
        job = Compile({self.method: packed}, self.target, self.options)
        compiled = submit(job, self.seconds(draft))
        given, verdict = [], Verdict()
        if samples and not backend_of(self.target).executor.why_not:
            given = self.execute(compiled.buffer, draft, samples)
            limits = Limits.of(draft, self.target, self.tolerance)
            limits = dataclasses.replace(limits, fine=limits.fine and not self.options.stock)
            verdict = Comparison(draft, samples, limits, rounding=self.target).judge(given)
        if verdict.failure and not (takes_loss and verdict.failure.kind == "precision"):
            raise verdict.failure
        return Result(packed, compiled, compiled.surveys[self.method], given, verdict)

    def execute(self, buffer: bytes, draft: Draft, samples: Samples) -> Answers:
        executor, seconds = backend_of(self.target).executor, self.seconds(draft)
        return retried(lambda: answers(executor.open(buffer, seconds), samples, self.method))

    def quantize(self, draft: Draft) -> Draft:
        """The draft's q/dq graph, calibrated on its model's samples."""
        packed, samples = self._pack(draft, "quantize"), draft.model.samples
        if self.quantizer is None:
            job = Quantize(packed, self.target, samples, self.options.stock)
            program = wire.unpack(submit(job, self.seconds(draft) * len(samples)))
        else:
            try:
                # The user's quantizer may not pickle, and its imports are already made here.
                program = quantize(wire.unpack(packed), self.quantizer, samples)
            except Exception as error:
                raise Failure("quantize", "exception", summarize(error)) from error
        return open_draft(dataclasses.replace(draft.model, program=program, from_module=False))

    def quantize_faithfully(self, draft: Draft, samples: Samples, rounds: bool = True) -> Draft:
        """`quantize`, failing where the q/dq graph is far from the float one.

        Without `rounds` the activations are left exact, so what fails is no matter of their bits.
        """
        quantized = self.quantize(draft)
        comparison = Comparison(draft, samples, Limits.of(draft, self.target))
        try:
            given = answers(
                GraphSession(quantized, step=compute if rounds else without_rounding), samples
            )
        except Exception as error:
            raise Failure("quantize", "exception", summarize(error)) from error
        if failure := comparison.judge(given, "quantize").failure:
            raise failure
        return quantized

    def seconds(self, draft: Draft) -> float:
        """When to call it a hang: some ten times what the slowest step takes on one core."""
        if self.timeout is not None:
            return self.timeout
        work = (
            sum(map(multiply_adds, draft.operations)) / 2e6
            + sum(map(bytes_of, draft.graph.nodes)) / 1e6
        )
        return 90 + len(draft.graph.nodes) / 2 + work

    def _pack(self, draft: Draft, stage: Any) -> bytes:
        try:
            untouched = self.options.stock and not draft.changed
            return wire.dump(as_given(draft)) if untouched else wire.pack(draft)
        except Exception as error:
            raise Failure(stage, "exception", f"cannot be saved: {summarize(error)}") from error
