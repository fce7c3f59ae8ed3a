"""Say where a recipe's ranges no longer fit the model or its samples."""

from __future__ import annotations

from dataclasses import replace

from fxmend.lowering.stages.candidate import Candidate

# Calibrating on other samples of the same kind moves the SQNR by less than this.
_NOTABLE_DB = 3.0
_RETRAINED = "The weights have changed since the recipe was made, so its ranges "
_NEW_RANGES = "were calibrated again."
_OLD_RANGES = "may be stale. Give calibration data, and they are calibrated again."


def note_stale_ranges(candidate: Candidate) -> Candidate:
    """Ranges for the same weights may be the user's own edit, so they stay and get a note."""
    method, lifter, note = candidate.method, candidate.lifter, None
    if method.has_stale_ranges:
        note = _RETRAINED + (_OLD_RANGES if method.attempt.ranges else _NEW_RANGES)
    elif method.attempt.ranges and method.original.model.calibration and lifter:
        fresh = lifter.verifier.simulate(replace(method.attempt, ranges={}).quantize(lifter.floats))
        worst = [min(r.db for r in each.values()) for each in (fresh, candidate.simulated)]
        if (loss := worst[0] - worst[1]) > _NOTABLE_DB:
            note = (
                f"The recipe's ranges are stale: they lose {loss:.0f} dB against those of the"
                " calibration samples. Delete them from the recipe to calibrate again."
            )
    return replace(candidate, notes=(*candidate.notes, note)) if note else candidate
