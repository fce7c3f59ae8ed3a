"""Get at the tensors inside a program, or inside a debug build where a delegate hides them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from fxmend.diagnostics.report import Layer
from fxmend.lowering.backends.backend import LoweringOptions, backend_of
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.lowering.scenarios.samples import Samples
from fxmend.lowering.stages.repair import reopened
from fxmend.lowering.toolchain.resolve import resolve_toolchain
from fxmend.lowering.worker.client import submit
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.pipeline import Pipeline
from fxmend.passes.checking.toolchain import STOCK
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import Runner, constants
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.qdq import is_qdq, is_quantized
from fxmend.passes.graph.tensors import is_float, tensors_in
from fxmend.runtime.compare import ratios
from fxmend.runtime.pte.reader import read_pte
from fxmend.runtime.session import Calls
from fxmend.troubleshooting.layers.alignment import aligned, values_of_call
from fxmend.troubleshooting.layers.dump import Dump, Inside

_OPEN_BACKENDS = {"XnnpackBackend"}
# A debug build stands for a wrong program only if it is so much nearer to it than the model is.
_NEARER_DB = 6.0
_SPARE_BYTES, _SPARE_TIMES = 2**24, 8
_NO_DEBUG_BUILD = (
    "The layers were not compared. The delegate hides its tensors, and no lowering of this model"
    " here is wrong as the program is, so it may be of another model or other weights."
)
_DUMP_THEM = " Compile it with dump_intermediate_outputs=True, and its own tensors are read."


@dataclass(frozen=True)
class Trace:
    layers: list[Layer]
    note: str


@dataclass(frozen=True)
class Tracer:
    """`samples` are called in order, after other methods' calls `before`. The last is traced."""

    draft: Draft
    attempt: Attempt
    pipeline: Pipeline
    before: Calls
    samples: Samples

    def trace(self, buffer: bytes, is_wrong: bool) -> Trace:
        try:
            return self._trace(buffer, is_wrong)
        except Failure as failure:
            return Trace([], f"The layers were not compared, since reading them fails: {failure}.")

    def _trace(self, buffer: bytes, is_wrong: bool) -> Trace:
        runner = Runner(self.draft)
        for sample in self.samples[:-1]:
            runner(sample.inputs)
        given = runner.state | dict(zip(self.draft.inputs, self.samples[-1].inputs, strict=True))
        model, on = values_of_call(self.draft, given), self.samples[-1].name
        room = _SPARE_BYTES + _SPARE_TIMES * sum(
            tensor.nbytes for node in _varying(self.draft) for tensor in tensors_in(model[node])
        )
        numbers = self.attempt.target.numbers
        hidden = set(read_pte(buffer).backends) - _OPEN_BACKENDS
        if not hidden or self._dumps:
            inside = self._dump(buffer, self.before, room)
            if not hidden or inside.is_named:
                note = f"The layers are the program's own, on {on}."
                return Trace(aligned(self.draft, model, inside, numbers), note)
        with contextlib.closing(self.attempt.open(buffer, self.draft)) as session:
            *_, results = (session.call(*call) for call in self._calls(self.before))
        enough = min(ratios(runner(self.samples[-1].inputs), results)) + _NEARER_DB
        for maker, inside in self._debug_builds(room, stock_first=is_wrong):
            if not is_wrong or min(ratios(results, inside.results)) >= enough:
                note = (
                    f"The delegate hides its tensors, so the layers are those of a debug build,"
                    f" on {on}: the model as {maker} lowers it."
                )
                return Trace(aligned(self.draft, model, inside, numbers), note)
        return Trace([], _NO_DEBUG_BUILD + _DUMP_THEM * self._dumps)

    @property
    def _dumps(self) -> bool:
        return backend_of(self.attempt.target).dumps_tensors

    def _calls(self, before: Calls) -> Calls:
        return [*before, *((self.attempt.method, sample.inputs) for sample in self.samples)]

    def _dump(self, buffer: bytes, before: Calls, room: int) -> Inside:
        calls = self._calls(before)
        job = Dump(buffer, calls, room, self.attempt.names)
        return submit(job, self.attempt.seconds(self.draft) * len(calls))

    def _debug_builds(self, room: int, stock_first: bool) -> Iterator[tuple[str, Inside]]:
        for stock in (stock_first, not stock_first):
            with contextlib.suppress(Failure):
                yield "unmodified ExecuTorch" if stock else "fxmend", self._debug_build(stock, room)

    def _debug_build(self, stock: bool, room: int) -> Inside:
        target = self.attempt.target
        toolchain = STOCK if stock else resolve_toolchain(target, self.pipeline.passes)
        options = LoweringOptions(toolchain, dumps_tensors=self._dumps)
        attempt = dataclasses.replace(self.attempt, options=options)
        draft = open_draft(
            dataclasses.replace(self.draft.model, calibration=self.draft.model.given)
        )
        if not stock:
            pipeline = dataclasses.replace(self.pipeline, toolchain=toolchain)
            pipeline.run(draft := reopened(draft), pipeline.engine(target))
        if target.quantized and not draft.analysis(is_quantized):
            draft = attempt.quantize(draft)
        if not stock:
            backend_of(target).prepare(draft)
        added = 0 if self._dumps else _give_every_tensor(draft)
        buffer = attempt.lower(draft, []).compiled.buffer
        if self._dumps:
            return self._dump(buffer, (), room)
        results = attempt.execute(buffer, draft, self.samples)[-1]
        own, inner = results[: len(results) - added], results[len(results) - added :]
        return Inside([*inner, *filter(torch.is_floating_point, tensors_in(own))], own)


def _varying(draft: Draft) -> list[Node]:
    return [node for node in draft.operations if node not in draft.analysis(constants)]


def _give_every_tensor(draft: Draft) -> int:
    """Make each float tensor an output too, and return how many are new."""
    outputs: Any = draft.output.args[0]
    floats = (node for node in _varying(draft) if is_float(node) and not is_qdq(node))
    inner = [node for node in floats if node.users and node not in outputs]
    draft.output.args = ((*outputs, *inner),)
    draft.output_specs += [
        OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in inner
    ]
    draft.edits += 1
    return len(inner)
