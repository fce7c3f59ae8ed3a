"""The recovery loop: try the whole, find the nodes at fault, fix them, and try again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch.fx import Node

from fxmend.diagnostics import Target
from fxmend.diagnostics.recipe import Cure
from fxmend.lowering.recovery.clock import Clock, GaveUp
from fxmend.lowering.recovery.cut import Cutter, is_unit
from fxmend.lowering.recovery.fixes import FINER, Fix, forms, is_coarse, last_resorts
from fxmend.lowering.recovery.locate import around, near_suspect, shrink
from fxmend.lowering.recovery.minimize import minimize
from fxmend.lowering.recovery.replay import misfit, require_known
from fxmend.lowering.scenarios.samples import Sample, Samples
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.engine import Engine
from fxmend.passes.checking.rule import Rule
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import NoValues, constants
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.qdq import behind_qdq
from fxmend.passes.graph.tensors import describe
from fxmend.passes.rewriting.rewrite import Declined
from fxmend.passes.rewriting.splice import editing

T = TypeVar("T")
# A loss of precision that needs more nodes than this to show has built up over the whole model.
_WIDEST_LOSS = 24
# A result below this is no matter of rounding.
_RELATED_DB = 6
_THIN_DB, _GAIN_DB = 6, 2


@dataclass(frozen=True)
class Recovery:
    fix: Fix
    failure: Failure


class Search(Generic[T]):
    """`attempt(draft, samples)` returns a result or raises a `Failure`. The draft is never changed.

    `resort` is the mark for nodes that no rewrite mends, and `leaves(result)` counts the operators
    that a result leaves off the accelerator.
    """

    def __init__(
        self,
        draft: Draft,
        samples: Samples,
        attempt: Callable[[Draft, Samples], T],
        leaves: Callable[[T], int],
        resort: Mark,
        target: Target,
        rules: Sequence[Rule],
        clock: Clock,
    ) -> None:
        self.draft, self.samples, self.attempt, self.leaves = draft, samples, attempt, leaves
        self.resort, self.target, self.clock = resort, target, clock
        self.engine = Engine(rules, target)
        self.units = [node for node in draft.operations if is_unit(node)]
        self.recoveries: dict[Node, Recovery] = {}
        self.failure = Failure("lower", "fallback", "")
        for node in draft.operations:
            Mark.NODE.set(node, node.name)

    @property
    def cures(self) -> list[Cure]:
        return [
            Cure(
                node=node.name,
                fix=r.fix.description,
                stage=r.failure.stage,
                kind=r.failure.kind,
                reason=r.failure.message,
            )
            for node, r in self.recoveries.items()
        ]

    def adopt(self, cures: Sequence[Cure]) -> None:
        """Take the fixes that a recipe names, untried."""
        by_name = {unit.name: unit for unit in self.units}
        require_known((cure.node for cure in cures), by_name, "a cure")
        for cure in cures:
            call = Call(node := by_name[cure.node], self.draft, self.target)
            fixes = (*forms(call, self.engine.rules), *last_resorts(self.resort))
            if not (fix := next((f for f in fixes if f.description == cure.fix), None)):
                raise misfit(f"no fix of {cure.node} {cure.fix}")
            self.recoveries[node] = Recovery(fix, Failure(cure.stage, cure.kind, cure.reason))

    def run(self, on_first_failure: Callable[[Failure], None]) -> tuple[Draft, T]:
        """The fixed draft and its result."""
        rounds = 0
        before: dict[Node, Recovery] = {}
        doubtful: set[Node] = set()
        while True:
            whole = self.whole()
            try:
                result = self.attempt(whole, self.samples)
            except Failure as failure:
                if failure.message == self.failure.message:
                    doubtful |= self.recoveries.keys() - before.keys()
                self.failure = failure
            else:
                return self._without(doubtful) or (whole, result)
            if not rounds:
                on_first_failure(self.failure)
                if finer := self._with_finer_activations():
                    return finer
            rounds += 1
            self.clock.say(f"{self.failure}; looking for the node")
            before = dict(self.recoveries)
            with self.clock.running():
                self._settle(self.units, self.failure, sweep=rounds > 1)
            if self.recoveries == before:
                raise GaveUp("no part of the graph fails by itself", self.failure)

    def _refine(self, failure: Failure) -> bool:
        """Adopt finer activations. Their errors add up over a deep model, and no piece shows it."""
        calls = (Call(u, self.draft, self.target) for u in self.units if u not in self.recoveries)
        coarse = [call.node for call in calls if is_coarse(call)]
        if coarse:
            with self.clock.running():
                self.clock.start_probe(f"all operators, {len(coarse)} of them finer", failure)
            self.recoveries = self.recoveries | dict.fromkeys(coarse, Recovery(FINER, failure))
        return bool(coarse)

    def _with_finer_activations(self) -> tuple[Draft, T] | None:
        before, db = self.recoveries, self.failure.db
        if db is None or db < _RELATED_DB or not self._refine(self.failure):
            return None
        try:
            return (whole := self.whole()), self.attempt(whole, self.samples)
        except Failure as left:
            if left.db is not None and left.db > db + _GAIN_DB:
                self.failure = left
            else:
                self.recoveries = before
        return None

    def widen(self, draft: Draft, result: T, margin: Callable[[T], float]) -> tuple[Draft, T]:
        """A result that passes narrowly may fail on other inputs."""
        before, least = self.recoveries, margin(result) + _GAIN_DB
        failure = Failure("execute", "precision", f"it passes by only {margin(result):.1f} dB")
        with contextlib.suppress(Failure, GaveUp):
            if margin(result) < _THIN_DB and self._refine(failure):
                whole = self.whole()
                if margin(finer := self.attempt(whole, self.samples)) >= least:
                    return whole, finer
        self.recoveries = before
        return draft, result

    def _without(self, doubtful: set[Node]) -> tuple[Draft, T] | None:
        """A mark that left the whole failing as before may have mended only a piece's edge."""
        before = self.recoveries
        self.recoveries = {n: f for n, f in before.items() if n not in doubtful or not f.fix.mark}
        if self.recoveries != before:
            with contextlib.suppress(Failure):
                return (whole := self.whole()), self.attempt(whole, self.samples)
        self.recoveries = before
        return None

    def win_back(self, draft: Draft, result: T, refused: dict[str, str]) -> tuple[Draft, T]:
        """Try other forms of the nodes that the backend left, given with its reasons."""
        before, tried = dict(self.recoveries), set()
        try:
            for node in self.units:
                if (
                    node.name in refused
                    and node not in self.recoveries
                    and _kind(node) not in tried
                ):
                    tried.add(_kind(node))
                    failure = Failure("lower", "fallback", refused[node.name])
                    near = around(node, self.units) if self._is_constant(node) else [node]
                    with self.clock.running():
                        self._try_forms(near, [node], failure, most_left=0, twins=refused)
            if self.recoveries != before:
                whole = self.whole()
                if self.leaves(better := self.attempt(whole, self.samples)) < self.leaves(result):
                    return whole, better
        except (Failure, GaveUp):
            pass
        self.recoveries = before
        return draft, result

    def whole(self) -> Draft:
        return self._fixed(self.draft.fork(), {}) if self.recoveries else self.draft

    def probe(self, units: Sequence[Node]) -> Failure | None:
        outcome = self._outcome(units, {})
        return outcome if isinstance(outcome, Failure) else None

    @functools.cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.draft, self.samples or [Sample(self.draft.model.inputs or ())])

    def _outcome(self, units: Sequence[Node], trying: dict[Node, Recovery]) -> Failure | int | None:
        """How a piece fails, or how many operators it leaves; None where it cannot be made."""
        try:
            if units is self.units:
                piece: tuple[Draft, Samples] | None = self.draft.fork(), self.samples
            else:
                piece = self.cutter.cut(units, like=self.failure.sample)
            if piece is None:
                return None
            fixed = self._fixed(piece[0], trying)
        except Exception:
            return None
        doing = next((f", {recovery.fix.description}" for recovery in trying.values()), "")
        self.clock.start_probe(f"{len(units)} of {len(self.units)} operators{doing}", self.failure)
        try:
            return self.leaves(self.attempt(fixed, piece[1] if self.samples else []))
        except Failure as failure:
            return failure

    def _fixed(self, draft: Draft, trying: dict[Node, Recovery]) -> Draft:
        recoveries = {node.name: recovery for node, recovery in (self.recoveries | trying).items()}
        with editing(draft):
            for node in draft.operations:
                if (recovery := recoveries.get(node.name)) and not node._erased:
                    try:
                        recovery.fix.apply(Call(node, draft, self.target), str(recovery.failure))
                    except (Declined, NoValues):
                        if any(node.name == tried.name for tried in trying):
                            raise
        if draft.changed:
            self.engine.repair(draft)
        return draft

    def _settle(self, units: list[Node], failure: Failure, sweep: bool) -> None:
        """Fix a failing stretch. Both halves are searched, so one pass finds many faults."""
        before = dict(self.recoveries)
        for suspect in self._suspects(units, failure):
            if stretch := near_suspect(suspect, units, self.probe):
                self._fix(*stretch)
                if not sweep or len(stretch[0]) == len(units):
                    return
                break
        halves = [units[: len(units) // 2], units[len(units) // 2 :]] if len(units) > 1 else []
        for half in halves:
            found = self.probe(half)
            # A piece's inner tensors can be imprecise in a model whose outputs are not.
            if found and (failure.is_wrong_result or not found.is_wrong_result):
                self._settle(half, found, sweep=True)
        if self.recoveries != before:
            return

        def probe(part: Sequence[Node]) -> Failure | None:
            if failure.kind == "precision" and len(part) > _WIDEST_LOSS and part not in halves:
                raise GaveUp("the loss builds up over many operators", failure)
            return None if part in halves else self.probe(part)

        self._fix(*shrink(units, failure, probe))

    def _suspects(self, units: list[Node], failure: Failure) -> list[Node]:
        """The nodes that the failure names, then those on the same line as a node already fixed."""
        by_name = {unit.name: unit for unit in units}
        named = [by_name[name] for name in failure.suspects if name in by_name]
        lines = {_line(node) for node in self.recoveries}
        return (named + [u for u in units if u not in self.recoveries and _line(u) in lines])[:2]

    def _fix(self, units: list[Node], failure: Failure) -> None:
        """Fix the fewest nodes that fail together. The last is where results first diverge."""
        order = sorted(units, key=lambda unit: (unit.name in failure.suspects, unit), reverse=True)
        del order[4:]
        if self._try_forms(units, order, failure, most_left=0):
            return
        for resort in last_resorts(self.resort):
            if any(self._try(units, [node], Recovery(resort, failure)) for node in order):
                return
        region = units
        for _ in range(2):
            for resort in last_resorts(self.resort):
                is_new = len(region) > 1 and len(region) <= max(8, len(self.units) // 2)
                if is_new and self._try(region, region, Recovery(resort, failure)):
                    return
            wider = {near for unit in region for near in around(unit, self.units)}
            region = [unit for unit in self.units if unit in wider]
        recovery = Recovery(last_resorts(self.resort)[0], failure)

        def mends(part: list[Node]) -> bool:
            return isinstance(self._outcome(units, dict.fromkeys(part, recovery)), int)

        # Where a long stretch fails only as a whole, halve the part that gets the fix.
        region = minimize(units[::-1], mends, thorough=False)
        if len(region) < len(units) and self._try(units, region, recovery):
            return
        raise GaveUp("no rewrite mends it, and it fails on the CPU too", failure, order)

    def _try_forms(
        self,
        units: list[Node],
        nodes: Iterable[Node],
        failure: Failure,
        most_left: int,
        twins: Iterable[str] | None = None,
    ) -> bool:
        for node in nodes:
            known = [f.fix for other, f in self.recoveries.items() if _line(other) == _line(node)]
            fixes = forms(Call(node, self.draft, self.target), self.engine.rules)
            for fix in sorted(fixes, key=lambda fix: fix not in known):
                if self._try(units, [node], Recovery(fix, failure), most_left, twins):
                    return True
        return False

    def _try(
        self,
        units: list[Node],
        nodes: list[Node],
        recovery: Recovery,
        most_left: float = float("inf"),
        twins: Iterable[str] | None = None,
    ) -> bool:
        """Adopt a fix if the piece passes with it, for the same nodes of other layers too."""
        if all(
            node in self.recoveries and self.recoveries[node].fix == recovery.fix for node in nodes
        ):
            return False
        outcome = self._outcome(units, dict.fromkeys(nodes, recovery))
        if not isinstance(outcome, int) or outcome > most_left:
            return False
        kinds = {(_kind(node), self._is_constant(node)) for node in nodes}
        for unit in self.units:
            is_twin = (
                _kind(unit),
                self._is_constant(unit),
            ) in kinds and unit not in self.recoveries
            if unit in nodes or (is_twin and (twins is None or unit.name in twins)):
                self.recoveries[unit] = recovery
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
