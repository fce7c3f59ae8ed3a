"""The report of a lowering, put together from what became of each method."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fxmend.diagnostics import Finding, Report, Status
from fxmend.diagnostics.finding import Effect, grouped
from fxmend.diagnostics.report import (
    Assumption,
    GraphNode,
    PassRecord,
    Placement,
    StateBuffer,
    Verification,
    joined,
)
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.method import MethodLowering
from fxmend.lowering.shipping import with_needs
from fxmend.lowering.state import WHAT_THE_APP_DOES
from fxmend.lowering.verification.made_up import symbols_of
from fxmend.lowering.verification.summary import combined, verification_of
from fxmend.lowering.verification.unseen import assumed
from fxmend.lowering.whole import Whole
from fxmend.passes.graph.draft import state_of
from fxmend.passes.graph.marks import Mark, origin_of
from fxmend.runtime.pte.contents import Method, ProgramFile
from fxmend.runtime.pte.reader import read_pte

Methods = Mapping[str, MethodLowering]
_AS_TWIN = ", as a twin without shared weights, which the emulator cannot load"
_WEIGHTS_APART = (
    "Each method has its own copy of the weights. share_weights stores them once, in a program that"
    " the emulator cannot load, so that only a twin without sharing is verified."
)
_HAZARDS = (Effect.DEVICE_RISK, Effect.STAYS_FLOAT)


def report_of(methods: Methods) -> Report:
    """What is known whether or not a program was made."""
    first, parts = 0, {}
    for name, method in methods.items():
        update = {
            "command": "lower",
            "findings": (*_settled(method), *method.met),
            "notes": (*method.report.notes, *method.notes),
            "assumptions": tuple(dict.fromkeys(method.assumptions)),
            "lifted": tuple(method.lifted),
            "graph": tuple(_placed(method, first)),
            "passes": tuple(_with_own_work(record, method) for record in method.report.passes),
        }
        parts[name] = method.report.model_copy(update=update)
        first += len(method.built.result.survey.partitions) if method.built.result else 0
    report = joined(parts)
    return report.model_copy(update={"findings": grouped(report.findings)})


def with_program(report: Report, whole: Whole) -> Report:
    """`report`, with where the program's work runs and how it compared."""
    methods, ends, file = whole.methods, whole.ends, read_pte(whole.buffer)
    verification = combined(
        {name: _verification(m, whole.executable) for name, m in methods.items()}
    )
    if whole.executable is not whole.buffer and verification.executed:
        verification = verification.model_copy(update={"how": verification.how + _AS_TWIN})
    notes = [note for each in ends.values() for note in each.notes]
    notes += [WHAT_THE_APP_DOES] * bool(whole.state.shared)
    if "share_weights" in backend_of(report.target).options:
        notes += [_WEIGHTS_APART] * (len(methods) > 1 and not whole.settings.share_weights)
    bounds = (
        bound for each in file.methods if each.name in methods for bound in _bounds(methods, each)
    )
    update = {
        "placement": _placement(file, methods),
        "quantized_io": tuple(coded for name, each in ends.items() for coded in each.coded(name)),
        "state": tuple(_state(whole)),
        "assumptions": (*report.assumptions, *bounds),
        "notes": (*report.notes, *notes),
        "verification": verification,
    }
    specs = whole.settings.compiler_specs
    misfits = backend_of(report.target).misfits(specs, report.target) if specs else ()
    return with_needs(report.model_copy(update=update), file, whole.settings.app_qnn, misfits)


def _settled(method: MethodLowering) -> Iterable[Finding]:
    """The rules' findings. One that had no fix stands, unless the program shows otherwise."""
    survey = method.built.result.survey if method.built.result else None
    moved = method.built.left if method.target.capabilities.delegates else set()
    recovered = {node: f.status for f in method.met if not f.stands for node in f.nodes}
    passed = bool(method.outputs) and not any(finding.stands for finding in method.met)
    for finding in method.report.findings:
        is_shown = passed or (finding.effect is Effect.CPU_FALLBACK and survey)
        if finding.stands and is_shown and finding.effect not in _HAZARDS:
            status = recovered.get(finding.nodes[0], Status.NOT_SEEN)
            status = Status.MOVED_TO_CPU if moved.intersection(finding.nodes) else status
            finding = finding.model_copy(update={"status": status})
        yield finding


def _with_own_work(record: PassRecord, method: MethodLowering) -> PassRecord:
    """A pass's record with those of its runs on the Edge graph and on each partition."""
    runs = method.built.result.compiled.passes[method.attempt.method] if method.built.result else []
    if not (runs := [run for run in runs if run.name == record.name]):
        return record
    known = {node.name for node in method.report.graph}
    update: dict[str, Any] = {
        field: tuple(dict.fromkeys(item for run in (record, *runs) for item in getattr(run, field)))
        for field in ("preconditions", "transformed", "fallbacks")
    }
    update["transformed"] = tuple(name for name in update["transformed"] if name in known)
    checked = record.checked + sum(run.checked for run in runs)
    return record.model_copy(update=update | {"stage": "edge", "own": True, "checked": checked})


def _state(whole: Whole) -> Iterable[StateBuffer]:
    for buffer in whole.state.buffers:
        for method, name in buffer.names.items():
            result = whole.results[method]
            if name not in state_of(whole.methods[method].built.draft):
                continue
            yield StateBuffer(
                name=buffer.name,
                bytes=buffer.first.nbytes,
                in_delegate=name in result.options.state_inside,
                bytes_crossing=result.survey.crossing.get(name, 0),
                shared_with=tuple(other for other in buffer.names if other != method),
                method=method,
            )


def _bounds(methods: Methods, in_file: Method) -> Iterable[Assumption]:
    """ExecuTorch plans the memory of a dimension without a maximum for the example's size."""
    draft = methods[in_file.name].original
    for node, value in zip(draft.inputs, in_file.inputs, strict=False):
        symbols = symbols_of(node.meta.get("val")).items()
        if value.shape and not all(env.var_to_range[s].upper.is_Integer for s, env in symbols):
            text = f"takes `{node.name}` up to {list(value.shape)}, since its Dim has no max"
            yield assumed(node, text).model_copy(update={"method": in_file.name})


def _placed(method: MethodLowering, first_partition: int) -> Iterable[GraphNode]:
    places: dict[str, dict[str, Any]] = {}
    if method.built.result:
        survey = method.built.result.survey
        on_cpu = {op.node for op in survey.cpu_operators}
        for node in method.built.draft.operations:
            if Mark.NODE.of(node) in on_cpu:
                places[origin_of(node)] = {"on_cpu": True}
            elif (index := survey.partition_of.get(Mark.NODE.of(node))) is not None:
                places.setdefault(origin_of(node), {"partition": first_partition + index})
        _place_absorbed(method.report.graph, places)
    for shown in method.report.graph:
        facts = {"db": method.node_db.get(shown.name)}
        yield shown.model_copy(update=facts | places.get(shown.name, {}))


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
    for name, method in methods.items():
        assert method.built.result
        origins = {Mark.NODE.of(node): origin_of(node) for node in method.built.draft.operations}
        survey = method.built.result.survey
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


def _verification(method: MethodLowering, buffer: bytes) -> Verification:
    if method.not_executed or not method.verifier:
        return Verification(executed=False, how=f"lowered, not executed: {method.not_executed}")
    executor, name = method.attempt.executor, method.attempt.method
    where = executor.description, {name: executor.milliseconds(buffer, name)}
    return verification_of(
        method.verifier, method.verdict, method.outputs, method.built.samples, *where
    )
