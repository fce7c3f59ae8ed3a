"""Improve a lowering in ways that no bisection finds: finer activations, and fewer fallbacks."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from fxmend.lowering.compiler.attempt import Result
from fxmend.lowering.recovery.clock import GaveUp
from fxmend.lowering.recovery.fixes import FINER
from fxmend.lowering.recovery.locate import around
from fxmend.lowering.recovery.search import Recovery, Search
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.forms.alternatives import is_coarse
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constants

Solution = tuple[Draft, Result]
# A result with a lower SQNR is no matter of rounding.
_ROUNDING_DB = 6
# A result that passes by less than this may fail on other inputs.
_THIN_MARGIN_DB = 6
_LEAST_GAIN_DB = 2
_REFINING, _DELEGATING = "trying finer activations", "the search for forms that are delegated"


def with_finer_activations(search: Search[Result], failure: Failure) -> Solution | None:
    """Answer a loss of precision with finer activations. They stay if the loss is then smaller."""
    before = search.recoveries
    if failure.db is None or failure.db < _ROUNDING_DB or not _refine(search, failure):
        return None
    try:
        return search.attempt_model()
    except Failure as left:
        if left.db is not None and left.db > failure.db + _LEAST_GAIN_DB:
            search.failure = left
        else:
            search.recoveries = before
    return None


def with_wider_margin(search: Search[Result], solution: Solution) -> Solution:
    """Give finer activations to a program that passes only narrowly."""
    before, margin = search.recoveries, solution[1].verdict.margin
    failure = Failure("execute", "precision", f"it passes by only {margin:.1f} dB")
    with contextlib.suppress(Failure, GaveUp), search.clock.running(_REFINING):
        if margin < _THIN_MARGIN_DB and _refine(search, failure):
            finer = search.attempt_model()
            if finer[1].verdict.margin >= margin + _LEAST_GAIN_DB:
                return finer
    search.recoveries = before
    return solution


def with_fewer_fallbacks(
    search: Search[Result], solution: Solution, refused: Mapping[str, str]
) -> Solution:
    """Try rewrites of the nodes that the backend refused, which are given with its reasons."""
    before, tried = dict(search.recoveries), set()
    with contextlib.suppress(Failure, GaveUp), search.clock.running(_DELEGATING):
        for node in (unit for unit in search.units if unit.name in refused):
            if node not in search.recoveries and search.signature(node) not in tried:
                tried.add(search.signature(node))
                is_constant = node in search.draft.analysis(constants)
                units = around(node, search.units) if is_constant else [node]
                failure = Failure("lower", "fallback", refused[node.name])
                search.try_rewrites(units, [node], failure, among=refused)
        if search.recoveries != before:
            better = search.attempt_model()
            if search.fallbacks(better[1]) < search.fallbacks(solution[1]):
                return better
    search.recoveries = before
    return solution


def _refine(search: Search[Result], failure: Failure) -> bool:
    """Replace all coarse activations. Their errors add up over a model, so no subgraph shows it."""
    open_units = (unit for unit in search.units if unit not in search.recoveries)
    coarse = [unit for unit in open_units if is_coarse(search.engine.call(unit, search.draft))]
    if coarse:
        with search.clock.running(_REFINING):
            search.clock.start_probe(f"all operators, {len(coarse)} of them finer", failure)
        search.recoveries = search.recoveries | dict.fromkeys(coarse, Recovery(FINER, failure))
    return bool(coarse)
