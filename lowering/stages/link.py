"""Put methods that each lowered alone into one file, and check them again as they now are."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.compiler.attempt import Result
from fxmend.lowering.compiler.jobs import Compile
from fxmend.lowering.methods.buckets import Buckets, BucketSession
from fxmend.lowering.methods.state import State
from fxmend.lowering.quantization.ends import Ends
from fxmend.lowering.scenarios.samples import Answers, Samples, answers
from fxmend.lowering.stages.candidate import Candidate
from fxmend.lowering.stages.verify import with_long_runs
from fxmend.lowering.worker import wire
from fxmend.lowering.worker.client import retried
from fxmend.lowering.worker.failure import Failure
from fxmend.runtime.pte.reader import read_pte

_PADDING_SHOWS = (
    "The padding changes the answers. Pad a mask with the value that hides a place, or leave"
    " padding out and give a bucket for each size"
)


@dataclass(frozen=True)
class LinkedProgram:
    """The file of all methods."""

    methods: Mapping[str, Candidate]
    state: State
    buckets: Mapping[str, Buckets]
    ends: Mapping[str, Ends]
    compilation: Compile
    buffer: bytes
    executable: bytes
    """The same file or, where the emulator cannot load that, one without shared weights."""

    def execute(self, candidate: Candidate, samples: Samples, name: str) -> Answers:
        """Call a method, or the user's method that its buckets stand for, after those before it."""
        if not (name in self.buckets or self.state.before[name]):
            return candidate.method.attempt.execute(self.executable, candidate.lowered, samples)
        session = candidate.method.attempt.open(self.executable, candidate.lowered)
        primed = self.state.primed(candidate.method.name, session)
        return answers(BucketSession(primed, self.buckets), samples, name)


def link(
    chosen: Mapping[str, Candidate], state: State, buckets: Mapping[str, Buckets]
) -> LinkedProgram:
    results = {name: c.build.result for name, c in chosen.items() if c.build.result}
    first, settings = next(iter(results.values())), next(iter(chosen.values())).method.settings
    ends = {
        n: _ends_of(r, settings.java_types) for n, r in results.items() if settings.quantized_io
    }
    padding = {name: said for each in buckets.values() for name, said in each.padding.items()}
    constants = settings.constant_methods
    options = replace(first.options, ends=ends, constant_methods=constants, padding=padding)
    packed = {name: _packed(chosen[name], result, ends) for name, result in results.items()}
    buffers = {name: state.as_saved(name) for name in chosen}
    compilation = Compile(packed, settings.target, options, buffers=buffers)
    is_done = len(chosen) == 1 and options == first.options
    buffer = first.compiled.buffer if is_done else _compiled(compilation, chosen)
    program = LinkedProgram(chosen, state, buckets, ends, compilation, buffer, buffer)
    if not is_done:
        if name := state.unshared_in(read_pte(buffer)):
            raise Failure("lower", "mismatch", f"the memory plan gives each its own {name}")
        program = replace(program, methods={n: _checked(c, program) for n, c in chosen.items()})
    for each in buckets.values():
        program = _with_padded_calls(program, each)
    if settings.share_weights and len(chosen) > 1:
        compilation = replace(compilation, options=replace(options, share_weights=True))
        program = replace(program, compilation=compilation, buffer=_compiled(compilation, chosen))
    return program


def _ends_of(result: Result, for_java: bool) -> Ends:
    return Ends.of(result.draft, {op.node for op in result.survey.cpu_operators}, not for_java)


def _packed(candidate: Candidate, result: Result, ends: Mapping[str, Ends]) -> wire.Packed:
    method = candidate.method
    if method.name not in ends:
        return result.packed
    draft = backend_of(method.settings.target).with_codes(result.draft, ends[method.name])
    return wire.pack(draft, method.attempt.shelf)


def _compiled(compilation: Compile, chosen: Mapping[str, Candidate]) -> bytes:
    first = next(iter(chosen.values())).method
    first.clock.say("linking the methods")
    seconds = sum(each.method.attempt.seconds(each.lowered) for each in chosen.values())
    return first.attempt.run(compilation, "compilation", seconds).buffer


def _checked(candidate: Candidate, program: LinkedProgram) -> Candidate:
    name, verifier, samples = candidate.method.name, candidate.verifier, candidate.build.samples
    if not (verifier and samples):
        return candidate
    candidate.method.clock.say(f"executing {name} in the linked program")
    given = retried(functools.partial(program.execute, candidate, samples, name))
    if candidate.verdict.failure and not candidate.verdict.failure.is_wrong_result:
        return candidate
    candidate = candidate.judged(verifier.read(samples, given))
    after_others = [s for s in verifier.long_runs if any(other != name for other, _ in s.lead)]
    return (
        with_long_runs(candidate, program.executable, after_others) if after_others else candidate
    )


def _with_padded_calls(program: LinkedProgram, buckets: Buckets) -> LinkedProgram:
    """Hold the calls between the buckets against the model on inputs as they were."""
    name = buckets.names[buckets.sizes[0]]
    candidate = program.methods[name]
    if not (candidate.verifier and candidate.build.samples and candidate.is_right):
        return program
    if not (verifier := buckets.padded_verifier(candidate.verifier)):
        return program
    given = retried(functools.partial(program.execute, candidate, verifier.samples, buckets.method))
    candidate = candidate.judged(verifier.read(verifier.samples, given))
    methods = {**program.methods, name: replace(candidate, why_lost=_PADDING_SHOWS)}
    return replace(program, methods=methods)
