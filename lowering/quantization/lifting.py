"""Give the costliest tensors more bits, until the q/dq graph keeps the model's answers."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from torch.fx import Node

from fxmend.diagnostics import Target
from fxmend.diagnostics.report import Lifted
from fxmend.diagnostics.wording import counted, place
from fxmend.lowering.failure import Failure
from fxmend.lowering.quantization.sensitivity import Costs, costs_of
from fxmend.lowering.recovery.clock import Clock
from fxmend.lowering.verification.samples import scenarios
from fxmend.lowering.verification.verdict import Readings, Verdict
from fxmend.lowering.verification.verifier import Verifier
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.marks import Mark, origin_of
from fxmend.passes.graph.ops import CONVOLUTIONS, MOVES, family_of, ops
from fxmend.passes.graph.qdq import Encoding, behind_qdq, is_dq, is_q, operand_of, readers_of
from fxmend.passes.graph.source import source_of
from fxmend.passes.graph.tensors import bytes_of

_ROUNDS, _RANKED_SAMPLES = 10, 3
# A tensor that alone holds a result under the floor plus this is lifted, where that is cheap.
_AIM_DB = 10.0
_FREE_BYTES, _GROWTH = 2**18, 0.5
_WEIGHTED = CONVOLUTIONS | ops("linear embedding")
_WHY = "its rounding costs too much at the outputs"


@dataclass(frozen=True)
class Lift:
    """One tensor's next step: a mark for the model's nodes that write and read it."""

    shown: Lifted
    origins: frozenset[str]
    mark: Mark
    cost: float
    is_needed: bool = True

    @property
    def added_bytes(self) -> int:
        return self.shown.added_bytes


@dataclass(frozen=True)
class Mix:
    """A q/dq graph, the lifts that it was made with, and how it compares with the model."""

    draft: Draft
    readings: Readings
    verdict: Verdict
    lifts: tuple[Lift, ...] = ()
    why_not_better: str = ""

    @property
    def level(self) -> float:
        """To compare two by."""
        noise = sum(10 ** (-r.db / 10) for sample, r in self.readings.items() if sample.typical)
        return -10 * math.log10(noise or 1e-30)

    @property
    def lifted(self) -> list[Lifted]:
        """For the report. A tensor that took two steps has the later one, and the gain of both."""
        found: dict[tuple[str, str], Lifted] = {}
        for shown in (lift.shown for lift in self.lifts):
            before = found.get(key := (shown.node, shown.tensor))
            gain = round(shown.gain_db + (before.gain_db if before else 0), 1)
            found[key] = shown.model_copy(update={"gain_db": gain})
        return list(found.values())


@dataclass
class Lifter:
    """`marks` are the steps that the quantizer can take, cheapest first."""

    floats: Draft
    quantize: Callable[[Draft], Draft]
    verifier: Verifier
    target: Target
    clock: Clock
    marks: tuple[Mark, ...]
    refused: set[tuple[frozenset[str], Mark]] = field(default_factory=set)

    def mix(self, lifts: tuple[Lift, ...], quantized: Draft | None = None) -> Mix:
        if quantized is None:
            draft = self.floats.fork()
            for node in draft.operations:
                for lift in lifts:
                    if Mark.ORIGIN.of(node) in lift.origins:
                        lift.mark.set(node, lift.mark.of(node) or _WHY)
            quantized = self.quantize(draft)
        readings = self.verifier.simulate(quantized)
        verdict = self.verifier.verdict(readings, "quantize", probes=True)
        return Mix(quantized, readings, verdict, lifts)

    def improve(self, mix: Mix, spare_db: float = 0.0, aims: bool = True) -> Mix:
        """Lift until `mix` passes with `spare_db` left. With `aims`, also what is cheap to lift."""
        best, why = mix, f"{_ROUNDS} rounds of giving tensors more bits did not reach the floor"
        if not self.marks:
            return replace(mix, why_not_better="mixed precision is switched off")
        goal = mix.level + spare_db if spare_db else -math.inf
        with self.clock.running():
            for _ in range(_ROUNDS):
                short = max(self._shortfall(mix), goal - mix.level)
                if short <= 0 and not (aims and self._may_gain(mix)):
                    return mix
                costs = self._costs(mix)
                lifts = self._chosen(mix, costs, short, aims)
                if why_not := self._why_not(lifts, costs, short):
                    why = why_not
                    break
                self.clock.say(f"giving {counted(len(lifts), 'tensor')} more bits")
                mix = self._with(mix, lifts, is_needed=short > 0)
                best = max(mix, best, key=lambda each: (not each.verdict.failure, each.level))
        return replace(best, why_not_better=why) if best.verdict.failure else best

    def _shortfall(self, mix: Mix) -> float:
        """In dB. A metric or a wrong integer does not say how far, so the noise is halved."""
        if not mix.verdict.failure:
            return 0.0
        is_known = not mix.verdict.metric and -60 < mix.verdict.margin < 0
        return -mix.verdict.margin if is_known else 3.0

    def _may_gain(self, mix: Mix) -> bool:
        is_tied = any((output.agreement or 1) < 1 for output in mix.verdict.outputs)
        return is_tied or mix.verdict.margin < _AIM_DB + self.verifier.limits.leeway

    def _why_not(self, lifts: list[Lift], costs: Costs, short: float) -> str:
        if short > 0 and costs.clipping.total() > costs.rounding.total():
            where = place(source_of(_shown(costs.clipping.most_common(1)[0][0])))
            return f"the validation samples leave the calibrated range at {where or 'an input'}"
        if self.clock.is_over:
            return f"the search used up its budget of {self.clock.budget:g} s"
        if lifts:
            return ""
        most = (place(source_of(_shown(node))) for node, _ in costs.rounding.most_common(3))
        return "no tensor can get more bits. Most is lost at " + "; ".join(dict.fromkeys(most))

    def _with(self, mix: Mix, lifts: list[Lift], is_needed: bool) -> Mix:
        """Lifts that the quantizer refuses are left out, as are optional ones that do harm."""
        try:
            better = self.mix((*mix.lifts, *lifts))
        except Failure:
            better = None
        gain = better.level - mix.level if better else 0
        if better is None or (not is_needed and (better.verdict.failure or gain < 0)):
            self.refused |= {(lift.origins, lift.mark) for lift in lifts[: max(1, len(lifts) // 2)]}
            return mix
        total = sum(lift.cost for lift in lifts)
        shares = ({"gain_db": min(gain, 99) * lift.cost / total} for lift in lifts)
        gained = (
            replace(lift, shown=lift.shown.model_copy(update=share))
            for lift, share in zip(lifts, shares, strict=True)
        )
        return replace(better, lifts=(*mix.lifts, *gained))

    def _costs(self, mix: Mix) -> Costs:
        """On the worst samples, scaled up where they lose more than the first order foresees."""
        verifier, total = self.verifier, Costs()
        typical = (sample for sample in verifier.samples if sample.typical)
        worst = sorted(typical, key=lambda sample: mix.readings[sample].db)[:_RANKED_SAMPLES]
        for scenario in scenarios(verifier.samples, verifier.with_state):
            for sample in filter(scenario.__contains__, worst):
                until = scenario[: scenario.index(sample) + 1]
                costs = costs_of(self.floats, mix.draft, until, verifier.comparison.gauges)
                foreseen = costs.rounding.total() + costs.clipping.total()
                measured = min(1.0, 10 ** (-mix.readings[sample].db / 10))
                scale = max(1.0, measured / foreseen if foreseen else 1.0) / len(worst)
                total.rounding.update({node: c * scale for node, c in costs.rounding.items()})
                total.clipping.update({node: c * scale for node, c in costs.clipping.items()})
        return total

    def _chosen(self, mix: Mix, costs: Costs, short: float, aims: bool) -> list[Lift]:
        """Those that gain the most for their bytes, until they are enough."""
        steps = list(self._steps(mix, costs.rounding))
        left = sum(step.cost for step in steps)
        allowed = left * 10 ** (-(short + 1) / 10) if short > 0 else math.inf
        aim = 10 ** (-(self.verifier.limits.least + _AIM_DB) / 10) if aims else math.inf
        weights = sum(map(bytes_of, self.floats.stored)) / 4
        room = max(_FREE_BYTES, _GROWTH * weights) - sum(lift.added_bytes for lift in mix.lifts)
        # Where one tensor drowns the rest, what they cost shows only once it is lifted.
        least = max((step.cost for step in steps), default=0) / 1000
        chosen = []
        for step in sorted(steps, key=lambda s: -s.cost / (s.added_bytes + _FREE_BYTES / 16)):
            is_cheap = step.added_bytes <= max(_FREE_BYTES, weights / 50)
            is_wanted = left > allowed or (step.cost > aim and is_cheap)
            if is_wanted and step.cost > least and step.added_bytes <= room:
                chosen.append(replace(step, is_needed=left > allowed))
                left, room = left - step.cost, room - step.added_bytes
        return chosen

    def _steps(self, mix: Mix, costs: Counter[Node]) -> Iterator[Lift]:
        done = {(origin, lift.mark) for lift in mix.lifts for origin in lift.origins}
        groups: dict[Node, list[Node]] = {}
        for node in costs:
            groups.setdefault(_first_of_its_encoding(node), []).append(node)
        for first, group in groups.items():
            nodes = {reader for node in group for reader in readers_of(node)}
            nodes |= {behind_qdq(first)} if is_q(first) and not is_dq(operand_of(first)) else set()
            origins = frozenset(filter(None, map(Mark.ORIGIN.of, nodes)))
            is_weight = is_dq(first) and any(family_of(node.target) in _WEIGHTED for node in nodes)
            for mark in self.marks:
                is_futile = mark is Mark.WIDE and (is_weight or Encoding.of(first).is_wide)
                is_new = any((origin, mark) not in done for origin in origins)
                if is_new and not is_futile and (origins, mark) not in self.refused:
                    added = self._added_bytes(mix.draft, nodes) if mark is Mark.FLOAT else 0
                    cost = max(costs[node] for node in group)
                    yield Lift(self._record(first, mark, added), origins, mark, cost)
                    break

    def _record(self, tensor: Node, mark: Mark, added_bytes: int) -> Lifted:
        node = _shown(tensor)
        kind = "weight" if is_dq(tensor) else "output" if node is behind_qdq(tensor) else "input"
        return Lifted(
            node=origin_of(node),
            tensor=kind,
            precision="16 bits" if mark is Mark.WIDE else self.target.capabilities.floats.name,
            source=source_of(node),
            added_bytes=added_bytes,
        )

    def _added_bytes(self, draft: Draft, nodes: set[Node]) -> int:
        """What the weights of `nodes` grow by in float."""
        width = (self.target.capabilities.floats.float_bits or 32) // 8
        weights = {a for node in nodes for a in node.all_input_nodes if is_dq(a)}
        codes = (operand_of(dq) for dq in weights & draft.analysis(constants))
        return sum(max(0, c.meta["val"].numel() * width - bytes_of(c)) for c in codes)


def _first_of_its_encoding(node: Node) -> Node:
    """A tensor that is only moved keeps its encoding, and was rounded where that began."""
    while is_q(node):
        source = operand_of(node)
        source = operand_of(source) if source.target is operator.getitem else source
        before = source.all_input_nodes[:1] if family_of(source.target) in MOVES else []
        if not before or not is_dq(before[0]) or not is_q(operand_of(before[0])):
            break
        if Encoding.of(before[0]) != Encoding.of(node):
            break
        node = operand_of(before[0])
    return node


def _shown(tensor: Node) -> Node:
    """The node that writes an activation, or the first that reads an input or a weight."""
    writer = behind_qdq(tensor)
    return writer if Mark.ORIGIN.of(writer) else next(iter(readers_of(tensor)), writer)
