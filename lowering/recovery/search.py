"""The recovery loop: try the whole, find the nodes at fault, cure them, and try again."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch.fx import Node

from fxmend.diagnostics import Target
from fxmend.lowering.failure import Failure
from fxmend.lowering.recovery.cures import Cure, forms, last_resorts
from fxmend.lowering.recovery.cut import Cutter, is_unit
from fxmend.lowering.recovery.locate import across_middle, around, near_suspect, shrink
from fxmend.lowering.trial import Calls
from fxmend.passes.call import Call
from fxmend.passes.draft import Draft
from fxmend.passes.encodings import encode_new_tensors
from fxmend.passes.engine import Engine
from fxmend.passes.evaluate import NoValues, constants
from fxmend.passes.marks import Mark
from fxmend.passes.qdq import behind_qdq
from fxmend.passes.rewrite import Declined
from fxmend.passes.rule import Rule
from fxmend.passes.tensors import describe

T = TypeVar("T")
# A loss of precision that needs more nodes than this to show has built up over the whole model.
_WIDEST_LOSS = 24


class GaveUp(Exception):
    """The search ends without a result. `nodes` are the fewest that were seen to fail."""

    def __init__(self, why: str, failure: Failure, nodes: Sequence[Node] = ()) -> None:
        super().__init__(why)
        self.failure, self.nodes = failure, nodes


class Clock:
    """The time that searches may take. It runs from the first failure."""

    def __init__(self, budget: float, progress: Callable[[str], None] | None) -> None:
        self.budget, self.say = budget, progress or (lambda _: None)
        self.probes = 0

    @functools.cached_property
    def deadline(self) -> float:
        return time.monotonic() + self.budget

    def start_probe(self, what: str, failure: Failure) -> None:
        if self.deadline <= time.monotonic():
            raise GaveUp(f"the search used up its budget of {self.budget:g} s", failure)
        self.probes += 1
        self.say(f"probe {self.probes}: {what}")


@dataclass(frozen=True)
class Fault:
    cure: Cure
    failure: Failure


class Search(Generic[T]):
    """`attempt(draft, calls)` returns a result or raises a `Failure`. The draft is never changed.

    `resort` is the mark for nodes that no rewrite mends, and `leaves(result)` counts the operators
    that a result has off the accelerator.
    """

    def __init__(
        self,
        draft: Draft,
        calls: Calls,
        attempt: Callable[[Draft, Calls], T],
        leaves: Callable[[T], int],
        resort: Mark,
        target: Target,
        rules: Sequence[Rule],
        clock: Clock,
    ) -> None:
        self.draft, self.calls, self.attempt, self.leaves = draft, calls, attempt, leaves
        self.resort, self.target, self.clock = resort, target, clock
        self.engine = Engine(rules, target)
        self.units = [node for node in draft.calls if is_unit(node)]
        self.faults: dict[Node, Fault] = {}
        self.failure = Failure("lower", "fallback", "")
        for node in draft.calls:
            Mark.NODE.set(node, node.name)

    def run(self, on_first_failure: Callable[[Failure], None]) -> tuple[Draft, T]:
        """The cured draft and its result."""
        rounds = 0
        before: dict[Node, Fault] = {}
        doubtful: set[Node] = set()
        while True:
            whole = self.whole()
            try:
                result = self.attempt(whole, self.calls)
            except Failure as failure:
                if failure.message == self.failure.message:
                    doubtful |= self.faults.keys() - before.keys()
                self.failure = failure
            else:
                return self._without(doubtful) or (whole, result)
            if not rounds:
                on_first_failure(self.failure)
            rounds += 1
            self.clock.say(f"{self.failure}; looking for the node")
            before = dict(self.faults)
            self._settle(self.units, self.failure, sweep=rounds > 1)
            if self.faults == before:
                raise GaveUp("no part of the graph fails by itself", self.failure)

    def _without(self, doubtful: set[Node]) -> tuple[Draft, T] | None:
        """A mark that left the whole failing as before may have mended only a piece's edge."""
        before = self.faults
        self.faults = {n: f for n, f in before.items() if n not in doubtful or not f.cure.mark}
        if self.faults != before:
            with contextlib.suppress(Failure):
                return (whole := self.whole()), self.attempt(whole, self.calls)
        self.faults = before
        return None

    def win_back(self, draft: Draft, result: T, refused: dict[str, str]) -> tuple[Draft, T]:
        """Try other forms of the nodes that the backend left, given with its reasons."""
        before, tried = dict(self.faults), set()
        try:
            for node in self.units:
                if node.name in refused and node not in self.faults and _kind(node) not in tried:
                    tried.add(_kind(node))
                    failure = Failure("lower", "fallback", refused[node.name])
                    near = around(node, self.units) if self._is_constant(node) else [node]
                    self._try_forms(near, [node], failure, most_left=0, twins=refused)
            if self.faults != before:
                whole = self.whole()
                if self.leaves(better := self.attempt(whole, self.calls)) < self.leaves(result):
                    return whole, better
        except (Failure, GaveUp):
            pass
        self.faults = before
        return draft, result

    def whole(self) -> Draft:
        return self._cured(self.draft.fork(), {}) if self.faults else self.draft

    def probe(self, units: Sequence[Node]) -> Failure | None:
        outcome = self._outcome(units, {})
        return outcome if isinstance(outcome, Failure) else None

    @functools.cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.draft, self.calls or [self.draft.subject.inputs or ()])

    def _outcome(self, units: Sequence[Node], trying: dict[Node, Fault]) -> Failure | int | None:
        """How a piece fails, or how many operators it leaves; None where it cannot be made."""
        try:
            piece = (
                (self.draft.fork(), self.calls) if units is self.units else self.cutter.cut(units)
            )
            if piece is None:
                return None
            cured = self._cured(piece[0], trying)
        except Exception:
            return None
        doing = next((f", {fault.cure.description}" for fault in trying.values()), "")
        self.clock.start_probe(f"{len(units)} of {len(self.units)} operators{doing}", self.failure)
        try:
            return self.leaves(self.attempt(cured, piece[1] if self.calls else []))
        except Failure as failure:
            return failure

    def _cured(self, draft: Draft, trying: dict[Node, Fault]) -> Draft:
        faults = {node.name: fault for node, fault in (self.faults | trying).items()}
        for node in draft.calls:
            if (fault := faults.get(node.name)) and not node._erased:
                try:
                    fault.cure.apply(Call(node, draft, self.target), str(fault.failure))
                except (Declined, NoValues):
                    if any(node.name == tried.name for tried in trying):
                        raise
        if draft.changed:
            encode_new_tensors(draft)
            draft.forget()
            self.engine.repair(draft)
        return draft

    def _settle(self, units: list[Node], failure: Failure, sweep: bool) -> None:
        """Cure a failing stretch. Both halves are searched, so one pass finds many faults."""
        before = dict(self.faults)
        for suspect in self._suspects(units, failure):
            if stretch := near_suspect(suspect, units, self.probe):
                self._cure(*stretch)
                if not sweep or len(stretch[0]) == len(units):
                    return
                break
        if len(units) > 1:
            middle = len(units) // 2
            for half in (units[:middle], units[middle:]):
                if found := self.probe(half):
                    self._settle(half, found, sweep=True)
        if self.faults != before:
            return
        units, failure = across_middle(units, failure, self.probe)
        if failure.kind == "precision" and len(units) > _WIDEST_LOSS:
            raise GaveUp("the loss builds up over many operators", failure)
        self._cure(*shrink(units, failure, self.probe))

    def _suspects(self, units: list[Node], failure: Failure) -> list[Node]:
        """The nodes that the failure names, then those on the same line as a node already cured."""
        by_name = {unit.name: unit for unit in units}
        named = [by_name[name] for name in failure.suspects if name in by_name]
        lines = {_line(node) for node in self.faults}
        return (named + [u for u in units if u not in self.faults and _line(u) in lines])[:2]

    def _cure(self, units: list[Node], failure: Failure) -> None:
        """Cure the fewest nodes that fail together. The last is where results first diverge."""
        order = sorted(units, key=lambda unit: (unit.name in failure.suspects, unit), reverse=True)
        del order[4:]
        if self._try_forms(units, order, failure, most_left=0):
            return
        for resort in last_resorts(self.resort):
            if any(self._try(units, [node], Fault(resort, failure)) for node in order):
                return
        region = units
        for _ in range(2):
            for resort in last_resorts(self.resort):
                is_new = len(region) > 1 and len(region) <= max(8, len(self.units) // 2)
                if is_new and self._try(region, region, Fault(resort, failure)):
                    return
            wider = {near for unit in region for near in around(unit, self.units)}
            region = [unit for unit in self.units if unit in wider]
        fault = Fault(last_resorts(self.resort)[0], failure)
        region = self._least_half(units, fault)
        if region is not units and self._try(units, region, fault):
            return
        raise GaveUp("no rewrite mends it, and it fails on the CPU too", failure, order)

    def _least_half(self, units: list[Node], fault: Fault) -> list[Node]:
        """Where a long stretch fails only as a whole, halve the part that gets the cure."""
        region = units
        while len(region) > 1:
            middle = len(region) // 2
            for half in (region[middle:], region[:middle]):
                if isinstance(self._outcome(units, dict.fromkeys(half, fault)), int):
                    region = half
                    break
            else:
                break
        return region

    def _try_forms(
        self,
        units: list[Node],
        nodes: Iterable[Node],
        failure: Failure,
        most_left: int,
        twins: Iterable[str] | None = None,
    ) -> bool:
        for node in nodes:
            known = [f.cure for other, f in self.faults.items() if _line(other) == _line(node)]
            cures = forms(Call(node, self.draft, self.target), self.engine.rules)
            for cure in sorted(cures, key=lambda cure: cure not in known):
                if self._try(units, [node], Fault(cure, failure), most_left, twins):
                    return True
        return False

    def _try(
        self,
        units: list[Node],
        nodes: list[Node],
        fault: Fault,
        most_left: float = float("inf"),
        twins: Iterable[str] | None = None,
    ) -> bool:
        """Adopt a cure if the piece passes with it, for the same nodes of other layers too."""
        if all(node in self.faults and self.faults[node].cure == fault.cure for node in nodes):
            return False
        outcome = self._outcome(units, dict.fromkeys(nodes, fault))
        if not isinstance(outcome, int) or outcome > most_left:
            return False
        kinds = {(_kind(node), self._is_constant(node)) for node in nodes}
        for unit in self.units:
            is_twin = (_kind(unit), self._is_constant(unit)) in kinds and unit not in self.faults
            if unit in nodes or (is_twin and (twins is None or unit.name in twins)):
                self.faults[unit] = fault
        return True

    def _is_constant(self, node: Node) -> bool:
        return node in self.draft.analysis(constants)


def _line(node: Node) -> tuple[Any, ...]:
    return node.target, node.meta.get("stack_trace")


def _kind(node: Node) -> tuple[Any, ...]:
    """Nodes of one kind are the same operator on the same line, with the same surroundings."""
    literals = [a for a in (*node.args, *node.kwargs.values()) if not isinstance(a, Node)]
    operands = [(describe(a.meta.get("val")), _op(behind_qdq(a))) for a in node.all_input_nodes]
    return *_line(node), repr([a for a in literals if not _holds_nodes(a)]), tuple(operands)


def _op(node: Node) -> Any:
    return node.target if node.op == "call_function" else None


def _holds_nodes(argument: Any) -> bool:
    return isinstance(argument, list) and any(isinstance(item, Node) for item in argument)
