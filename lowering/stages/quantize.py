"""Calibrate a repaired draft, and choose the precision of each tensor."""

from __future__ import annotations

import functools
from dataclasses import replace

from fxmend.diagnostics.report import Lifted
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.quantization.mixed_precision import Mix, PrecisionSearch, precisions_of
from fxmend.lowering.quantization.reach import why_beyond_reach
from fxmend.lowering.recovery import findings
from fxmend.lowering.recovery.replay import adopt, fixes_of
from fxmend.lowering.recovery.search import Search
from fxmend.lowering.scenarios.samples import Sample
from fxmend.lowering.stages.candidate import Candidate
from fxmend.lowering.stages.compile import check_toolchain
from fxmend.lowering.stages.repair import EXPORT_DIFFERS
from fxmend.lowering.verification.verifier import Verifier
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark

# Where the program loses more than its q/dq graph showed, that graph must gain so much.
_SPARE_DB = 6.0
# A held-out sample that is this much worse than all others has left the calibrated ranges. That
# matters while it is within the second figure of the floor.
_CLIPPED_DB, _MATTERS_DB = 6.0, 15.0
_ONLY_THE_EXAMPLE = "Calibrated on the example inputs alone. Give calibration data."


def calibrate(candidate: Candidate) -> Candidate:
    """Quantize the draft, and fix whatever the quantizer fails on."""
    method, verifier = candidate.method, candidate.verifier
    attempt, target, draft = method.attempt, method.settings.target, candidate.draft
    method.clock.say("quantizing", stage=0.2)
    if not (draft.model.calibration or method.recipe or target.numbers.dynamic):
        candidate = replace(candidate, notes=(*candidate.notes, _ONLY_THE_EXAMPLE))
    if verifier:
        draft.model = verifier.declared.for_calibration(draft.model)
    samples = [Sample(draft.model.samples[0])]
    faithfully = functools.partial(attempt.quantize_faithfully, rounds=False)
    engine = candidate.new_engine()
    search = Search(draft, samples, faithfully, lambda _: 0, Mark.FLOAT, engine, method.clock)
    adopt(search, candidate.recipe_fixes(of_quantizer=True), method.replays)
    outcome = search.run(functools.partial(check_toolchain, attempt, False))
    if not isinstance(outcome, Failure):
        floats, quantized = outcome
    elif outcome.kind == "precision":
        quantized = attempt.quantize(floats := search.fixed_model())
    else:
        met = (*findings.fixed(search.recoveries), findings.unfixed(outcome, search.units))
        return replace(candidate, refusal=outcome, quantizer_findings=met)
    return replace(
        candidate,
        draft=quantized,
        quantizer_findings=tuple(findings.fixed(search.recoveries)),
        quantizer_fixes=fixes_of(search),
        lifter=_lifter(candidate, floats, verifier) if verifier else None,
    )


def choose_precisions(candidate: Candidate) -> Candidate:
    """Give tensors more bits until the q/dq graph keeps the model's answers.

    Held-out samples that it then fails on are taken in, and others are held out in their place.
    """
    if not (lifter := candidate.lifter):
        return candidate
    method, settings = candidate.method, candidate.method.settings
    is_own = settings.quantizer is None
    aims = is_own and not settings.metric
    mix = candidate.mix or lifter.mix((), candidate.draft)
    if is_own and (why := why_beyond_reach(lifter, mix)):
        method.clock.say(f"no search for mixed precision: {why}")
        return _with_mix(candidate, replace(mix, why_not_better=why))
    if is_own and candidate.draft.model.ranges and not method.attempt.ranges:
        mix = lifter.with_best_ranges(mix)
    mix = lifter.improve(mix, aims=aims)
    for split in method.splits[1:]:
        if not (method.declaration and _is_overfitted(mix, lifter.verifier)):
            break
        method.clock.say("quantizing again, with the samples that were held out")
        declared, old = method.declaration.scenarios(split), lifter.verifier
        floats = lifter.floats.fork()
        floats.model = declared.for_calibration(floats.model)
        verifier = Verifier(old.original, old.model, declared, old.limits)
        lifter = replace(lifter, floats=floats, verifier=verifier)
        mix = lifter.improve(lifter.mix(mix.lifts), aims=aims)
    return _with_mix(replace(candidate, lifter=lifter, verifier=lifter.verifier), mix)


def without_optional_lifts(compiled: Candidate) -> Candidate | None:
    """Drop the lifts that the floor does not need, if one made an operator fall back to the CPU."""
    if not (compiled.lifter and compiled.mix):
        return None
    lifts, target = compiled.mix.lifts, compiled.method.settings.target
    optional = {origin for lift in lifts if not lift.is_needed for origin in lift.origins}
    is_refused = target.capabilities.explains_refusals and optional & compiled.on_cpu
    if not optional or (compiled.is_right and not is_refused):
        return None
    plainer = compiled.lifter.mix(tuple(lift for lift in lifts if lift.is_needed))
    return None if plainer.verdict.failure else _with_mix(compiled, plainer)


def with_precision_to_spare(compiled: Candidate) -> Candidate | None:
    """Lift more tensors, for a program that loses more than its q/dq graph showed."""
    lifter, mix = compiled.lifter, compiled.mix
    if not (lifter and mix and compiled.build.result and compiled.verdict.failure):
        return None
    if mix.verdict.failure or (richer := lifter.improve(mix, _SPARE_DB)).lifts == mix.lifts:
        return None
    return _with_mix(compiled, richer)


def _lifter(candidate: Candidate, floats: Draft, verifier: Verifier) -> PrecisionSearch:
    method, settings = candidate.method, candidate.method.settings
    marks: tuple[Mark, ...] = ()
    is_float_right = not verifier.verdict(candidate.simulated).failure
    if settings.mixed_precision and is_float_right and not method.replays:
        own = backend_of(settings.target).lifts(settings.target)
        marks = own if settings.quantizer is None else (Mark.FLOAT,)
    how = settings.target, method.clock, marks, settings.spare_bytes
    return PrecisionSearch(floats, method.attempt.quantize, verifier, *how)


def _is_overfitted(mix: Mix, verifier: Verifier) -> bool:
    if mix.verdict.failure or not mix.held_out:
        return False
    if verifier.verdict({**mix.readings, **mix.held_out}).failure:
        return True
    fitted = min(reading.db for sample, reading in mix.readings.items() if sample.typical)
    # Validation samples set no range, so taking them in would mend no clipping.
    kept_back = (r.db for s, r in mix.held_out.items() if not verifier.original.model.validation)
    matters = verifier.limits.least + _MATTERS_DB
    return min(kept_back, default=fitted) < min(fitted - _CLIPPED_DB, matters)


def _with_mix(candidate: Candidate, mix: Mix) -> Candidate:
    method, why_lost = candidate.method, candidate.why_lost
    if mix.verdict.failure and why_lost != EXPORT_DIFFERS:
        why_lost = f"quantizing loses it, and {mix.why_not_better}"
    precisions, lifted = precisions_of(mix.lifts, method.settings.target), mix.lifted
    if method.recipe:
        given = method.recipe.precisions
        precisions = {**given, **precisions}
        lifted += [
            Lifted(node=n.name, tensor="tensors", precision=given[n.name], source=n.source)
            for n in candidate.report.graph
            if n.name in given
        ]
    return replace(
        candidate,
        draft=mix.draft,
        mix=mix,
        simulated={**mix.readings, **mix.held_out},
        precisions=precisions,
        lifted=tuple(lifted),
        why_lost=why_lost,
    )
