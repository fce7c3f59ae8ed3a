"""The report of a lowering, put together from what became of each method."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from fxmend.diagnostics import Finding, Report, Status, Target
from fxmend.diagnostics.finding import Effect, grouped
from fxmend.diagnostics.report import GraphNode, Placement, Verification
from fxmend.diagnostics.target import installed_executorch
from fxmend.lowering.method import Method
from fxmend.lowering.toolchain import TESTED_EXECUTORCH, is_tested_executorch
from fxmend.passes.draft import written_placeholders
from fxmend.passes.marks import Mark, origin_of
from fxmend.runtime.pte import read_pte

_HAZARDS = (Effect.DEVICE_RISK, Effect.STAYS_FLOAT)


def report_of(
    methods: Mapping[str, Method], repairs: Mapping[str, Report], target: Target
) -> Report:
    """What is known whether or not a program was made."""
    return Report(
        command="lower",
        target=target,
        findings=grouped(
            finding.model_copy(update={"method": name})
            for name, method in methods.items()
            for finding in _settled(method)
        ),
        unchecked=tuple(dict.fromkeys(u for repair in repairs.values() for u in repair.unchecked)),
        notes=tuple(dict.fromkeys(_notes(methods, repairs, target))),
        graph=tuple(_placed(methods, repairs)),
    )


def with_program(report: Report, buffer: bytes, methods: Mapping[str, Method]) -> Report:
    """`report`, with where the program's work runs and how it compared."""
    verification = _verification(methods, report.target)
    return report.model_copy(
        update={"placement": _placement(buffer, methods), "verification": verification}
    )


def _settled(method: Method) -> list[Finding]:
    """A rule's finding that had no fix no longer stands once the program was made and compared."""
    if method.result is None:
        return method.findings
    on_cpu = {op.node for op in method.result.survey.cpu_operators}
    origins = {origin_of(node) for node in method.draft.calls if Mark.NODE.of(node) in on_cpu}

    def settle(finding: Finding) -> Finding:
        proven = bool(method.calls) or finding.effect is not Effect.WRONG_RESULT
        hazard = finding.effect in _HAZARDS
        if not finding.stands or finding.code.startswith("RUN") or hazard or not proven:
            return finding
        moved = bool(origins.intersection(finding.nodes))
        return finding.model_copy(
            update={"status": Status.MOVED_TO_CPU if moved else Status.REPAIRED}
        )

    return list(map(settle, method.findings))


def _notes(
    methods: Mapping[str, Method], repairs: Mapping[str, Report], target: Target
) -> Iterable[str]:
    for name, method in methods.items():
        yield from repairs[name].notes
        yield from method.notes
    if target.backend == "qnn" and not is_tested_executorch():
        yield (
            f"fxmend's own passes were tested in ExecuTorch {TESTED_EXECUTORCH}, so with"
            f" {installed_executorch()} the repaired model went through the stock passes."
        )
    written = Counter(
        method.draft.specs[node].target
        for method in methods.values()
        for node in written_placeholders(method.draft)
    )
    if shared := [name for name, count in written.items() if name and count > 1]:
        yield f"Each method has its own copy of {', '.join(shared)}. Pass shared state as an input."


def _placed(methods: Mapping[str, Method], repairs: Mapping[str, Report]) -> Iterable[GraphNode]:
    first = 0
    for name, method in methods.items():
        places: dict[str, dict[str, Any]] = {}
        if method.result:
            survey = method.result.survey
            on_cpu = {op.node for op in survey.cpu_operators}
            for node in method.draft.calls:
                if Mark.NODE.of(node) in on_cpu:
                    places[origin_of(node)] = {"on_cpu": True}
                elif (index := survey.partition_of.get(Mark.NODE.of(node))) is not None:
                    places.setdefault(origin_of(node), {"partition": first + index})
            _place_absorbed(repairs[name].graph, places)
            first += len(survey.partitions)
        for shown in repairs[name].graph:
            facts = {"method": name, "db": method.node_db.get(shown.name)}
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


def _placement(buffer: bytes, methods: Mapping[str, Method]) -> Placement:
    delegates: Counter[str] = Counter()
    kernels: Counter[str] = Counter()
    for in_file in read_pte(buffer).methods:
        delegates.update(in_file.delegate_calls)
        kernels.update(in_file.kernel_calls)
    partitions, cpu_operators = [], []
    for name, method in methods.items():
        assert method.result
        origins = {Mark.NODE.of(node): origin_of(node) for node in method.draft.calls}
        survey = method.result.survey
        partitions += [part.model_copy(update={"method": name}) for part in survey.partitions]
        cpu_operators += [
            op.model_copy(update={"method": name, "node": origins.get(op.node, "")})
            for op in survey.cpu_operators
        ]
    return Placement(
        delegate_calls=delegates,
        cpu_kernels=kernels,
        partitions=tuple(partitions),
        cpu_operators=tuple(cpu_operators),
    )


def _verification(methods: Mapping[str, Method], target: Target) -> Verification:
    outputs = tuple(o for m in methods.values() if m.result for o in m.result.outputs)
    if why := next((m.not_executed for m in methods.values() if m.not_executed), None):
        return Verification(executed=False, how=f"lowered, not executed: {why}", outputs=outputs)
    where = "the x86 HTP emulator" if target.backend == "qnn" else "this machine's CPU"
    return Verification(executed=True, how=f"executed on {where}, not on a device", outputs=outputs)
