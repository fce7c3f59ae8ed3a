"""Tell before any search whether the widest precision of the chip could reach the floor."""

from __future__ import annotations

import itertools
import operator

from fxmend.diagnostics.wording import place
from fxmend.lowering.quantization.mixed_precision import Mix, PrecisionSearch
from fxmend.lowering.quantization.sensitivity import shown_at, without_rounding
from fxmend.lowering.scenarios.samples import GraphSession
from fxmend.lowering.verification.noise import rounding_to_fp16
from fxmend.passes.graph.qdq import dequantizes
from fxmend.passes.graph.source import source_of

# So many layers may go to the CPU for their weights' sake. More is no lowering for the chip.
_FEW_LAYERS, _LAYERS_NAMED = 8, 3


def why_beyond_reach(search: PrecisionSearch, mix: Mix) -> str | None:
    """Simulate the widest precision, and say where the error grows if even that falls short."""
    target, verifier, floats = search.target, search.verifier, search.floats
    if not (mix.verdict.failure and search.marks) or target.numbers.weight_bits != 8:
        return None
    # fp16 is finer, and 16-bit codes hold values that overflow it, so either may do.
    sessions = {"16a8w": GraphSession(mix.draft, step=without_rounding)}
    if target.has_floats:
        if target.capabilities.floats.float_bits != 16:
            return None
        sessions = {"fp16": GraphSession(floats, rounding_to_fp16(floats)), **sessions}
    margins = {}
    for name, session in sessions.items():
        readings = verifier.simulate(mix.draft, session)
        widest = verifier.verdict({s: r for s, r in readings.items() if not s.held_out}, "quantize")
        if not (widest.failure and widest.failure.kind == "precision" and widest.margin < 0):
            return None
        margins[name] = widest.margin
    name, margin = max(margins.items(), key=operator.itemgetter(1))
    costs = search.sensitivities(mix).rounding.most_common()
    if not target.has_floats:
        costs = [(node, cost) for node, cost in costs if dequantizes(node)]
        needed = sum(cost for _, cost in costs) * (1 - 10 ** (margin / 10))
        gains = itertools.accumulate(cost for _, cost in costs)
        if sum(gain < needed for gain in gains) < _FEW_LAYERS:
            return None
    layers = dict.fromkeys(place(source_of(shown_at(node)[0])) for node, _ in costs)
    return (
        f"even {name}, the widest precision of {target.soc}, misses the floor by"
        f" {-margin:.1f} dB. The error grows most at {'; '.join([*layers][:_LAYERS_NAMED])}"
    )
