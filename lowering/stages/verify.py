"""Compare a compiled program with the model, and say what the next candidate must change."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from fxmend.lowering.scenarios.declared import Scenarios
from fxmend.lowering.scenarios.samples import Origin, Sample, Samples
from fxmend.lowering.stages.candidate import Candidate
from fxmend.lowering.stages.compile import compile_candidate
from fxmend.lowering.verification.verdict import Verdict
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.rules.float32.accumulators import accumulators

_LATE_SAMPLES = 8
# No program passes whose q/dq graph lies so far below the floor.
_HOPELESS_DB = -6


def compile_and_verify(candidate: Candidate, also: Samples = ()) -> Candidate:
    """Compile and verify. The program is also held against its draft on the samples `also`."""
    of_graph = candidate.mix.verdict if candidate.mix else Verdict()
    if of_graph.margin < _HOPELESS_DB:
        # So lossy a graph amplifies the backend's rounding too, which would look like a miscompile.
        tried = verify(compile_candidate(candidate, (), "precision", "mismatch"))
        if not tried.is_right:
            return tried
    if candidate.method.quantizes or candidate.method.settings.metric:
        # The draft's limits are not the model's, so rounding matters only if the model's fail.
        verified = verify(compile_candidate(candidate, also, "precision"))
        result = verified.build.result
        # No fix of the backend's work helps a q/dq graph that fails by itself.
        if verified.verdict.failure and result and result.verdict.failure and not of_graph.failure:
            verified = verify(compile_candidate(verified, also))
    else:
        verified = verify(compile_candidate(candidate, also))
    candidate.method.clock.note_score(min((o.db for o in verified.verdict.outputs), default=None))
    return verified


def verify(candidate: Candidate) -> Candidate:
    """Judge the answers that the build gave, and then execute the long runs and the probes."""
    verifier, result, method = candidate.verifier, candidate.build.result, candidate.method
    if not verifier:
        return candidate
    executed = verifier.read(candidate.build.samples, result.answers if result else [])
    candidate = replace(candidate, readings=candidate.simulated).judged(executed)
    if not (result and candidate.build.samples):
        return candidate
    attempt, buffer = method.attempt, result.compiled.buffer
    own = [s for s in verifier.long_runs if all(name == method.name for name, _ in s.lead)]
    if own and not candidate.verdict.failure:
        method.clock.say("executing later calls", stage=0.85)
        candidate = with_long_runs(candidate, buffer, own)
    failed = verifier.failed_probes(functools.partial(attempt.execute, buffer, result.draft))
    return replace(candidate, failed_probes=tuple(failed))


def with_long_runs(candidate: Candidate, buffer: bytes, samples: Samples) -> Candidate:
    assert candidate.verifier
    try:
        given = candidate.method.attempt.execute_long_runs(buffer, candidate.lowered, samples)
    except Failure as crash:
        why = "the program fails only late in a stream"
        return replace(candidate, verdict=replace(candidate.verdict, failure=crash), why_lost=why)
    return candidate.judged(candidate.verifier.read(samples, given))


def failed_checks(verified: Candidate) -> list[Sample]:
    """List the calls that the program fails on, and that the recovery loop has not yet seen."""
    found = [probe for probe in verified.failed_probes if probe.typical]
    if verified.verifier and _fails_only_late(verified):
        late = verified.verifier.long_runs
        chosen = late[:: -math.ceil(len(late) / _LATE_SAMPLES)][::-1]
        found += [
            Sample(sample.inputs, sample.name, Origin.STREAM, typical=False, fresh=not place)
            for place, sample in enumerate(chosen)
        ]
    return found


def with_exact_state(verified: Candidate) -> Scenarios | None:
    """Give scenarios that keep all accumulating state in float32, if a long stream has failed."""
    if not (verified.verifier and _fails_only_late(verified)):
        return None
    declared = verified.verifier.declared
    memory = dict.fromkeys(verified.method.original.analysis(accumulators), math.inf)
    if memory.items() <= declared.domain.memory.items():
        return None
    return replace(declared, domain=replace(declared.domain, memory=memory))


def _fails_only_late(verified: Candidate) -> bool:
    assert verified.verifier
    early = {s: r for s, r in verified.readings.items() if s not in verified.verifier.long_runs}
    has_failed = verified.build.result and verified.verdict.failure and verified.verifier.long_runs
    return bool(has_failed) and not verified.verifier.verdict(early).failure
