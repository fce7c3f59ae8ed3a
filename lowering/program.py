"""Lower one or several methods into a program."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from fxmend.diagnostics import FxmendError, InputError, Report
from fxmend.diagnostics.wording import counted
from fxmend.lowering.account import report_of, with_program
from fxmend.lowering.backends import LoweringOptions
from fxmend.lowering.failure import Failure
from fxmend.lowering.jobs import Compile
from fxmend.lowering.lowered import Lowered
from fxmend.lowering.method import Method
from fxmend.lowering.recovery.search import Clock
from fxmend.lowering.settings import Settings
from fxmend.lowering.trial import Trial
from fxmend.lowering.worker.client import submit
from fxmend.partition.pins import mark_modules
from fxmend.passes.capture import Subject
from fxmend.passes.draft import Draft
from fxmend.passes.functional import open_draft
from fxmend.passes.marks import Mark
from fxmend.passes.qdq import is_quantized
from fxmend.passes.tensors import tensors_in

_BY_REQUEST = "kept there on request"


def lower_subjects(subjects: Mapping[str, Subject], settings: Settings) -> Lowered:
    target = settings.target
    drafts = {
        name: open_draft(dataclasses.replace(subject, for_lowering=True))
        for name, subject in subjects.items()
    }
    for draft in drafts.values():
        _check_input(draft, settings)
        draft.drop_string_inputs()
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
    report = report_of(methods, repairs, target)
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
    report = with_program(report, buffer, methods)
    on_cpu = report.placement.cpu_operators if report.placement else ()
    left = [op for op in on_cpu if op.reason != _BY_REQUEST]
    if settings.strict and left and target.backend != "portable":
        count = counted(len(left), "CPU operator")
        first = f"{left[0].op} at {left[0].source} ({left[0].reason})"
        raise FxmendError(f"Strict mode refuses {count}, first {first}.", report)
    return Lowered(buffer, report, {name: s.program for name, s in subjects.items()}, compilation)


def _check_input(draft: Draft, settings: Settings) -> None:
    subject, quantized = draft.subject, draft.analysis(is_quantized)
    if any(tensor.is_meta for tensor in tensors_in([list(draft.stored.values()), subject.inputs])):
        raise InputError("The model is on the meta device. Load its weights before lowering it.")
    if settings.target.quantized and not quantized and not subject.samples:
        raise InputError("Quantizing needs example inputs or calibration data, and there are none.")
    if quantized and (settings.keep_float or settings.quantizer):
        raise InputError("The model is already quantized. Give the float one, to quantize it anew.")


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
