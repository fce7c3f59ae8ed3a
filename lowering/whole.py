"""One file of methods that each lowered alone, checked again as it now is."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from fxmend.diagnostics import Status
from fxmend.lowering.buckets import Buckets, BucketSession
from fxmend.lowering.failure import Failure
from fxmend.lowering.jobs import Compile
from fxmend.lowering.method import MethodLowering
from fxmend.lowering.quantization.ends import Ends
from fxmend.lowering.recovery import findings
from fxmend.lowering.settings import Settings
from fxmend.lowering.state import State
from fxmend.lowering.verification.samples import Answers, Samples, answers
from fxmend.lowering.verification.verifier import Verifier
from fxmend.lowering.worker import wire
from fxmend.lowering.worker.client import retried, submit
from fxmend.passes.graph.functional import open_draft
from fxmend.runtime.pte.reader import read_pte

_PADDED_SAMPLES = 4
_PADDING_SHOWS = (
    "The padding changes the answers. Pad a mask with the value that hides a place, or leave"
    " padding out and give a bucket for each size."
)


class Whole:
    """`executable` is `buffer`, or its twin where the emulator cannot load that."""

    def __init__(
        self, methods: Mapping[str, MethodLowering], state: State, settings: Settings
    ) -> None:
        self.methods, self.state, self.settings = methods, state, settings
        self.results = {name: m.built.result for name, m in methods.items() if m.built.result}
        self.ends = {name: self._ends_of(name) for name in methods if settings.quantized_io}
        first = next(iter(self.results.values()))
        options = dataclasses.replace(
            first.options, ends=self.ends, constant_methods=settings.constant_methods
        )
        is_done = len(methods) == 1 and options == first.options
        packed = {name: self._packed(name) for name in methods}
        buffers = {name: state.as_saved(name) for name in methods}
        self.compilation = Compile(packed, settings.target, options, buffers=buffers)
        self.buffer = self.executable = first.compiled.buffer if is_done else self._compiled()
        if not is_done:
            self._check()
        if settings.share_weights and len(methods) > 1:
            options = dataclasses.replace(options, share_weights=True)
            self.compilation = dataclasses.replace(self.compilation, options=options)
            self.buffer = self._compiled()

    def check_padding(self, buckets: Mapping[str, Buckets]) -> None:
        """Hold the padded calls against the model on inputs as they were."""
        for name, each in buckets.items():
            method, model = self.methods[each.names[each.sizes[0]]], each.draft.model
            between = [x for x in model.given if each.pick(x) not in (None, each.size_of(x))]
            calls = (*between[:_PADDED_SAMPLES], *each.least_filled)
            if not (calls and method.verifier and method.built.samples):
                continue
            model = dataclasses.replace(model, inputs=calls[0], calibration=(), validation=calls)
            draft = open_draft(dataclasses.replace(model, shared=method.original.model.shared))
            verifier = Verifier(draft, method.verifier.limits, calibrates=False)
            given = retried(
                functools.partial(self._answers, method, verifier.samples, name, buckets)
            )
            if failure := verifier.verdict(verifier.read(verifier.samples, given)).failure:
                fields = {"status": Status.NOT_REPAIRED, "help": _PADDING_SHOWS}
                method.add_finding(findings.met(None, failure, **fields))

    def _ends_of(self, name: str) -> Ends:
        on_cpu = {op.node for op in self.results[name].survey.cpu_operators}
        return Ends.of(self.methods[name].built.draft, on_cpu)

    def _packed(self, name: str) -> wire.Packed:
        if name not in self.ends:
            return self.results[name].packed
        method = self.methods[name]
        draft = method.backend.with_codes(method.built.draft, self.ends[name])
        return wire.pack(draft, method.attempt.shelf)

    def _compiled(self) -> bytes:
        methods = self.methods.values()
        next(iter(methods)).clock.say("lowering the whole program")
        return submit(
            self.compilation, sum(m.attempt.seconds(m.built.draft) for m in methods)
        ).buffer

    def _check(self) -> None:
        if name := self.state.unshared_in(read_pte(self.buffer)):
            raise Failure("lower", "mismatch", f"the memory plan gives each its own {name}")
        for name, method in self.methods.items():
            if samples := method.built.samples:
                method.clock.say(f"executing {name} in the whole program")
                method.judge(retried(functools.partial(self._answers, method, samples, name, {})))

    def _answers(
        self, method: MethodLowering, samples: Samples, name: str, buckets: Mapping[str, Buckets]
    ) -> Answers:
        session = method.attempt.open(self.executable, method.built.draft)
        primed = self.state.primed(method.attempt.method, session)
        return answers(BucketSession(primed, buckets), samples, name)
