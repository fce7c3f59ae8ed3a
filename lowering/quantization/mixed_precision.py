"""Mixed precision: lift the most sensitive tensors to more bits, until the outputs are accurate."""

from __future__ import annotations

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node

from fxmend.cost.estimate import time_shares
from fxmend.diagnostics import Target
from fxmend.diagnostics.report import ASKED_SHARE, Lifted
from fxmend.diagnostics.wording import counted, place
from fxmend.lowering.quantization.sensitivity import (
    Sensitivities,
    sensitivities_of,
    shown_at,
    without_rounding,
)
from fxmend.lowering.recovery.clock import Clock
from fxmend.lowering.scenarios.samples import GraphSession, scenarios
from fxmend.lowering.verification.verdict import Readings, Verdict, mean_level
from fxmend.lowering.verification.verifier import Verifier
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.graph import qdq
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.marks import Mark, origin_of
from fxmend.passes.graph.ops import CONVOLUTIONS, MOVES, family_of, ops
from fxmend.passes.graph.precisions import work_by_origin
from fxmend.passes.graph.qdq import Encoding, bits_of, dequantizes, is_dq, is_q, operand_of
from fxmend.passes.graph.source import source_of
from fxmend.passes.graph.tensors import bytes_of
from fxmend.rounding.rounder import Rounder
from fxmend.runtime.compare import EQUAL_DB

_ROUNDS, _RANKED_SAMPLES, _SLIGHT_DB, _CLEAR_DB = 10, 3, 0.5, 1.0
# Beyond the floor, lifts try for a goal so many dB above it. They then aim for no single tensor to
# hold an output within the second figure of the floor.
_GOAL_DB, _AIM_DB = 5.0, 15.0
# The bytes that lifts may add for the floor, the goal and the aim: so many, or such a share.
_FOR_FLOOR, _FOR_GOAL, _FOR_AIM = (2**18, 1.0), (2**17, 0.1), (2**14, 0.02)
# Where the asked share of multiply-adds is missed even without lifts, they may take so many more.
_FURTHER_WORK = 0.1
_WEIGHTED = CONVOLUTIONS | ops("linear embedding")
_WHY = "its rounding costs too much at the outputs"


@dataclass(frozen=True)
class Lift:
    """More bits for one tensor, as a mark for the model's nodes that write and read it."""

    shown: Lifted
    origins: frozenset[str]
    mark: Mark
    cost: float
    """The noise that the tensor adds to the outputs, as a share of their power."""
    is_needed: bool = True
    """Whether the floor needs it."""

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
    """These are in neither `readings` nor `verdict`, so that no choice depends on them."""
    rounded: Mapping[str, int] = field(default_factory=dict)
    """For each method of rounding, the places that it improved."""

    @property
    def level(self) -> float:
        return mean_level(self.readings)

    @property
    def lifted(self) -> list[Lifted]:
        """List the lifts for the report. Of two for one tensor, the later has the gain of both."""
        found: dict[tuple[str, str], Lifted] = {}
        for shown in (lift.shown for lift in self.lifts):
            before = found.get(key := (shown.node, shown.tensor))
            gain = round(shown.gain_db + (before.gain_db if before else 0), 1)
            found[key] = shown.model_copy(update={"gain_db": gain})
        return list(found.values())


@dataclass
class PrecisionSearch:
    """The search for precisions. `marks` are the quantizer's kinds of lift, cheapest first."""

    floats: Draft
    quantize: Callable[[Draft, bool], Draft]
    verifier: Verifier
    target: Target
    clock: Clock
    marks: tuple[Mark, ...]
    spare_bytes: int | None = None
    """Under a size limit, what lifts may add to the file. They then use all of it."""
    rounder: Rounder | None = None
    other_ranges: bool = False
    refused: set[tuple[frozenset[str], Mark]] = field(default_factory=set)

    def mix(self, lifts: tuple[Lift, ...], quantized: Draft | None = None) -> Mix:
        """Quantize with these lifts, unless that is done, then round the weights and simulate."""
        if quantized is None:
            draft = self.floats.fork()
            mark_precisions(draft, precisions_of(lifts, self.target))
            quantized = self.quantize(draft, self.other_ranges)
        rounded = self.rounder.improve(quantized) if self.rounder else {}
        readings = self.verifier.simulate(quantized)
        fitted = {sample: reading for sample, reading in readings.items() if not sample.held_out}
        held_out = {sample: reading for sample, reading in readings.items() if sample.held_out}
        verdict = self.verifier.verdict(fitted, "quantize")
        self.clock.note_score(min((output.db for output in verdict.outputs), default=None))
        return Mix(quantized, fitted, verdict, lifts, held_out=held_out, rounded=rounded)

    def with_exact_activations(self, mix: Mix) -> Readings:
        """Simulate what the weights alone lose, which no range or width of activations mends."""
        readings = self.verifier.simulate(mix.draft, GraphSession(mix.draft, step=without_rounding))
        return {sample: reading for sample, reading in readings.items() if not sample.held_out}

    def with_best_ranges(self, mix: Mix) -> Mix:
        """Try min-max ranges in place of clipped ones, or the reverse. Outliers may be signal."""
        numbers = self.target.numbers
        if self._is_good(mix) or numbers.activation_bits != 8 or numbers.dynamic:
            return mix
        needs_lifts = mix.verdict.failure and self.marks
        if needs_lifts and self.verifier.verdict(self.with_exact_activations(mix)).failure:
            return mix
        self.clock.say("quantizing with other ranges")
        self.other_ranges = True
        with contextlib.suppress(Failure), self.clock.running():
            other = mix if self.clock.must_stop() else self.mix(())
            # Clipped values stay clipped, whatever bits they get later.
            if other.level > mix.level + _CLEAR_DB and not (other.verdict.failure and self.marks):
                return other
        self.other_ranges = False
        return mix

    def improve(self, mix: Mix, spare_db: float = 0.0, aims: bool = True) -> Mix:
        """Lift until `mix` passes and has gained `spare_db`. With `aims`, go on while cheap."""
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
                may_gain = self.spare_bytes or (aims and self._may_gain(mix))
                if short <= 0 and not (has_time and may_gain):
                    return mix
                costs = self.sensitivities(mix)
                lifts = self._chosen(mix, costs, short, aims)
                if why_not := self._why_not(lifts, costs, short):
                    why = why_not
                    break
                is_optional = short <= 0 and not self.spare_bytes
                left = 1 - sum(lift.cost for lift in lifts) / costs.rounding.total()
                if is_optional and left > 10 ** (-_SLIGHT_DB / 10):
                    break  # so slight a gain is worth neither a round nor the bytes
                worst = min(output.db for output in mix.verdict.outputs)
                self.clock.say(
                    f"at {worst:.1f} dB: giving {counted(len(lifts), 'tensor')} more bits"
                )
                before, mix = mix, self._with(mix, lifts, is_needed=short > 0)
                # A further round costs as much as this one, and would gain still less.
                is_slight = mix.level != before.level and mix.level < before.level + _SLIGHT_DB
                aims = aims and not (is_slight and short <= 0)
                if is_slight and is_optional and any(lift.added_bytes for lift in lifts):
                    return before
                best = max(mix, best, key=lambda each: (not each.verdict.failure, each.level))
        return replace(best, why_not_better=why) if best.verdict.failure else best

    @property
    def _aim(self) -> float:
        return min(_AIM_DB, self.verifier.limits.least / 2 + 2 * self._goal)

    @property
    def _goal(self) -> float:
        """The goal in dB above the floor. A user's own tolerance or metric has none above it."""
        limits = self.verifier.limits
        return _GOAL_DB if limits.leeway and not limits.metric else 0.0

    def _is_good(self, mix: Mix) -> bool:
        return not mix.verdict.failure and not 0 <= mix.verdict.margin < self._goal

    def _shortfall(self, mix: Mix) -> float:
        """Give the dB that are missing. Where a metric or an integer fails, halve the noise."""
        if not mix.verdict.failure:
            return 0.0
        is_known = not mix.verdict.metric and -60 < mix.verdict.margin < 0
        return -mix.verdict.margin if is_known else 3.0

    def _may_gain(self, mix: Mix) -> bool:
        is_tied = any((output.agreement or 1) < 1 for output in mix.verdict.outputs)
        return is_tied or mix.verdict.margin < self._aim + self.verifier.limits.leeway

    def _why_not(self, lifts: list[Lift], costs: Sensitivities, short: float) -> str:
        if short > 0 and costs.clipping.total() > costs.rounding.total():
            where = place(source_of(shown_at(costs.clipping.most_common(1)[0][0])[0]))
            return f"the validation samples leave the calibrated range at {where or 'an input'}"
        if self.clock.must_stop():
            return self.clock.why_over
        if lifts:
            return ""
        most = (place(source_of(shown_at(node)[0])) for node, _ in costs.rounding.most_common(3))
        within = "" if self.spare_bytes is None else " within max_bytes"
        where = "; ".join(dict.fromkeys(most))
        return f"no tensor can get more bits{within}. Most is lost at {where}"

    def _with(self, mix: Mix, lifts: list[Lift], is_needed: bool) -> Mix:
        """Lifts that the quantizer refuses are left out, as are optional ones that do harm."""
        try:
            better = self.mix((*mix.lifts, *lifts))
        except Failure:
            better = None
        gain = better.level - mix.level if better else 0
        if better is None or (not is_needed and (better.verdict.failure or gain < -_SLIGHT_DB)):
            self.refused |= {(lift.origins, lift.mark) for lift in lifts[: max(1, len(lifts) // 2)]}
            return mix
        total = sum(lift.cost for lift in lifts)
        shares = ({"gain_db": min(gain, 99) * lift.cost / total} for lift in lifts)
        gained = (
            replace(lift, shown=lift.shown.model_copy(update=share))
            for lift, share in zip(lifts, shares, strict=True)
        )
        return replace(better, lifts=(*mix.lifts, *gained))

    def sensitivities(self, mix: Mix) -> Sensitivities:
        """Take the sensitivities on the worst samples, scaled up to the noise that was measured."""
        verifier, total = self.verifier, Sensitivities()
        typical = (sample for sample in mix.readings if sample.typical)
        worst = sorted(typical, key=lambda sample: mix.readings[sample].db)[:_RANKED_SAMPLES]
        for run in scenarios(verifier.samples, verifier.with_state):
            some = [sample for sample in worst if sample in run]
            for sample, costs in sensitivities_of(
                self.floats, mix.draft, run, some, verifier.comparison
            ):
                foreseen = costs.rounding.total() + costs.clipping.total()
                measured = min(1.0, 10 ** (-mix.readings[sample].db / 10))
                scale = max(1.0, measured / foreseen if foreseen else 1.0) / len(worst)
                total.rounding.update({node: c * scale for node, c in costs.rounding.items()})
                total.clipping.update({node: c * scale for node, c in costs.clipping.items()})
        return total

    def _chosen(self, mix: Mix, costs: Sensitivities, short: float, aims: bool) -> list[Lift]:
        """Choose the lifts that gain the most for their bytes and time, until they suffice."""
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
        work, total = work_by_origin(mix.draft, self.target)
        # What the floor may yet need comes first.
        spare_work = 0.0 if short > 0 else _spare_work(mix, work.total(), total)
        # Even a lift that takes neither bytes nor multiply-adds brings conversions.
        overhead = 1 / max(4, 4 * len(work))
        times = time_shares(mix.draft, self.target)

        def price(step: Lift) -> float:
            time = sum(times[origin] for origin in step.origins)
            return overhead + step.added_bytes / max(weights, _FOR_FLOOR[0]) + time

        chosen = []
        for step in sorted(steps, key=lambda step: -step.cost / price(step)):
            stays, own_work = self._stays(step), sum(work[origin] for origin in step.origins)
            is_cheap = stays and own_work <= spare_work
            reasons = (
                (left > allowed and (stays or resorts), _FOR_FLOOR),
                (left > wished and is_cheap, _FOR_GOAL),
                (step.cost > aim and is_cheap, _FOR_AIM),
            )
            rooms = [max(free, share * weights) for holds, (free, share) in reasons if holds]
            if self.spare_bytes is not None and (rooms or (stays and step.added_bytes)):
                rooms = [self.spare_bytes]
            fits = rooms and (not step.added_bytes or added + step.added_bytes <= rooms[0])
            if fits and (step.cost > least or (self.spare_bytes and step.cost)):
                shown = step.shown.model_copy(update={"multiply_adds": own_work})
                chosen.append(replace(step, shown=shown, is_needed=left > allowed))
                left, added = left - step.cost, added + step.added_bytes
                spare_work = max(0.0, spare_work - own_work)
                work = Counter({key: n for key, n in work.items() if key not in step.origins})
        return chosen

    def _stays(self, step: Lift) -> bool:
        """Whether the lifted nodes stay on the accelerator."""
        return step.mark is Mark.WIDE or self.target.has_floats

    def _steps(self, mix: Mix, costs: Counter[Node]) -> Iterator[Lift]:
        done = {(origin, lift.mark) for lift in mix.lifts for origin in lift.origins}
        groups: dict[Node, list[Node]] = {}
        for node in costs:
            groups.setdefault(_first_of_its_encoding(node), []).append(node)
        for first, group in groups.items():
            nodes = {reader for node in group for reader in qdq.readers_behind(node)}
            if is_q(first) and not is_dq(operand_of(first)):
                nodes.add(qdq.behind_qdq(first))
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
            # A table with one scale gains one for each row, or else 16 bits.
            is_table = any(family_of(node.target) in ops("embedding") for node in readers)
            is_coarse = is_table and is_dq(tensor) and Encoding.of(tensor).is_plain
            return bits_of(tensor) < (16 if is_coarse else 8)
        return bits_of(tensor) < 16 and not self.target.numbers.dynamic

    def _record(self, draft: Draft, tensor: Node, nodes: set[Node], mark: Mark) -> Lifted:
        node, kind = shown_at(tensor)
        floats = self.target.capabilities.floats
        if mark is Mark.WIDE:
            bits, name = 8, "8 bits" if bits_of(tensor) < 8 else "16 bits"
        elif self.target.has_floats:
            bits, name = floats.float_bits or 32, floats.name
        else:
            bits, name = 32, "fp32 on the CPU"
        operands = {a for each in nodes for a in each.all_input_nodes if dequantizes(a)}
        weights = [dq for dq in operands if operand_of(dq) in draft.analysis(constants)]
        added = sum(dq.meta["val"].numel() * max(0, bits - bits_of(dq)) // 8 for dq in weights)
        return Lifted(
            node=origin_of(node),
            tensor=kind,
            precision=name,
            source=source_of(node),
            added_bytes=added,
        )


def _spare_work(mix: Mix, asked: int, total: int) -> float:
    """Count the multiply-adds that lifts beyond the floor may still take from the `asked` ones."""
    unlifted = asked + sum(lift.shown.multiply_adds for lift in mix.lifts)
    # The head of a small language model, which always has 8 bits, can be most of its work.
    was_met = unlifted >= ASKED_SHARE * total
    return max(0.0, asked - (ASKED_SHARE * total if was_met else unlifted - _FURTHER_WORK * total))


def precisions_of(lifts: Iterable[Lift], target: Target) -> dict[str, Any]:
    """Give the precision of each lifted node, as a recipe holds it."""
    names = {Mark.WIDE: "wide", Mark.FLOAT: "float" if target.has_floats else "cpu"}
    ordered = sorted(lifts, key=lambda lift: lift.mark is Mark.FLOAT)
    return {origin: names[lift.mark] for lift in ordered for origin in sorted(lift.origins)}


def mark_precisions(draft: Draft, precisions: Mapping[str, str]) -> None:
    marks = {"wide": [Mark.WIDE], "float": [Mark.FLOAT], "cpu": [Mark.FLOAT, Mark.CPU]}
    for node in draft.operations:
        for mark in marks.get(precisions.get(Mark.ORIGIN.of(node), ""), ()):
            mark.set(node, mark.of(node) or _WHY)
    draft.forget()


def _first_of_its_encoding(node: Node) -> Node:
    """A tensor that is only moved keeps its encoding, and was rounded where that began."""
    while is_q(node):
        source = operand_of(node)
        source = operand_of(source) if source.target is operator.getitem else source
        moves = family_of(source.target) in MOVES or qdq.is_transparent(source)
        before = source.all_input_nodes[:1] if moves and not is_dq(source) else []
        if not before or not is_dq(before[0]) or not is_q(operand_of(before[0])):
            break
        if Encoding.of(before[0]) != Encoding.of(node):
            break
        node = operand_of(before[0])
    return node
