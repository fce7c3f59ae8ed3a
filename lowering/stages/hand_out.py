"""Make a delivery into the user's `Lowered`, from the cache where nothing has changed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fxmend.diagnostics import FxmendError
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.cache.digest import NoDigest, fields_of
from fxmend.lowering.cache.keys import model_key
from fxmend.lowering.cache.results import Cache
from fxmend.lowering.cache.store import Store
from fxmend.lowering.compiler.jobs import Compile
from fxmend.lowering.lowered import Lowered
from fxmend.lowering.methods.buckets import Buckets, BucketSession
from fxmend.lowering.methods.state import State
from fxmend.lowering.scenarios.samples import has_state
from fxmend.lowering.stages.deliver import Delivery
from fxmend.lowering.stages.settings import Settings
from fxmend.passes.graph.isolation import undisturbed
from fxmend.runtime.codes import FloatSession
from fxmend.runtime.pte.reader import read_pte
from fxmend.runtime.session import Executor, Session

Lowering = Callable[[State, Mapping[str, Buckets], Settings, Cache], Delivery]


def hand_out(
    lower: Lowering,
    state: State,
    buckets: Mapping[str, Buckets],
    names: Sequence[str],
    settings: Settings,
) -> Lowered:
    """`names` are the user's own methods, of which `buckets` has made several."""
    cache, compilations = Cache(Store.of_user()), list[Compile]()

    def compute(settings: Settings = settings) -> Delivery:
        delivery = lower(state, buckets, settings, cache)
        compilations.extend(filter(None, [delivery.compilation]))
        return replace(delivery, compilation=None)

    def compilation() -> Compile:
        if not compilations:
            with undisturbed():
                compute(settings.model_copy(update={"progress": None, "budget": float("inf")}))
        return compilations[0]

    key = functools.partial(_key, state, buckets, settings)
    delivery = cache.result(
        "verified program", key, compute, is_final=lambda d: not d.report.undone
    )
    report = delivery.report
    if not compilations:
        report = report.model_copy(update={"cached": ("the program and this report",)})
    drafts = {
        n: buckets[n].draft if n in buckets else state.drafts[n] for n in names
    } | state.drafts
    executor = settings.device or backend_of(settings.target).executor
    with_state = any(map(has_state, state.drafts.values()))
    opener = functools.partial(_open, executor, delivery.executable, buckets, with_state)
    return Lowered(delivery.buffer, report, drafts, compilation, delivery.recipe, opener)


def _key(state: State, buckets: Mapping[str, Buckets], settings: Settings) -> Any:
    if settings.device:
        raise NoDigest("what a device does is asked anew each time")
    options = fields_of(settings, "started", "progress")
    drafts = {name: each.draft for name, each in buckets.items()} | state.drafts
    shared = [buffer.names for buffer in state.buffers]
    return options, shared, {name: model_key(draft) for name, draft in drafts.items()}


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
