"""Compile a repaired or quantized draft, and recover from the backend's faults."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import torch

from fxmend.diagnostics.recipe import Kind
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.compiler.attempt import Attempt, Result
from fxmend.lowering.recovery import findings, tuning
from fxmend.lowering.recovery.replay import adopt, fixes_of
from fxmend.lowering.recovery.search import Search
from fxmend.lowering.scenarios.samples import Origin, Sample, Samples
from fxmend.lowering.scenarios.values import made_up_samples
from fxmend.lowering.stages.candidate import Build, Candidate
from fxmend.lowering.stages.partitions import without_small_partitions
from fxmend.lowering.toolchain.unfit import explained
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.qdq import is_quantized


def compile_candidate(candidate: Candidate, also: Samples, *tolerates: Kind) -> Candidate:
    """Lower the draft, and hold the program against it on the chosen samples and on `also`.

    The kinds of wrong result that it `tolerates` are not searched for.
    """
    method, draft, report = candidate.method, candidate.draft, candidate.report
    if method.quantizes:
        report = method.settings.pipeline.run_again(draft, candidate.engine, report)
    backend_of(method.settings.target).prepare(draft)
    samples, notes = _samples_to_execute(candidate)
    method.clock.say("lowering and executing" if samples else "lowering", stage=0.55)
    attempt = replace(method.attempt, tolerates=tolerates)
    if method.quantizes and candidate.simulated:
        attempt = replace(attempt, graph_db=min(r.db for r in candidate.simulated.values()))
    build = _build(candidate, attempt, [*samples, *also])
    build = replace(build, notes=(*notes, *build.notes))
    return replace(candidate, report=report, build=build, failed_probes=())


def check_toolchain(attempt: Attempt, executes: bool, failure: Failure) -> None:
    """Raise if even one addition fails, since no node of the model is then to blame."""
    if failure.is_wrong_result:
        return
    inputs = (torch.linspace(-1, 1, 8),)
    attempt = replace(attempt, tolerance=None, timeout=None)
    try:
        attempt.lower(
            open_draft(capture(_Addition(), inputs)), [Sample(inputs)] if executes else []
        )
    except Failure as problem:
        what = f"Even one addition fails for {attempt.target.name}: {problem}"
        raise explained(what, problem.log) from None


def _samples_to_execute(candidate: Candidate) -> tuple[list[Sample], list[str]]:
    method, verifier, draft = candidate.method, candidate.verifier, candidate.draft
    if not verifier or candidate.not_executed:
        return [], []
    half = method.settings.target.numbers.float_bits == 16
    chosen = verifier.chosen(draft, candidate.simulated, half)
    if method.settings.device:
        # A runner takes each input at one size.
        chosen = [sample for sample in chosen if sample.origin is not Origin.SIZES]
    made_up, notes = made_up_samples(method.original, draft.analysis(is_quantized))
    return [*chosen, *made_up], notes


def _with_state_inside(attempt: Attempt, draft: Draft, samples: Samples) -> Result | None:
    """Lower with the KV caches inside the delegate, if that can be done and verified."""
    if not (attempt.is_alone and samples and attempt.toolchain.has(Feature.EDGE_PASSES)):
        return None
    draft, names = backend_of(attempt.target).with_state_inside(draft)
    inside = replace(attempt, options=replace(attempt.options, state_inside=names))
    with contextlib.suppress(Failure):
        if names and (result := inside.lower(draft, samples)):
            return result if result.survey.crossing.keys().isdisjoint(names) else None
    return None


def _build(candidate: Candidate, attempt: Attempt, samples: Samples) -> Build:
    """Faults are searched for with the state on the CPU. A fixed draft may then keep it inside."""
    method, target, engine = candidate.method, attempt.target, candidate.new_engine()

    def count(result: Result) -> int:
        return len(result.survey.cpu_operators) if target.capabilities.delegates else 0

    search = Search(candidate.draft, samples, attempt.lower, count, Mark.CPU, engine, method.clock)
    adopt(search, candidate.recipe_fixes(of_quantizer=False), method.replays)
    first, adopted = search.fixed_model(), dict(search.recoveries)

    def first_aid(failure: Failure) -> tuning.Solution | None:
        check_toolchain(attempt, bool(samples), failure)
        return tuning.with_finer_activations(search, failure)

    inside = _with_state_inside(attempt, first, samples)
    solution = (first, inside) if inside else search.run(first_aid)
    if isinstance(solution, Failure):
        return _given_up(search, solution, attempt)
    if "mismatch" not in attempt.tolerates:
        solution = tuning.with_wider_margin(search, solution)
    draft, result = solution
    pinned = {node.name for node in search.draft.operations if Mark.CPU.of(node)}
    refused = {op.node: op.reason for op in result.survey.cpu_operators if op.node not in pinned}
    if refused and target.capabilities.explains_refusals:
        draft, result = tuning.with_fewer_fallbacks(search, solution, refused)
    notes = [f"{search.own_error}. That is a bug in fxmend."] if search.own_error else []
    is_changed = search.recoveries != adopted
    least = method.settings.min_partition_operators
    if smaller := without_small_partitions(draft, result, target, least):
        try:
            draft, result, is_changed = smaller, attempt.lower(smaller, samples), True
        except Failure as failure:
            notes.append(f"Small partitions stay delegated, since the CPU fails: {failure}")
    if is_changed:
        result = _with_state_inside(attempt, draft, samples) or result
    met = tuple(findings.fixed(search.recoveries))
    return Build(samples, result, met, notes=tuple(notes), fixes=fixes_of(search))


def _given_up(search: Search[Result], failure: Failure, attempt: Attempt) -> Build:
    """A program that only loses precision is still made, for the model's check to judge."""
    met, finding = tuple(findings.fixed(search.recoveries)), findings.unfixed(failure, search.units)
    build = Build(search.samples, met=(*met, finding), fixes=fixes_of(search))
    if failure.kind == "precision":
        lenient = replace(attempt, tolerates=("precision",))
        with contextlib.suppress(Failure):
            result = lenient.lower(search.fixed_model(), search.samples)
            return replace(build, result=result, met=met, loss=finding)
    return build


class _Addition(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + x
