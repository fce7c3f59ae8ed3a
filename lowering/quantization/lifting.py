"""Give the costliest tensors more bits, until the q/dq graph keeps the model's answers."""

from __future__ import annotations

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node

from fxmend.diagnostics import Target
from fxmend.diagnostics.report import Lifted
from fxmend.diagnostics.wording import counted, place
from fxmend.lowering.quantization.sensitivity import (
    Costs,
    costs_of,
    dequantizes,
    readers_behind,
    shown_at,
)
from fxmend.lowering.recovery.clock import Clock
from fxmend.lowering.scenarios.samples import scenarios
from fxmend.lowering.verification.verdict import Readings, Verdict
from fxmend.lowering.verification.verifier import Verifier
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.marks import Mark, origin_of
from fxmend.passes.graph.ops import CONVOLUTIONS, MOVES, arguments_of, family_of, ops
from fxmend.passes.graph.qdq import Encoding, behind_qdq, is_dq, is_q, operand_of
from fxmend.passes.graph.source import source_of
from fxmend.passes.graph.tensors import bytes_of
from fxmend.runtime.compare import EQUAL_DB

_ROUNDS, _RANKED_SAMPLES = 10, 3
# Above the floor, in dB: the goal, and what a tensor must not hold a result under by itself.
_GOAL_DB, _AIM_DB = 5.0, 15.0
# The bytes that lifts may add for the floor, the goal and the aim: so many, or such a share.
_FOR_FLOOR, _FOR_GOAL, _FOR_AIM = (2**18, 1.0), (2**17, 0.1), (2**14, 0.02)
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
    held_out: Readings = field(default_factory=dict)
    """These are in neither `readings` nor `verdict`, so that they steer nothing."""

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
    quantize: Callable[[Draft, bool], Draft]
    verifier: Verifier
    target: Target
    clock: Clock
    marks: tuple[Mark, ...]
    other_ranges: bool = False
    refused: set[tuple[frozenset[str], Mark]] = field(default_factory=set)

    def mix(self, lifts: tuple[Lift, ...], quantized: Draft | None = None) -> Mix:
        if quantized is None:
            draft = self.floats.fork()
            mark_precisions(draft, precisions_of(lifts, self.target))
            quantized = self.quantize(draft, self.other_ranges)
        readings = self.verifier.simulate(quantized)
        fitted = {sample: reading for sample, reading in readings.items() if not sample.held_out}
        held_out = {sample: reading for sample, reading in readings.items() if sample.held_out}
        verdict = self.verifier.verdict(fitted, "quantize")
        self.clock.note_score(min((output.db for output in verdict.outputs), default=None))
        return Mix(quantized, fitted, verdict, lifts, held_out=held_out)

    def with_best_ranges(self, mix: Mix) -> Mix:
        """Outliers are the signal in some models, and in others they only waste the codes."""
        numbers = self.target.numbers
        if self._is_good(mix) or numbers.activation_bits != 8 or numbers.dynamic or not self.marks:
            return mix
        self.clock.say("quantizing with other ranges")
        self.other_ranges = True
        with contextlib.suppress(Failure), self.clock.running():
            # Clipped values stay clipped, whatever bits they get later.
            if not self.clock.is_over and self._is_good(other := self.mix(())):
                return other
        self.other_ranges = False
        return mix

    def improve(self, mix: Mix, spare_db: float = 0.0, aims: bool = True) -> Mix:
        """Lift until `mix` passes with `spare_db` left. With `aims`, also what is cheap to lift."""
        best, why = mix, f"{_ROUNDS} rounds of giving tensors more bits did not reach the floor"
        if not self.marks:
            return replace(
                mix, why_not_better="mixed precision is switched off, or a recipe decides"
            )
        goal = mix.level + spare_db if spare_db else -math.inf
        with self.clock.running():
            for _ in range(_ROUNDS):
                short = max(self._shortfall(mix), goal - mix.level)
                # The first round of each method is had, however large the model.
                has_time = self.clock.has_time_to_spare or not mix.lifts
                if short <= 0 and not (aims and has_time and self._may_gain(mix)):
                    return mix
                costs = self._costs(mix)
                lifts = self._chosen(mix, costs, short, aims)
                if why_not := self._why_not(lifts, costs, short):
                    why = why_not
                    break
                worst = min(output.db for output in mix.verdict.outputs)
                self.clock.say(
                    f"at {worst:.1f} dB: giving {counted(len(lifts), 'tensor')} more bits"
                )
                mix = self._with(mix, lifts, is_needed=short > 0)
                best = max(mix, best, key=lambda each: (not each.verdict.failure, each.level))
        return replace(best, why_not_better=why) if best.verdict.failure else best

    @property
    def _aim(self) -> float:
        return min(_AIM_DB, self.verifier.limits.least / 2 + 2 * self._goal)

    @property
    def _goal(self) -> float:
        """The user's own tolerance or metric is the goal too."""
        limits = self.verifier.limits
        return _GOAL_DB if limits.leeway and not limits.metric else 0.0

    def _is_good(self, mix: Mix) -> bool:
        return not mix.verdict.failure and not 0 <= mix.verdict.margin < self._goal

    def _shortfall(self, mix: Mix) -> float:
        """In dB. A metric or a wrong integer does not say how far, so the noise is halved."""
        if not mix.verdict.failure:
            return 0.0
        is_known = not mix.verdict.metric and -60 < mix.verdict.margin < 0
        return -mix.verdict.margin if is_known else 3.0

    def _may_gain(self, mix: Mix) -> bool:
        is_tied = any((output.agreement or 1) < 1 for output in mix.verdict.outputs)
        return is_tied or mix.verdict.margin < self._aim + self.verifier.limits.leeway

    def _why_not(self, lifts: list[Lift], costs: Costs, short: float) -> str:
        if short > 0 and costs.clipping.total() > costs.rounding.total():
            where = place(source_of(shown_at(costs.clipping.most_common(1)[0][0])[0]))
            return f"the validation samples leave the calibrated range at {where or 'an input'}"
        if self.clock.is_over:
            return self.clock.why_over
        if lifts:
            return ""
        most = (place(source_of(shown_at(node)[0])) for node, _ in costs.rounding.most_common(3))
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
        typical = (sample for sample in mix.readings if sample.typical)
        worst = sorted(typical, key=lambda sample: mix.readings[sample].db)[:_RANKED_SAMPLES]
        for scenario in scenarios(verifier.samples, verifier.with_state):
            for sample in filter(scenario.__contains__, worst):
                until = scenario[: scenario.index(sample) + 1]
                costs = costs_of(
                    self.floats, mix.draft, until, verifier.comparison.gauges_for(sample)
                )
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
        lack = self._goal - max(0.0, mix.verdict.margin) + short if aims and self._goal else 0
        wished = left * 10 ** (-(lack + 1) / 10) if lack > 0 else math.inf
        aim = 10 ** (-(self.verifier.limits.least + self._aim) / 10) if aims else math.inf
        # An index that tips at a near-tie passes, and still shows. More bits make that rare.
        tips = any(o.db == EQUAL_DB and o.agreement not in (None, 1) for o in mix.verdict.outputs)
        aim /= 1000 if tips else 1
        bits = self.target.numbers.weight_bits or 8
        weights = sum(bytes_of(node) for node in self.floats.stored if node.users) * bits / 32
        added = sum(lift.added_bytes for lift in mix.lifts)
        # Where one tensor drowns the rest, what they cost shows only once it is lifted.
        least = max((step.cost for step in steps), default=0) / 1000
        # The CPU comes last: once what the accelerator can still gain is little.
        resorts = sum(step.cost for step in steps if self._stays(step)) < left / 20
        chosen = []
        for step in sorted(steps, key=lambda s: -s.cost / (s.added_bytes + _FOR_AIM[0])):
            stays = self._stays(step)
            reasons = (
                (left > allowed and (stays or resorts), _FOR_FLOOR),
                (left > wished and stays, _FOR_GOAL),
                (step.cost > aim and stays, _FOR_AIM),
            )
            rooms = [max(free, share * weights) for holds, (free, share) in reasons if holds]
            fits = rooms and (not step.added_bytes or added + step.added_bytes <= rooms[0])
            if fits and step.cost > least:
                chosen.append(replace(step, is_needed=left > allowed))
                left, added = left - step.cost, added + step.added_bytes
        return chosen

    def _stays(self, step: Lift) -> bool:
        """On the accelerator."""
        return step.mark is Mark.WIDE or self.target.has_floats

    def _steps(self, mix: Mix, costs: Counter[Node]) -> Iterator[Lift]:
        done = {(origin, lift.mark) for lift in mix.lifts for origin in lift.origins}
        groups: dict[Node, list[Node]] = {}
        for node in costs:
            groups.setdefault(_first_of_its_encoding(node), []).append(node)
        for first, group in groups.items():
            nodes = {reader for node in group for reader in readers_behind(node)}
            nodes |= {behind_qdq(first)} if is_q(first) and not is_dq(operand_of(first)) else set()
            origins = frozenset(filter(None, map(Mark.ORIGIN.of, nodes)))
            for mark in self.marks:
                is_new = any((origin, mark) not in done for origin in origins)
                helps = mark is Mark.FLOAT or self._widens(first, nodes)
                if is_new and helps and (origins, mark) not in self.refused:
                    cost = max(costs[node] for node in group)
                    yield Lift(self._record(mix.draft, first, nodes, mark), origins, mark, cost)
                    break

    def _widens(self, tensor: Node, readers: set[Node]) -> bool:
        if dequantizes(tensor) and any(family_of(node.target) in _WEIGHTED for node in readers):
            return _bits(tensor) < 8
        return _bits(tensor) < 16 and not self.target.numbers.dynamic

    def _record(self, draft: Draft, tensor: Node, nodes: set[Node], mark: Mark) -> Lifted:
        node, kind = shown_at(tensor)
        floats = self.target.capabilities.floats
        if mark is Mark.WIDE:
            bits, name = 8, "8 bits" if _bits(tensor) < 8 else "16 bits"
        elif self.target.has_floats:
            bits, name = floats.float_bits or 32, floats.name
        else:
            bits, name = 32, "fp32 on the CPU"
        operands = {a for each in nodes for a in each.all_input_nodes if dequantizes(a)}
        weights = [dq for dq in operands if operand_of(dq) in draft.analysis(constants)]
        added = sum(dq.meta["val"].numel() * max(0, bits - _bits(dq)) // 8 for dq in weights)
        return Lifted(
            node=origin_of(node),
            tensor=kind,
            precision=name,
            source=source_of(node),
            added_bytes=added,
        )


def precisions_of(lifts: Iterable[Lift], target: Target) -> dict[str, Any]:
    """As a recipe has them."""
    names = {Mark.WIDE: "wide", Mark.FLOAT: "float" if target.has_floats else "cpu"}
    ordered = sorted(lifts, key=lambda lift: lift.mark is Mark.FLOAT)
    return {origin: names[lift.mark] for lift in ordered for origin in sorted(lift.origins)}


def mark_precisions(draft: Draft, precisions: Mapping[str, str]) -> None:
    marks = {"wide": [Mark.WIDE], "float": [Mark.FLOAT], "cpu": [Mark.FLOAT, Mark.CPU]}
    for node in draft.operations:
        for mark in marks.get(precisions.get(Mark.ORIGIN.of(node), ""), ()):
            mark.set(node, mark.of(node) or _WHY)
    draft.forget()


def _bits(node: Node) -> int:
    """Of the codes of a q or dq node."""
    given = arguments_of(node)
    return (
        8 if given["quant_max"] is None else (given["quant_max"] - given["quant_min"]).bit_length()
    )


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
