"""Check what the user gave, and make of each draft a method to lower."""

from __future__ import annotations

import functools
from dataclasses import replace

from fxmend.diagnostics import InputError
from fxmend.lowering.backends.backend import LoweringOptions
from fxmend.lowering.cache.results import Cache
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.lowering.methods.state import State
from fxmend.lowering.recovery.clock import Clock
from fxmend.lowering.recovery.following import followed
from fxmend.lowering.recovery.replay import check_fit
from fxmend.lowering.scenarios.declared import Declaration
from fxmend.lowering.scenarios.eager import ModelSession
from fxmend.lowering.stages.candidate import MethodTask
from fxmend.lowering.stages.settings import Settings
from fxmend.partition.pins import mark_modules
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import is_random
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.qdq import is_quantized
from fxmend.passes.graph.tensors import tensors_in
from fxmend.passes.rules.float_types import OtherFloatType

BY_REQUEST = "kept there on request"


def prepare(state: State, settings: Settings, cache: Cache) -> list[MethodTask]:
    drafts = state.drafts
    if taken := sorted(drafts.keys() & settings.constant_methods.keys()):
        raise InputError(f"{taken[0]} is both a method and a constant method. Rename one.")
    for draft in drafts.values():
        _check_input(draft, settings)
    if settings.recipe:
        check_fit(settings.recipe, drafts, settings.target)
    mark_modules(drafts.values(), settings.keep_float, Mark.FLOAT, BY_REQUEST)
    mark_modules(drafts.values(), settings.keep_on_cpu, Mark.CPU, BY_REQUEST)
    toolchain = settings.pipeline.toolchain
    options = LoweringOptions(toolchain, settings.xnnpack_fallback, settings.compiler_specs)
    options = replace(options, max_context_bytes=settings.max_context_bytes)
    if len(drafts) == 1:
        # The method's own program is then the linked one, and is not lowered a second time.
        options = replace(options, constant_methods=settings.constant_methods)
    shared = Attempt(
        settings.target, options, settings.tolerance, settings.quantizer, settings.timeout
    )
    shared = replace(shared, is_alone=len(drafts) == 1, device=settings.device, cache=cache)
    clock = Clock(settings.budget, settings.progress, settings.started)
    methods = []
    for name, draft in drafts.items():
        recipe = followed(settings.recipe.methods[name], draft) if settings.recipe else None
        attempt = replace(shared, method=name, ranges=recipe.recipe.ranges if recipe else {})
        method = MethodTask(draft, settings, attempt, clock, None, recipe)
        can_compare = draft.model.inputs is not None and not any(map(is_random, draft.operations))
        if can_compare and (settings.verify or method.quantizes):
            rules = settings.pipeline.engine(settings.target).rules
            in_float32 = any(isinstance(rule, OtherFloatType) for rule in rules)
            declaration = declaration_of(state, attempt, method.quantizes, in_float32)
            method = replace(method, declaration=declaration)
        methods.append(method)
    return methods


def declaration_of(
    state: State, attempt: Attempt, calibrates: bool, in_float32: bool
) -> Declaration:
    draft = state.drafts[attempt.method]
    others = functools.partial(state.after_writers, attempt.method, attempt.executable_calls)
    has_ranges = attempt.target.quantized or draft.analysis(is_quantized)
    fits_ranges = calibrates and not (attempt.ranges or attempt.target.numbers.dynamic)
    facts = calibrates, has_ranges, fits_ranges, attempt.executable_calls(draft)
    return Declaration(draft, attempt.method, ModelSession(draft, in_float32), *facts, None, others)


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
