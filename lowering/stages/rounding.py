"""Choose better integers than the nearest, before any tensor gets more bits."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from fxmend.diagnostics import FxmendError, InputError
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.recipe import RecipeRounding
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.quantization.mixed_precision import Mix, PrecisionSearch
from fxmend.lowering.stages.candidate import Candidate
from fxmend.lowering.verification.policy import floors_of
from fxmend.lowering.verification.verdict import mean_level
from fxmend.lowering.worker.failure import Failure
from fxmend.rounding.rounder import Rounder
from fxmend.rounding.samples import RoundingSamples

# A graph that lies so far above the default floor is left with the nearest codes.
_AMPLE_DB = 15.0
# Each layer has gained on held-out rows. Activations that still need more bits can hide that at
# the outputs, whose SQNR then moves by chance, up to this much.
_CHANCE_DB = 1.0
_NEEDS_SAMPLES = (
    "The recipe's weights were rounded on calibration samples that are not among those given. Give"
    ' the same samples. Or delete "rounding" and "ranges" from the recipe, for the nearest codes.'
)


def round_weights(candidate: Candidate) -> Candidate:
    """Transform the graph and round its weights anew, unless held-out samples lose by it."""
    method, search, target = candidate.method, candidate.lifter, candidate.method.settings.target
    attempt = method.attempt
    recipe = method.recipe.rounding if method.recipe and method.replays else None
    if not search or attempt.quantizer is not None or (method.replays and not recipe):
        return candidate
    floats = search.floats
    samples = (
        RoundingSamples.named(floats, recipe.samples) if recipe else RoundingSamples.of(floats)
    )
    if not samples:
        raise InputError(_NEEDS_SAMPLES)
    # Methods that share weights must all give them the same codes, or the file holds them twice.
    nearest = search.mix((), candidate.draft) if attempt.is_alone and not recipe else None
    storage = backend_of(target).weight_storage
    rounder = Rounder(floats, samples, target.numbers, storage, attempt.rounded)
    with method.clock.running("better rounding"):
        ample = floors_of(target.numbers).quantized + _AMPLE_DB
        passes = nearest and not nearest.verdict.failure
        if nearest and passes and (nearest.level >= ample or method.clock.must_stop()):
            return replace(candidate, mix=nearest)
        method.clock.say("rounding the weights")
        try:
            return _rounded(replace(candidate, mix=nearest), search, rounder, recipe)
        except FxmendError:
            raise
        except Exception as error:
            note = f"Weights got the nearest codes: {summarize(error)}. That is a bug in fxmend."
            candidate = replace(candidate, notes=(*candidate.notes, note))
    return replace(candidate, mix=nearest)


def _rounded(
    candidate: Candidate, search: PrecisionSearch, rounder: Rounder, recipe: RecipeRounding | None
) -> Candidate:
    """Round the graph as it is, transformed, or both. `candidate.mix` is the one to beat."""
    attempt, numbers, samples = candidate.method.attempt, search.target.numbers, rounder.samples

    def better(best: Candidate, tried: Rounder, least_gain: float) -> Candidate:
        other = replace(search, floats=tried.floats, rounder=tried)
        with contextlib.suppress(Failure):
            mix = other.mix((), None if tried.transforms else candidate.draft.fork())
            if not best.mix or _level(mix, samples) >= _level(best.mix, samples) + least_gain:
                return replace(best, draft=mix.draft, lifter=other, mix=mix)
        return best

    # Ranges that are kept from a recipe are those of the graph as it is.
    if not (recipe.transforms if recipe else attempt.is_alone and not attempt.ranges):
        return better(candidate, rounder, -_CHANCE_DB)
    transformed = rounder.transformed(attempt.shelf.mapped)
    if recipe or numbers.dynamic or not transformed.transforms:
        return better(candidate, transformed, -_CHANCE_DB)
    # Even channels all lie near the end of a fixed range, where unlike inputs are clipped sooner.
    # That risk is taken only for a clear gain.
    even = better(candidate, transformed, _CHANCE_DB)
    if even is candidate or not (candidate.mix and even.mix):
        return better(candidate, rounder, -_CHANCE_DB)
    if _is_beyond_rounding(even.mix, candidate.mix, search):
        return even
    plain = better(candidate, rounder, -_CHANCE_DB)
    is_clear = plain.mix and _level(even.mix, samples) >= _level(plain.mix, samples) + _CHANCE_DB
    return even if is_clear else plain


def _is_beyond_rounding(mix: Mix, nearest: Mix, search: PrecisionSearch) -> bool:
    """Whether `mix` clearly has less noise than `nearest` would have with faultless weights."""
    levels = (
        mix.level - _CHANCE_DB,
        nearest.level,
        mean_level(search.with_exact_activations(nearest)),
    )
    noise, before, of_weights = (10 ** (-level / 10) for level in levels)
    return noise <= before - of_weights


def _level(mix: Mix, samples: RoundingSamples) -> float:
    """Score on all calls that rounding was not fitted to: one held-out row is mostly luck."""
    fitted = {id(call) for place, call in enumerate(samples.calls) if place not in samples.held_out}
    unseen = {s: reading for s, reading in mix.readings.items() if id(s.inputs) not in fitted}
    return mean_level(unseen or mix.readings)
