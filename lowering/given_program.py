"""Hold a `.pte` that was made elsewhere against the model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from fxmend.diagnostics import Effect, InputError, Report, Status, Target
from fxmend.diagnostics.report import Placement, Verification, joined
from fxmend.lowering.attempt import Attempt
from fxmend.lowering.failure import Failure
from fxmend.lowering.layers.trace import Tracer
from fxmend.lowering.recovery import findings
from fxmend.lowering.settings import Settings
from fxmend.lowering.shipping import with_needs
from fxmend.lowering.state import State
from fxmend.lowering.verification.samples import Samples, each_answer, scenarios
from fxmend.lowering.verification.summary import combined, verification_of
from fxmend.lowering.verification.unseen import integer_probes, padded_inputs
from fxmend.lowering.verification.verdict import Limits, Readings, Verdict
from fxmend.lowering.verification.verifier import Verifier
from fxmend.passes.checking.findings import outline
from fxmend.passes.graph.capture import Model
from fxmend.passes.graph.evaluate import is_random
from fxmend.passes.graph.qdq import is_quantized
from fxmend.runtime.by_name import to_program_order
from fxmend.runtime.codes import to_codes
from fxmend.runtime.pte.contents import Method, ProgramFile
from fxmend.runtime.session import check_fit

_WAY_OUT = (
    "`fxmend lower` makes a program that is checked, and mended where it fails. If this one is"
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
    models: Mapping[str, Model], buffer: bytes, file: ProgramFile, settings: Settings
) -> Report:
    attempt = Attempt(
        settings.target,
        device=settings.device,
        tolerance=settings.tolerance,
        timeout=settings.timeout,
    )
    in_file = {method.name: method for method in file.methods}
    if list(models) == ["forward"] and len(in_file) == 1:
        models = dict.fromkeys(in_file, models["forward"])
    if missing := [name for name in models if name not in in_file]:
        raise InputError(f"The program has no method {missing[0]!r}. It has {', '.join(in_file)}.")
    attempt = dataclasses.replace(attempt, names={name: m.names for name, m in models.items()})
    state = State(models)
    reports = {
        name: _verify(
            state, buffer, in_file[name], dataclasses.replace(attempt, method=name), settings
        )
        for name in models
    }
    if name := state.unshared_in(file):
        failure = Failure(
            "lower", "mismatch", f"the methods share {name}, and the program's do not"
        )
        found = (findings.met(None, failure, status=Status.FOUND, help=_SHARE_IT),)
        first, report = next(iter(reports.items()))
        reports[first] = report.model_copy(update={"findings": (*report.findings, *found)})
    parts = {name: report.verification for name, report in reports.items() if report.verification}
    update = {"verification": combined(parts), "placement": Placement(**file.calls)}
    return with_needs(joined(reports).model_copy(update=update), file, settings.app_qnn)


def _verify(
    state: State, buffer: bytes, method: Method, attempt: Attempt, settings: Settings
) -> Report:
    draft, target = state.drafts[method.name], attempt.target
    executor = attempt.executor
    if executor.why_not:
        raise InputError(f"The program cannot be executed: {executor.why_not}.")
    if any(map(is_random, draft.operations)):
        raise InputError(
            "The model draws random numbers. Call model.eval(), or pass them as inputs."
        )
    for inputs in draft.model.validation:
        check_fit(to_codes(to_program_order(inputs, draft.model.names, method), method), method)
    draft.model = dataclasses.replace(draft.model, padded=padded_inputs(draft))
    is_lossy = target.quantized and not draft.analysis(is_quantized)
    limits = (
        Limits.of_quantizing(target, attempt.tolerance)
        if is_lossy
        else Limits.of(draft, target, attempt.tolerance)
    )
    verifier = Verifier(
        draft, dataclasses.replace(limits, metric=settings.metric), calibrates=False
    )
    samples = [sample for sample in verifier.samples if not sample.probes]
    assumptions = []
    readings: Readings = {}
    try:
        session = state.primed(method.name, attempt.open(buffer, draft))
        readings = verifier.read(samples, each_answer(session, samples, method.name))
        verdict = verifier.verdict(readings)
    except Failure as crash:
        verdict = Verdict(failure=crash)
    else:
        padded = [dataclasses.replace(s, fresh=True) for s in verifier.samples if s.probes]
        probes = [*padded, *integer_probes(draft, large=not target.quantized)]
        probes *= not state.before[method.name]
        assumptions = list(
            verifier.failed(probes, functools.partial(attempt.execute, buffer, draft))
        )
    found, layers, notes = [], [], list(verifier.notes)
    if settings.layers and readings:
        tracer = Tracer(
            draft,
            attempt,
            settings.pipeline,
            state.before[method.name],
            _up_to_the_fault(verifier, readings),
        )
        trace = tracer.trace(buffer, bool(verdict.failure))
        layers, notes = trace.layers, [*notes, trace.note]
    if failure := verdict.failure:
        first = next((layer.node for layer in layers if layer.departs), None)
        node = next((node for node in draft.operations if node.name == first), None)
        way_out = _WAY_OUT + _ASK_WHERE * (failure.is_wrong_result and not settings.layers)
        found.append(findings.met(node, failure, status=Status.FOUND, help=way_out))
    where = executor.description, {method.name: executor.milliseconds(buffer, method.name)}
    checked = verification_of(verifier, verdict, verdict.outputs, samples, *where)
    if failure and found[0].effect is Effect.CRASH:
        checked = Verification(executed=False, how=f"not executed: {failure}")
    return Report(
        command="verify",
        target=target,
        findings=tuple(found),
        notes=(*notes, *verdict.notes),
        layers=tuple(layers),
        verification=checked,
        assumptions=tuple(assumptions),
        graph=outline(draft),
    )


def _up_to_the_fault(verifier: Verifier, readings: Readings) -> Samples:
    """The first sample that fails or else the worst, after those that set its state."""
    failing = (s for s, reading in readings.items() if verifier.verdict({s: reading}).failure)
    sample = next(failing, None) or min(readings, key=lambda each: readings[each].db)
    scenario = next(s for s in scenarios(list(readings), verifier.with_state) if sample in s)
    return scenario[: scenario.index(sample) + 1]
