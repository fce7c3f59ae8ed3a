"""The driver: the stages that each method goes through, and the best candidate so far."""

from __future__ import annotations

import operator
from collections.abc import Mapping

from fxmend.lowering.lowered import Lowered
from fxmend.lowering.methods.buckets import in_buckets, peers_of
from fxmend.lowering.methods.state import State
from fxmend.lowering.scenarios.declared import Scenarios
from fxmend.lowering.scenarios.samples import Samples
from fxmend.lowering.stages import quantize
from fxmend.lowering.stages.candidate import Candidate, MethodTask
from fxmend.lowering.stages.compile import compile_candidate
from fxmend.lowering.stages.deliver import deliver
from fxmend.lowering.stages.prepare import prepare
from fxmend.lowering.stages.repair import repair
from fxmend.lowering.stages.settings import Settings
from fxmend.lowering.stages.stale_ranges import note_stale_ranges
from fxmend.lowering.stages.verify import failed_checks, verify, with_exact_state
from fxmend.passes.graph.capture import Model

_RANK = operator.attrgetter("rank")


def lower_models(given: Mapping[str, Model], settings: Settings) -> Lowered:
    models, buckets = in_buckets(given, settings.buckets, settings.padding)
    state = State(models, peers_of(buckets.values()))
    methods, chosen = prepare(state, settings.with_toolchain()), {}
    for number, method in enumerate(methods, 1):
        prefix = f"{method.name}, method {number} of {len(methods)}: " if len(methods) > 1 else ""
        with method.clock.within(prefix):
            best = _lower_method(method)
            if scenarios := with_exact_state(best):
                best = max(best, _lower_method(method, scenarios), key=_RANK)
        chosen[method.name] = best
    return deliver(chosen, state, buckets, list(given))


def _lower_method(method: MethodTask, scenarios: Scenarios | None = None) -> Candidate:
    candidate = repair(method, scenarios)
    if method.quantizes and not candidate.refusal:
        candidate = note_stale_ranges(quantize.choose_precisions(quantize.calibrate(candidate)))
    if candidate.refusal:
        return candidate
    best = _compile_and_verify(candidate)
    for alternative_to in (quantize.without_optional_lifts, quantize.with_precision_to_spare):
        if other := alternative_to(best):
            best = max(best, _compile_and_verify(other), key=_RANK)
    if failed := failed_checks(best):
        best = max(best, _compile_and_verify(best, failed), key=_RANK)
    return best


def _compile_and_verify(candidate: Candidate, also: Samples = ()) -> Candidate:
    # Where the draft's limits are not the model's, rounding matters only if the model's fail.
    is_lenient = bool(candidate.method.quantizes or candidate.method.settings.metric)
    verified = verify(compile_candidate(candidate, is_lenient, also))
    result = verified.build.result
    if is_lenient and verified.verdict.failure and result and result.verdict.failure:
        return verify(compile_candidate(verified, False, also))
    return verified
