"""Lower one or several methods into a program."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from fxmend.diagnostics import FxmendError, InputError, Report
from fxmend.diagnostics.recipe import Recipe, RecipeOptions
from fxmend.diagnostics.wording import counted
from fxmend.lowering.account import report_of, with_program
from fxmend.lowering.attempt import Attempt, Result
from fxmend.lowering.backends.backend import LoweringOptions
from fxmend.lowering.failure import Failure
from fxmend.lowering.jobs import Compile
from fxmend.lowering.lowered import Lowered
from fxmend.lowering.method import MethodLowering
from fxmend.lowering.quantization.ends import Ends
from fxmend.lowering.recovery.clock import Clock
from fxmend.lowering.replay import check_fit
from fxmend.lowering.settings import Settings
from fxmend.lowering.worker import wire
from fxmend.lowering.worker.client import submit
from fxmend.partition.pins import mark_modules
from fxmend.passes.graph.capture import Model
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.qdq import is_quantized
from fxmend.passes.graph.tensors import tensors_in

_BY_REQUEST = "kept there on request"


def lower_models(models: Mapping[str, Model], settings: Settings) -> Lowered:
    target = settings.target
    drafts = {
        name: open_draft(dataclasses.replace(model, own_passes=True))
        for name, model in models.items()
    }
    for draft in drafts.values():
        _check_input(draft, settings)
        draft.drop_string_inputs()
    if settings.recipe:
        check_fit(settings.recipe, drafts, target)
    mark_modules(drafts.values(), settings.keep_float, Mark.FLOAT, _BY_REQUEST)
    mark_modules(drafts.values(), settings.keep_on_cpu, Mark.CPU, _BY_REQUEST)
    options = LoweringOptions(False, settings.xnnpack_fallback, settings.compiler_specs)
    attempt = Attempt(target, options, settings.tolerance, settings.quantizer, settings.timeout)
    clock = Clock(settings.budget, settings.progress, replays=bool(settings.recipe))
    methods = {
        name: MethodLowering(draft, dataclasses.replace(attempt, method=name), settings, clock)
        for name, draft in drafts.items()
    }
    for method in methods.values():
        method.run()
    report = report_of(methods)
    results = {name: m.built.result for name, m in methods.items() if m.built.result}
    if len(results) < len(methods):
        raise _refusal(report)
    packed = {name: result.packed for name, result in results.items()}
    if settings.quantized_io:
        ends = {name: _ends_of(methods[name], result) for name, result in results.items()}
        options = dataclasses.replace(options, ends=ends)
        coded = {
            name: m.backend.with_codes(m.built.draft, ends[name]) for name, m in methods.items()
        }
        packed = {name: wire.pack(draft) for name, draft in coded.items()}
    compilation = Compile(packed, target, options)
    buffer = next(iter(results.values())).compiled.buffer
    if len(methods) > 1 or options.ends:
        clock.say("lowering and executing the whole program")
        buffer = _joined(compilation, methods, report)
    report = with_program(report_of(methods), buffer, methods, options.ends)
    if settings.tolerance is not None and any(f.stands for m in methods.values() for f in m.met):
        raise _refusal(report)
    on_cpu = report.placement.cpu_operators if report.placement else ()
    left = [op for op in on_cpu if op.reason != _BY_REQUEST]
    if settings.strict and left and target.capabilities.delegates:
        count = counted(len(left), "CPU operator")
        first = f"{left[0].op} at {left[0].source} ({left[0].reason})"
        raise FxmendError(f"Strict mode refuses {count}, first {first}.", report)
    recipe = Recipe(
        target=target.name,
        options=RecipeOptions(
            **{key: getattr(settings, key) for key in RecipeOptions.model_fields}
        ),
        methods={name: method.recipe for name, method in methods.items()},
    )
    return Lowered(buffer, report, drafts, compilation, recipe)


def _ends_of(method: MethodLowering, result: Result) -> Ends:
    return Ends.of(method.built.draft, {op.node for op in result.survey.cpu_operators})


def _refusal(report: Report) -> FxmendError:
    worst = max((f for f in report.findings if f.stands), key=lambda f: f.code.startswith("RUN"))
    message = f"The model cannot be lowered for {report.target.name}: {worst.message}"
    return FxmendError(message, report)


def _check_input(draft: Draft, settings: Settings) -> None:
    model, quantized = draft.model, draft.analysis(is_quantized)
    if any(tensor.is_meta for tensor in tensors_in([list(draft.stored.values()), model.inputs])):
        raise InputError("The model is on the meta device. Load its weights before lowering it.")
    if settings.target.quantized and not quantized and not model.samples:
        raise InputError("Quantizing needs example inputs or calibration data, and there are none.")
    if model.validation and not settings.verify:
        raise InputError("Validation samples only check, and verify=False checks nothing.")
    if quantized and (settings.keep_float or settings.quantizer):
        raise InputError("The model is already quantized. Give the float one, to quantize it anew.")


def _joined(compilation: Compile, methods: Mapping[str, MethodLowering], report: Report) -> bytes:
    """One file of methods that each lowered alone, checked again as it now is."""
    try:
        buffer = submit(
            compilation, sum(m.attempt.seconds(m.built.draft) for m in methods.values())
        ).buffer
        for method in methods.values():
            if samples := method.built.samples:
                method.judge(method.attempt.execute(buffer, method.built.draft, samples))
    except Failure as failure:
        if compilation.options.ends:
            raise FxmendError(f"The program fails with quantized_io: {failure}.", report) from None
        way_out = "Lower each into a program of its own."
        raise FxmendError(f"The methods fail together: {failure}. {way_out}", report) from None
    return buffer
