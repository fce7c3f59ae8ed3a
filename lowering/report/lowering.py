"""The report of a lowering, put together from what became of each method."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fxmend.cost.report import with_cost
from fxmend.diagnostics import Finding, Report, Status
from fxmend.diagnostics.finding import Effect, grouped
from fxmend.diagnostics.report import (
    Assumption,
    GraphNode,
    OutputError,
    PassRecord,
    Placement,
    Quantization,
    StateBuffer,
    Verification,
    joined,
)
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.quantization.losses import sqnr_by_node
from fxmend.lowering.report.assumptions import range_assumptions, size_assumptions
from fxmend.lowering.report.shipping import with_needs
from fxmend.lowering.report.verification import (
    combined,
    excuse_notes,
    held_out_score,
    verification_of,
)
from fxmend.lowering.scenarios.sizes import guard_assumptions
from fxmend.lowering.stages.candidate import Candidate
from fxmend.lowering.stages.link import LinkedProgram
from fxmend.lowering.toolchain.resolve import probe_notes
from fxmend.passes.graph.draft import state_of
from fxmend.passes.graph.marks import Mark, origin_of
from fxmend.passes.graph.precisions import work_by_precision
from fxmend.passes.graph.qdq import is_quantized
from fxmend.runtime.pte.contents import ProgramFile
from fxmend.runtime.pte.reader import read_pte

Methods = Mapping[str, Candidate]
_AS_UNSHARED = ", as a build without shared weights, which the emulator cannot load"
_WEIGHTS_APART = (
    "Each method has its own copy of the weights. share_weights stores them once, in a program that"
    " the emulator cannot load, so that only a build without sharing is verified."
)
_HAZARDS = (Effect.DEVICE_RISK, Effect.STAYS_FLOAT, Effect.SLOW)


def report_of(methods: Methods, buffer: bytes | None = None) -> Report:
    """Report what is known of the methods. `buffer` is their program, if one was made."""
    first, parts = 0, {}
    for name, candidate in methods.items():
        report, result = candidate.report, candidate.build.result
        update = {
            "command": "lower",
            "findings": (*_settled(candidate), *candidate.met),
            "notes": (*report.notes, *_notes(candidate)),
            "assumptions": tuple(dict.fromkeys(_assumptions(candidate))),
            "lifted": candidate.lifted,
            "quantization": tuple(_quantization(candidate)),
            "graph": tuple(_placed(candidate, first)),
            "passes": tuple(_passes(candidate)),
        }
        parts[name] = _with_cost(report.model_copy(update=update), candidate, buffer)
        first += len(result.survey.partitions) if result else 0
    report = joined(parts)
    update = {
        "findings": grouped(report.findings),
        "cached": candidate.method.attempt.cache.summary,
    }
    return report.model_copy(update={**update, "undone": candidate.method.clock.undone})


def _with_cost(report: Report, candidate: Candidate, buffer: bytes | None) -> Report:
    if not (buffer and candidate.build.result):
        return report
    attempt, draft = candidate.method.attempt, candidate.lowered
    time = attempt.milliseconds(buffer, draft) if candidate.build.samples else None
    measured = None if time is None else (time, attempt.executor.description)
    return with_cost(report, draft, candidate.build.result.on_cpu, measured)


def with_program(program: LinkedProgram) -> Report:
    """The report, with where the program's work runs and how it compared."""
    methods, ends, file = program.methods, program.ends, read_pte(program.buffer)
    report = report_of(methods, program.executable)
    settings = next(iter(methods.values())).method.settings
    parts = {name: _verification(each, program.executable) for name, each in methods.items()}
    verification = combined(parts, program.buckets.values())
    if verification.executed and program.executable is not program.buffer:
        verification = verification.model_copy(update={"how": verification.how + _AS_UNSHARED})
    notes = [note for each in ends.values() for note in each.notes]
    can_share = "share_weights" in backend_of(report.target).options and len(methods) > 1
    if can_share and not settings.share_weights:
        notes.append(_WEIGHTS_APART)
    bounds = (
        bound
        for each in file.methods
        if each.name in methods
        for bound in size_assumptions(methods[each.name].method.original, each)
    )
    update = {
        "placement": _placement(file, methods),
        "quantized_io": tuple(coded for name, each in ends.items() for coded in each.coded(name)),
        "state": tuple(_state(program)),
        "assumptions": (*report.assumptions, *bounds),
        "notes": (*report.notes, *notes),
        "verification": verification,
    }
    specs = settings.compiler_specs
    misfits = backend_of(report.target).misfits(specs, report.target) if specs else ()
    return with_needs(report.model_copy(update=update), file, settings.app_qnn, misfits)


def _notes(candidate: Candidate) -> list[str]:
    of_verifier = candidate.verifier.notes if candidate.verifier else []
    of_probes = probe_notes(candidate.method.attempt.toolchain)
    excuses = excuse_notes(candidate.verdict)
    followed = candidate.method.followed
    of_recipe = [followed.note] if followed and followed.note else []
    return [
        *of_verifier,
        *candidate.notes,
        *of_recipe,
        *candidate.build.notes,
        *excuses,
        *of_probes,
    ]


def _quantization(candidate: Candidate) -> Iterable[Quantization]:
    if candidate.build.result and candidate.lowered.analysis(is_quantized):
        lifts, rounded = (mix.lifts, mix.rounded) if (mix := candidate.mix) else ((), {})
        yield Quantization(
            multiply_adds=work_by_precision(candidate.lowered, candidate.method.settings.target),
            lifted_for_floor=any(lift.is_needed and lift.shown.multiply_adds for lift in lifts),
            rounding=rounded,
        )


def _assumptions(candidate: Candidate) -> Iterable[Assumption]:
    method = candidate.method
    if candidate.verifier and candidate.build.result:
        fitted_to = candidate.verifier.samples if method.is_fitted else ()
        target = method.settings.target
        yield from range_assumptions(method.original, candidate.lowered, target, fitted_to)
        yield from filter(None, (probe.assumption for probe in candidate.failed_probes))
    if candidate.verifier:
        yield from candidate.verifier.declared.coverage.assumptions
    else:
        yield from guard_assumptions(method.original)


def _settled(candidate: Candidate) -> Iterable[Finding]:
    """The rules' findings. One that had no fix stands, unless the program shows otherwise."""
    result, met = candidate.build.result, candidate.met
    moved = candidate.on_cpu if candidate.method.settings.target.capabilities.delegates else set()
    recovered = {node: f.status for f in met if not f.stands for node in f.nodes}
    passed = bool(_outputs(candidate)) and not any(finding.stands for finding in met)
    for finding in candidate.report.findings:
        is_shown = passed or (finding.effect is Effect.CPU_FALLBACK and result)
        if finding.stands and is_shown and finding.effect not in _HAZARDS:
            status = recovered.get(finding.nodes[0], Status.NOT_SEEN)
            status = Status.MOVED_TO_CPU if moved.intersection(finding.nodes) else status
            finding = finding.model_copy(update={"status": status})
        yield finding


def _passes(candidate: Candidate) -> Iterable[PassRecord]:
    """List the records of the ATen graph, and then one for each pass that ran on the Edge graph."""
    result, known = candidate.build.result, {node.name for node in candidate.report.graph}
    on_edge: dict[str, list[PassRecord]] = {}
    for run in result.compiled.passes[candidate.method.name] if result else ():
        on_edge.setdefault(run.name, []).append(run)
    for record in candidate.report.passes:
        name = f"ExecuTorch's {record.name}" if record.name in on_edge else record.name
        yield record.model_copy(update={"name": name})
    for runs in on_edge.values():  # one for each partition
        update: dict[str, Any] = {
            field: tuple(dict.fromkeys(item for run in runs for item in getattr(run, field)))
            for field in ("preconditions", "transformed", "fallbacks")
        }
        update["transformed"] = tuple(name for name in update["transformed"] if name in known)
        yield runs[0].model_copy(update=update | {"checked": sum(run.checked for run in runs)})


def _state(program: LinkedProgram) -> Iterable[StateBuffer]:
    for buffer in program.state.buffers:
        for method, name in buffer.names.items():
            result = program.methods[method].build.result
            if not result or name not in state_of(result.draft):
                continue
            yield StateBuffer(
                name=buffer.name,
                bytes=buffer.first.nbytes,
                in_delegate=name in result.options.state_inside,
                bytes_crossing=result.survey.crossing.get(name, 0),
                shared_with=tuple(other for other in buffer.names if other != method),
                method=method,
            )


def _placed(candidate: Candidate, first_partition: int) -> Iterable[GraphNode]:
    places: dict[str, dict[str, Any]] = {}
    if result := candidate.build.result:
        on_cpu = {op.node for op in result.survey.cpu_operators}
        for node in result.draft.operations:
            if Mark.NODE.of(node) in on_cpu:
                places[origin_of(node)] = {"on_cpu": True}
            elif (index := result.survey.partition_of.get(Mark.NODE.of(node))) is not None:
                places.setdefault(origin_of(node), {"partition": first_partition + index})
        _place_absorbed(candidate.report.graph, places)
    ratios: dict[str, float] = {}
    if candidate.mix and (lifter := candidate.lifter):
        # Rotated and equalized tensors are held against those of the transformed float graph.
        ratios = sqnr_by_node(lifter.floats, candidate.lowered, lifter.floats.model.samples[0])
    for shown in candidate.report.graph:
        yield shown.model_copy(update={"db": ratios.get(shown.name)} | places.get(shown.name, {}))


def _place_absorbed(graph: tuple[GraphNode, ...], places: dict[str, dict[str, Any]]) -> None:
    """A node that was fused or folded away runs with its operand, or else with its reader."""
    operators = {node.name for node in graph if node.op != "input"}
    for node in graph:
        if operand := next((name for name in node.inputs if name in places), None):
            places.setdefault(node.name, places[operand])
    for node in reversed(graph):
        for name in operators.intersection(node.inputs) if node.name in places else ():
            places.setdefault(name, places[node.name])


def _placement(file: ProgramFile, methods: Methods) -> Placement:
    partitions, cpu_operators = [], []
    for name, candidate in methods.items():
        assert candidate.build.result
        origins = {Mark.NODE.of(node): origin_of(node) for node in candidate.lowered.operations}
        survey = candidate.build.result.survey
        partitions += [part.model_copy(update={"method": name}) for part in survey.partitions]
        cpu_operators += [
            op.model_copy(update={"method": name, "node": origins.get(op.node, "")})
            for op in survey.cpu_operators
        ]
    return Placement(
        **file.calls,
        partitions=tuple(partitions),
        cpu_operators=tuple(cpu_operators),
    )


def _outputs(candidate: Candidate) -> list[OutputError]:
    """The verdict's, with what quantizing and the backend each lost."""
    verifier, result = candidate.verifier, candidate.build.result
    if not (verifier and result and candidate.build.samples):
        return []
    if not candidate.method.quantizes:
        return candidate.verdict.outputs
    alone = {each.name: each.db for each in verifier.verdict(candidate.simulated).outputs}
    of_graph = {each.name: each.db for each in result.verdict.outputs}
    return [
        each.model_copy(
            update={"quantization_db": alone.get(each.name), "graph_db": of_graph.get(each.name)}
        )
        for each in candidate.verdict.outputs
    ]


def _verification(candidate: Candidate, buffer: bytes) -> Verification:
    method, verifier = candidate.method, candidate.verifier
    if candidate.not_executed or not verifier:
        return Verification(executed=False, how=f"lowered, not executed: {candidate.not_executed}")
    executor = method.attempt.executor
    where = executor.description, {method.name: executor.milliseconds(buffer, method.name)}
    outputs, executed = _outputs(candidate), candidate.build.samples
    held_out = tuple(filter(None, [held_out_score(candidate.readings)]))
    return verification_of(verifier, candidate.verdict, outputs, executed, *where).model_copy(
        update={"held_out": held_out, "is_fitted": method.is_fitted}
    )
