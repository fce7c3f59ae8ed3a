"""The driver: the stages that each method goes through, and the best candidate so far."""

from __future__ import annotations

import operator
from collections.abc import Mapping

from fxmend.lowering.cache.results import Cache
from fxmend.lowering.lowered import Lowered
from fxmend.lowering.methods.buckets import Buckets, in_buckets, peers_of
from fxmend.lowering.methods.state import State
from fxmend.lowering.scenarios.declared import Scenarios
from fxmend.lowering.stages import quantize
from fxmend.lowering.stages.candidate import Candidate, MethodTask
from fxmend.lowering.stages.deliver import Delivery, deliver
from fxmend.lowering.stages.hand_out import hand_out
from fxmend.lowering.stages.prepare import prepare
from fxmend.lowering.stages.repair import repair
from fxmend.lowering.stages.settings import Settings
from fxmend.lowering.stages.stale_ranges import calibrate_or_replay
from fxmend.lowering.stages.verify import compile_and_verify, failed_checks, with_exact_state
from fxmend.passes.graph.capture import Model

_RANK = operator.attrgetter("rank")


def lower_models(given: Mapping[str, Model], settings: Settings) -> Lowered:
    models, buckets = in_buckets(given, settings.buckets, settings.padding)
    state = State(models, peers_of(buckets.values()))
    return hand_out(_lower_methods, state, buckets, list(given), settings)


def _lower_methods(
    state: State, buckets: Mapping[str, Buckets], settings: Settings, cache: Cache
) -> Delivery:
    methods, chosen = prepare(state, settings.with_toolchain(), cache), {}
    for place, method in enumerate(methods):
        method.clock.begin(method.name, place, len(methods), method.replays)
        chosen[method.name] = best = _lower_method(method)
        with method.clock.running("lowering again, with its state in float32"):
            if (scenarios := with_exact_state(best)) and method.may_try_again:
                chosen[method.name] = max(best, _lower_method(method, scenarios), key=_RANK)
    return deliver(chosen, state, buckets)


def _lower_method(method: MethodTask, scenarios: Scenarios | None = None) -> Candidate:
    candidate = repair(method, scenarios)
    if method.quantizes and not candidate.refusal:
        candidate = quantize.choose_precisions(calibrate_or_replay(candidate))
    if candidate.refusal:
        return candidate
    best = compile_and_verify(candidate)
    with method.clock.running("lowering again, to improve on the first program"):
        for alternative_to in (quantize.without_optional_lifts, quantize.with_precision_to_spare):
            if (other := alternative_to(best)) and method.may_try_again:
                best = max(best, compile_and_verify(other), key=_RANK)
        if (failed := failed_checks(best)) and method.may_try_again:
            best = max(best, compile_and_verify(best, failed), key=_RANK)
    return best
