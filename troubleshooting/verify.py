"""Hold a `.pte` that was made elsewhere against the model."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fxmend.diagnostics import Effect, Finding, InputError, Report, Status, Target
from fxmend.diagnostics.report import Assumption, Layer, Placement, Verification, joined
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.lowering.methods.buckets import Buckets, BucketSession, peers_of
from fxmend.lowering.methods.state import State
from fxmend.lowering.recovery import findings
from fxmend.lowering.report.shipping import with_needs
from fxmend.lowering.report.verification import combined, excuse_notes, verification_of
from fxmend.lowering.scenarios.samples import Origin, Samples, answers, executed, scenarios
from fxmend.lowering.stages.prepare import declaration_of
from fxmend.lowering.stages.settings import Settings
from fxmend.lowering.verification.policy import Limits
from fxmend.lowering.verification.verdict import Readings, Verdict
from fxmend.lowering.verification.verifier import Verifier
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.findings import outline
from fxmend.passes.graph.capture import Model
from fxmend.passes.graph.evaluate import is_random
from fxmend.passes.graph.floats import computed_types
from fxmend.passes.graph.qdq import is_quantized
from fxmend.runtime.by_name import to_program_order
from fxmend.runtime.codes import to_codes
from fxmend.runtime.pte.contents import Method, ProgramFile
from fxmend.runtime.session import Session, check_fit
from fxmend.troubleshooting.layers.trace import Tracer
from fxmend.troubleshooting.matching import inputs_of, matched

_WAY_OUT = (
    "`fxmend lower` makes a program that is checked, and fixed where it fails. If this one is"
    " quantized, give its target, whose limits then hold."
)
_ASK_WHERE = " With layers=True or --layers, the report names the layer that departs."
_SHARE_IT = "Use `fxmend lower`, or MemoryPlanningPass(share_mutable_buffers=True)."


def target_of(file: ProgramFile) -> Target:
    """The backend and chip that a program names. It is taken to be a float program."""
    delegates = [delegate for method in file.methods for delegate in method.delegates]
    first = max(delegates, key=lambda delegate: delegate.soc is not None, default=None)
    if first is None:
        return Target.parse("portable")
    backend = first.backend.removesuffix("Backend").lower()
    return Target.parse(":".join(filter(None, (backend, first.soc))))


def verify_program(
    given: Mapping[str, Model],
    buffer: bytes,
    file: ProgramFile,
    settings: Settings,
    has_dynamic_shapes: bool,
) -> Report:
    models, buckets = matched(given, file, has_dynamic_shapes)
    attempt = Attempt(
        settings.target,
        device=settings.device,
        tolerance=settings.tolerance,
        timeout=settings.timeout,
        names={name: model.names for name, model in models.items()},
    )
    if why_not := attempt.executor.why_not:
        raise InputError(f"The program cannot be executed: {why_not}.")
    state, in_file = State(models, peers_of(buckets)), {each.name: each for each in file.methods}
    smallest = {each.names[each.sizes[0]]: each for each in buckets}
    reports = {}
    for name in models:
        given_check = state, buffer, in_file[name], replace(attempt, method=name), settings
        reports[name] = _Check(*given_check, in_float32=False).report(smallest.get(name))
        # A program may compute a model of half precision in float32, as those of `lower` do.
        if not reports[name].ok and state.drafts[name].analysis(computed_types):
            again = _Check(*given_check, in_float32=True).report(smallest.get(name))
            reports[name] = again if again.ok else reports[name]
    if buffer_name := state.unshared_in(file):
        failure = Failure(
            "lower", "mismatch", f"the methods share {buffer_name}, and the program's do not"
        )
        found = (findings.met(None, failure, status=Status.FOUND, help=_SHARE_IT),)
        first, report = next(iter(reports.items()))
        reports[first] = report.model_copy(update={"findings": (*report.findings, *found)})
    parts = {name: report.verification for name, report in reports.items() if report.verification}
    update = {"verification": combined(parts, buckets), "placement": Placement(**file.calls)}
    return with_needs(joined(reports).model_copy(update=update), file, settings.app_qnn)


class _Check:
    """One method of the program against its model, over the same domain as in `lower`."""

    def __init__(
        self,
        state: State,
        buffer: bytes,
        method: Method,
        attempt: Attempt,
        settings: Settings,
        in_float32: bool,
    ) -> None:
        self.state, self.buffer, self.attempt, self.settings = state, buffer, attempt, settings
        self.name, self.draft = method.name, (draft := state.drafts[method.name])
        if any(map(is_random, draft.operations)):
            raise InputError(
                "The model draws random numbers. Call model.eval(), or pass them as inputs."
            )
        for inputs in draft.model.validation:
            check_fit(to_codes(to_program_order(inputs, draft.model.names, method), method), method)
        if attempt.target.quantized and not draft.analysis(is_quantized):
            limits = Limits.of_quantizing(attempt.target, attempt.tolerance)
        else:
            limits = Limits.of(draft, attempt.target, attempt.tolerance)
        largest = [value.shape for value in inputs_of(method, draft.model)]
        declaration = replace(declaration_of(state, attempt, False, in_float32), largest=largest)
        limits = replace(limits, metric=settings.metric)
        self.verifier = Verifier(draft, declaration.model, declaration.scenarios(), limits)
        # A runner takes each input at one size.
        skipped = (Origin.STREAM, Origin.SIZES) if attempt.device else (Origin.STREAM,)
        self.samples = [s for s in self.verifier.samples if s.origin not in skipped]

    def report(self, buckets: Buckets | None) -> Report:
        verifier, settings = self.verifier, self.settings
        assumptions, notes = list(verifier.declared.coverage.assumptions), list(verifier.notes)
        readings: Readings = {}
        try:
            readings = verifier.read(self.samples, self._answers())
            verdict = self._with_later_calls(readings, buckets)
        except Failure as crash:
            verdict = Verdict(failure=crash)
        else:
            assumptions += self._probed()
        layers = []
        if settings.layers and readings:
            before, samples = self.state.before[self.name], _up_to_the_fault(verifier, readings)
            tracer = Tracer(self.draft, self.attempt, settings.pipeline, before, samples)
            trace = tracer.trace(self.buffer, bool(verdict.failure))
            layers, notes = trace.layers, [*notes, trace.note]
        found = [self._finding(verdict.failure, layers)] if verdict.failure else []
        executor = self.attempt.executor
        where = executor.description, {self.name: executor.milliseconds(self.buffer, self.name)}
        checked = verification_of(verifier, verdict, verdict.outputs, self.samples, *where)
        if found and found[0].effect is Effect.CRASH:
            checked = Verification(executed=False, how=f"not executed: {verdict.failure}")
        return Report(
            command="verify",
            target=self.attempt.target,
            findings=tuple(found),
            notes=(*self.draft.model.notes, *notes, *excuse_notes(verdict)),
            layers=tuple(layers),
            verification=checked,
            assumptions=tuple(assumptions),
            graph=outline(self.draft),
        )

    def _answers(self) -> Iterable[list[Any]]:
        if self.attempt.device and not self.state.before[self.name]:
            return self.attempt.execute(self.buffer, self.draft, self.samples)
        return executed(self._open(), self.samples, self.name)

    def _open(self) -> Session:
        return self.state.primed(self.name, self.attempt.open(self.buffer, self.draft))

    def _with_later_calls(self, readings: Readings, buckets: Buckets | None) -> Verdict:
        verifier = self.verifier
        if (verdict := verifier.verdict(readings)).failure:
            return verdict
        late = self.state.from_the_start(self.name, verifier.long_runs)
        given = self.attempt.execute_long_runs(self.buffer, self.draft, late)
        readings = {**readings, **verifier.read(verifier.long_runs, given)}
        if buckets and (padded := buckets.padded_verifier(verifier)):
            session = BucketSession(self._open(), {buckets.method: buckets})
            given = answers(session, padded.samples, buckets.method)
            readings = {**readings, **padded.read(padded.samples, given)}
        return verifier.verdict(readings)

    def _probed(self) -> list[Assumption]:
        if self.state.before[self.name]:
            return []
        execute = functools.partial(self.attempt.execute, self.buffer, self.draft)
        return [p.assumption for p in self.verifier.failed_probes(execute) if p.assumption]

    def _finding(self, failure: Failure, layers: Sequence[Layer]) -> Finding:
        first = next((layer.node for layer in layers if layer.departs), None)
        node = next((node for node in self.draft.operations if node.name == first), None)
        may_ask = failure.is_wrong_result and not self.settings.layers
        way_out = _WAY_OUT + _ASK_WHERE if may_ask else _WAY_OUT
        return findings.met(node, failure, status=Status.FOUND, help=way_out)


def _up_to_the_fault(verifier: Verifier, readings: Readings) -> Samples:
    """The first sample that fails or else the worst, after those that set its state."""
    failing = (s for s, reading in readings.items() if verifier.verdict({s: reading}).failure)
    sample = next(failing, None) or min(readings, key=lambda each: readings[each].db)
    scenario = next(s for s in scenarios(list(readings), verifier.with_state) if sample in s)
    return scenario[: scenario.index(sample) + 1]
