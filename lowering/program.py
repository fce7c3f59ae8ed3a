"""Lower one or several methods into a program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from fxmend.diagnostics import FxmendError, InputError, Report
from fxmend.diagnostics.recipe import Recipe, RecipeOptions
from fxmend.diagnostics.wording import counted
from fxmend.lowering.account import report_of, with_program
from fxmend.lowering.attempt import Attempt
from fxmend.lowering.backends.backend import LoweringOptions, backend_of
from fxmend.lowering.buckets import Buckets, BucketSession, in_buckets
from fxmend.lowering.failure import Failure
from fxmend.lowering.lowered import Lowered
from fxmend.lowering.method import MethodLowering
from fxmend.lowering.recovery.clock import Clock
from fxmend.lowering.replay import check_fit
from fxmend.lowering.settings import Settings
from fxmend.lowering.state import State
from fxmend.lowering.verification.samples import has_state
from fxmend.lowering.whole import Whole
from fxmend.partition.pins import mark_modules
from fxmend.passes.graph.capture import Model
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.qdq import is_quantized
from fxmend.passes.graph.tensors import tensors_in
from fxmend.runtime.codes import FloatSession
from fxmend.runtime.pte.reader import read_pte
from fxmend.runtime.session import Executor, Session

_BY_REQUEST = "kept there on request"


def lower_models(given: Mapping[str, Model], settings: Settings) -> Lowered:
    models, buckets = in_buckets(given, settings.buckets, settings.padding)
    if taken := sorted(models.keys() & settings.constant_methods.keys()):
        raise InputError(f"{taken[0]} is both a method and a constant method. Rename one.")
    peers = {name: each.method for each in buckets.values() for name in each.names.values()}
    state = State({n: dataclasses.replace(m, own_passes=True) for n, m in models.items()}, peers)
    methods = _lower_each(state.drafts, settings)
    if not all(method.built.result for method in methods.values()):
        raise _refusal(report_of(methods))
    try:
        whole = Whole(methods, state, settings)
        whole.check_padding(buckets)
    except Failure as failure:
        raise FxmendError(_why_not_whole(settings, failure), report_of(methods)) from None
    report = with_program(report_of(methods), whole)
    _enforce(settings, report, methods)
    options = {key: getattr(settings, key) for key in RecipeOptions.model_fields}
    recipe = Recipe(
        target=settings.target.name,
        options=RecipeOptions(**options),
        methods={name: method.recipe for name, method in methods.items()},
    )
    drafts = {
        name: buckets[name].draft if name in buckets else state.drafts[name] for name in given
    }
    executor = settings.device or backend_of(settings.target).executor
    with_state = any(map(has_state, state.drafts.values()))
    opener = functools.partial(_open, executor, whole.executable, buckets, with_state)
    return Lowered(whole.buffer, report, drafts | state.drafts, whole.compilation, recipe, opener)


def _open(
    executor: Executor,
    buffer: bytes,
    buckets: Mapping[str, Buckets],
    with_state: bool,
    seconds: float,
) -> Session:
    if executor.why_not:
        raise FxmendError(f"The program cannot be executed: {executor.why_not}.")
    floats = FloatSession(executor.open(buffer, seconds, with_state), read_pte(buffer), checks=True)
    return BucketSession(floats, buckets)


def _lower_each(drafts: Mapping[str, Draft], settings: Settings) -> dict[str, MethodLowering]:
    for draft in drafts.values():
        _check_input(draft, settings)
    if settings.recipe:
        check_fit(settings.recipe, drafts, settings.target)
    mark_modules(drafts.values(), settings.keep_float, Mark.FLOAT, _BY_REQUEST)
    mark_modules(drafts.values(), settings.keep_on_cpu, Mark.CPU, _BY_REQUEST)
    options = LoweringOptions(False, settings.xnnpack_fallback, settings.compiler_specs)
    attempt = Attempt(
        settings.target, options, settings.tolerance, settings.quantizer, settings.timeout
    )
    attempt = dataclasses.replace(attempt, is_alone=len(drafts) == 1, device=settings.device)
    clock = Clock(settings.budget, settings.progress, replays=bool(settings.recipe))
    methods = {
        name: MethodLowering(draft, dataclasses.replace(attempt, method=name), settings, clock)
        for name, draft in drafts.items()
    }
    for number, (name, method) in enumerate(methods.items(), 1):
        with clock.within(f"{name}, method {number} of {len(methods)}: " * (len(methods) > 1)):
            method.run()
    return methods


def _enforce(settings: Settings, report: Report, methods: Mapping[str, MethodLowering]) -> None:
    if settings.tolerance is not None and any(f.stands for m in methods.values() for f in m.met):
        raise _refusal(report)
    on_cpu = report.placement.cpu_operators if report.placement else ()
    left = [op for op in on_cpu if op.reason != _BY_REQUEST]
    if settings.strict and left and settings.target.capabilities.delegates:
        count = counted(len(left), "CPU operator")
        first = f"{left[0].op} at {left[0].source} ({left[0].reason})"
        raise FxmendError(f"Strict mode refuses {count}, first {first}.", report)


def _why_not_whole(settings: Settings, failure: Failure) -> str:
    for option in ("share_weights", "quantized_io"):
        if getattr(settings, option):
            return f"The program fails with {option}: {failure}."
    return f"The methods fail together: {failure}. Lower each into a program of its own."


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
