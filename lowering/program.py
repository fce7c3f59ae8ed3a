"""Lower one or several methods into a program, and report on it."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxmend.diagnostics import Finding, FxmendError, InputError, Report, Status, Target
from fxmend.diagnostics.finding import Effect, grouped
from fxmend.diagnostics.report import GraphNode, Placement, Verification
from fxmend.diagnostics.target import installed_executorch
from fxmend.lowering.backends import LoweringOptions
from fxmend.lowering.failure import Failure
from fxmend.lowering.jobs import Compile
from fxmend.lowering.lowered import Lowered
from fxmend.lowering.method import Method
from fxmend.lowering.recovery.search import Clock
from fxmend.lowering.toolchain import TESTED_EXECUTORCH, is_tested_executorch
from fxmend.lowering.trial import Trial
from fxmend.lowering.worker.client import submit
from fxmend.partition.pins import mark_modules
from fxmend.passes.base import Pass
from fxmend.passes.capture import Subject
from fxmend.passes.draft import Draft, written_placeholders
from fxmend.passes.functional import open_draft
from fxmend.passes.marks import Mark, origin_of
from fxmend.passes.qdq import is_quantized
from fxmend.passes.rule import Rule
from fxmend.passes.tensors import tensors_in
from fxmend.runtime.pte import read_pte

_BY_REQUEST = "kept there on request"
_HAZARDS = (Effect.DEVICE_RISK, Effect.STAYS_FLOAT)


@dataclass(frozen=True)
class Settings:
    """The arguments of `fxmend.lower` that are not the model's."""

    target: Target
    rules: Sequence[Rule]
    passes: Sequence[Pass] = ()
    verify: bool = True
    strict: bool = False
    tolerance: float | None = None
    keep_float: Iterable[str] = ()
    keep_on_cpu: Iterable[str] = ()
    xnnpack_fallback: bool = False
    min_partition_operators: int = 0
    quantizer: Any = None
    compiler_specs: Any = None
    budget: float = 600.0
    timeout: float | None = None
    progress: Callable[[str], None] | None = None


def lower_subjects(subjects: Mapping[str, Subject], settings: Settings) -> Lowered:
    target = settings.target
    drafts = {
        name: open_draft(dataclasses.replace(subject, for_lowering=True))
        for name, subject in subjects.items()
    }
    for draft in drafts.values():
        _check_input(draft, settings)
    mark_modules(drafts.values(), settings.keep_float, Mark.FLOAT, _BY_REQUEST)
    mark_modules(drafts.values(), settings.keep_on_cpu, Mark.CPU, _BY_REQUEST)
    options = LoweringOptions(False, settings.xnnpack_fallback, settings.compiler_specs)
    trial = Trial(target, options, settings.tolerance, settings.quantizer, settings.timeout)
    clock = Clock(settings.budget, settings.progress)
    methods = {
        name: Method(
            draft, dataclasses.replace(trial, method=name), settings.rules, settings.passes, clock
        )
        for name, draft in drafts.items()
    }
    repairs = {
        name: m.lower(settings.verify, settings.min_partition_operators)
        for name, m in methods.items()
    }
    report = Report(
        command="lower",
        target=target,
        findings=grouped(
            f.model_copy(update={"method": name})
            for name, m in methods.items()
            for f in _settled(m)
        ),
        unchecked=tuple(dict.fromkeys(u for repair in repairs.values() for u in repair.unchecked)),
        notes=tuple(dict.fromkeys(_notes(methods, target))),
        graph=tuple(_placed(methods, repairs)),
    )
    results = {name: method.result for name, method in methods.items() if method.result}
    if len(results) < len(methods):
        worst = max(
            (f for f in report.findings if f.stands), key=lambda f: f.code.startswith("RUN")
        )
        raise FxmendError(f"The model cannot be lowered for {target.name}: {worst.message}", report)
    compilation = Compile(
        {name: result.packed for name, result in results.items()}, target, options
    )
    buffer = (
        _joined(compilation, methods, report)
        if len(methods) > 1
        else next(iter(results.values())).compiled.buffer
    )
    placement = _placement(buffer, methods)
    report = report.model_copy(
        update={"placement": placement, "verification": _verification(methods, target)}
    )
    left = [op for op in placement.cpu_operators if op.reason != _BY_REQUEST]
    if settings.strict and left and target.backend != "portable":
        first = f"{left[0].op} at {left[0].source} ({left[0].reason})"
        raise FxmendError(f"Strict mode refuses {len(left)} CPU operators, first {first}.", report)
    return Lowered(buffer, report, {name: s.program for name, s in subjects.items()}, compilation)


def _check_input(draft: Draft, settings: Settings) -> None:
    subject, quantized = draft.subject, draft.analysis(is_quantized)
    if any(tensor.is_meta for tensor in tensors_in([list(draft.stored.values()), subject.inputs])):
        raise InputError("The model is on the meta device. Load its weights before lowering it.")
    if settings.target.quantized and not quantized and not subject.samples:
        raise InputError("Quantizing needs example inputs or calibration data, and there are none.")
    if quantized and (settings.keep_float or settings.quantizer):
        raise InputError("The model is already quantized. Give the float one, to quantize it anew.")
    if settings.quantizer and not settings.target.quantized:
        raise InputError(f"A quantizer was given, but {settings.target.name} is a float target.")


def _joined(compilation: Compile, methods: Mapping[str, Method], report: Report) -> bytes:
    """One file of methods that each lowered alone, checked again as it now is."""
    try:
        buffer = submit(compilation, sum(m.trial.seconds(m.draft) for m in methods.values())).buffer
        for method in methods.values():
            if method.calls:
                method.trial.verify(buffer, method.draft, method.calls)
    except Failure as failure:
        way_out = "Lower each into a program of its own."
        raise FxmendError(f"The methods fail together: {failure}. {way_out}", report) from None
    return buffer


def _settled(method: Method) -> list[Finding]:
    """A rule's finding that had no fix no longer stands once the program was made and compared."""
    if method.result is None:
        return method.findings
    on_cpu = {op.node for op in method.result.survey.cpu_operators}
    origins = {origin_of(node) for node in method.draft.calls if Mark.NODE.of(node) in on_cpu}

    lasting = {rule.code for rule in method.rules if rule.in_the_model}

    def settle(finding: Finding) -> Finding:
        proven = bool(method.calls) or finding.effect is not Effect.WRONG_RESULT
        hazard = finding.code in lasting or finding.effect in _HAZARDS
        if not finding.stands or finding.code.startswith("RUN") or hazard or not proven:
            return finding
        moved = bool(origins.intersection(finding.nodes))
        return finding.model_copy(
            update={"status": Status.MOVED_TO_CPU if moved else Status.REPAIRED}
        )

    return list(map(settle, method.findings))


def _notes(methods: Mapping[str, Method], target: Target) -> Iterable[str]:
    for method in methods.values():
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
                place = places.setdefault(origin_of(node), {})
                if Mark.NODE.of(node) in on_cpu:
                    place.update(on_cpu=True, partition=None)
                elif Mark.NODE.of(node) in survey.partition_of:
                    place.setdefault("partition", first + survey.partition_of[Mark.NODE.of(node)])
            first += len(survey.partitions)
        for shown in repairs[name].graph:
            yield shown.model_copy(update={"method": name, **places.get(shown.name, {})})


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
