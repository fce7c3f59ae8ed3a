"""Notice where a recipe's ranges do not fit the user's samples, though no digest says so."""

from __future__ import annotations

from dataclasses import replace

from fxmend.lowering.quantization.ranges import tensor_of
from fxmend.lowering.recovery.replay import require_known
from fxmend.lowering.stages.candidate import Candidate
from fxmend.lowering.stages.quantize import calibrate
from fxmend.lowering.stages.rounding import round_weights

# Calibrating on other samples of the same kind moves the SQNR by less than this.
_NOTABLE_DB = 3.0
# A recipe without digests cannot tell training from an edit, so only a large loss overrules it.
_STALE_DB = 10.0


def calibrate_or_replay(repaired: Candidate) -> Candidate:
    """Calibrate, with the recipe's ranges unless they are stale.

    Ranges that were made for these very weights may be the user's own edit. They stay, with a note.
    """
    method, verifier, replayed = repaired.method, repaired.verifier, _quantized(repaired)
    has_choice = method.replays and method.attempt.ranges and method.original.model.calibration
    if not (has_choice and method.recipe and verifier) or replayed.refusal:
        return replayed
    afresh = replace(method, attempt=replace(method.attempt, ranges={}))
    fresh = _quantized(replace(repaired, method=afresh))
    worst = [
        min(r.db for r in verifier.simulate(each.draft).values()) for each in (fresh, replayed)
    ]
    if (loss := worst[0] - worst[1]) <= _NOTABLE_DB:
        return replayed
    note = f"The recipe's ranges lose {loss:.0f} dB against those of the calibration samples"
    if method.recipe.nodes or loss < _STALE_DB:
        note += ". Delete them from the recipe to calibrate again."
        return replace(replayed, notes=(*replayed.notes, note))
    return replace(fresh, notes=(*fresh.notes, f"{note}, so they were calibrated again."))


def _quantized(repaired: Candidate) -> Candidate:
    """Calibrate and round, and check that each of the recipe's ranges found its tensor."""
    candidate = round_weights(calibrate(repaired))
    given, draft = set(map(tensor_of, repaired.method.attempt.ranges)), candidate.draft
    known = [*map(tensor_of, draft.model.ranges), *(node.name for node in draft.graph.nodes)]
    if candidate.refusal or not (unused := sorted(given.difference(known))):
        return candidate
    if repaired.method.replays and not candidate.is_rewritten:
        require_known(given, known, "a range")
    note = f"The recipe's ranges for {', '.join(unused)} fit no tensor of the repaired graph."
    return replace(candidate, notes=(*candidate.notes, note))
