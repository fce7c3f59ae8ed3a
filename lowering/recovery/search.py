"""The recovery loop: lower the model, bisect it to the nodes at fault, fix them, and try again."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from torch.fx import Node

from fxmend.cost.estimate import estimate
from fxmend.diagnostics.errors import summarize
from fxmend.lowering.recovery.clock import Clock, GaveUp
from fxmend.lowering.recovery.cut import Cutter, is_unit
from fxmend.lowering.recovery.fixes import FINER, Fix, last_resorts, rewrites_of
from fxmend.lowering.recovery.locate import around, near_suspect, shrink
from fxmend.lowering.recovery.minimize import minimize
from fxmend.lowering.scenarios.samples import Sample, Samples
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.engine import Engine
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
_MOST_SUSPECTS, _MOST_NODES_TRIED = 2, 4
# Fixes that cost the same to a hundredth of a millisecond are tried least loss first.
_COST_DIGITS = 2


@dataclass(frozen=True)
class Recovery:
    fix: Fix
    failure: Failure


class Search(Generic[T]):
    """Collects fixes by node until `attempt(draft, samples)` raises no `Failure`.

    `resort` is the mark for nodes that no rewrite fixes, and `fallbacks(result)` counts the
    operators that a result leaves off the accelerator. The draft is never changed.
    """

    def __init__(
        self,
        draft: Draft,
        samples: Samples,
        attempt: Callable[[Draft, Samples], T],
        fallbacks: Callable[[T], int],
        resort: Mark,
        engine: Engine,
        clock: Clock,
    ) -> None:
        self.draft, self.samples, self.attempt, self.fallbacks = draft, samples, attempt, fallbacks
        self.resort, self.engine, self.clock = resort, engine, clock
        self.units = [node for node in draft.operations if is_unit(node)]
        self.recoveries: dict[Node, Recovery] = {}
        self.failure = Failure("lower", "fallback", "")
        self.own_error = ""
        """The first error of fxmend's own that kept a subgraph from being tried."""
        for node in draft.operations:
            Mark.NODE.set(node, node.name)

    def run(
        self, first_aid: Callable[[Failure], tuple[Draft, T] | None]
    ) -> tuple[Draft, T] | Failure:
        """Give the fixed draft and its result, or else the failure that no fix removes.

        `first_aid` gets the first failure before any bisection, and may end the search.
        """
        rounds = 0
        before: dict[Node, Recovery] = {}
        suspect: set[Node] = set()
        try:
            while True:
                try:
                    solution = self.attempt_model()
                except Failure as failure:
                    if failure.message == self.failure.message:
                        suspect |= self.recoveries.keys() - before.keys()
                    self.failure = failure
                else:
                    return self._retry_without_suspect_pins(suspect) or solution
                if not rounds and (aided := first_aid(self.failure)):
                    return aided
                rounds += 1
                self.clock.say(f"{self.failure}; looking for the node")
                before = dict(self.recoveries)
                why = None
                with self.clock.running("the search for the node at fault"):
                    self._bisect(self.units, self.failure, is_thorough=rounds > 1)
                    why = "no part of the graph fails by itself"
                if self.recoveries == before:
                    raise GaveUp(why or self.clock.why_over, self.failure)
        except GaveUp as ending:
            suspects = (*(node.name for node in ending.nodes), *ending.failure.suspects)
            why = "; ".join(filter(None, (str(ending), self.own_error)))
            return replace(ending.failure, suspects=suspects, why_unfixed=why)

    def fixed_model(self) -> Draft:
        return self._with_fixes(self.draft.fork(), {}) if self.recoveries else self.draft

    def attempt_model(self) -> tuple[Draft, T]:
        """Attempt the whole model with the fixes so far."""
        draft = self.fixed_model()
        return draft, self.attempt(draft, self.samples)

    def try_rewrites(
        self,
        units: list[Node],
        nodes: Iterable[Node],
        failure: Failure,
        among: Collection[str] | None = None,
    ) -> bool:
        """Adopt the first rewrite of one of `nodes` with which `units` pass, all delegated."""
        for node in nodes:
            known = [r.fix for other, r in self.recoveries.items() if _line(other) == _line(node)]
            fixes = rewrites_of(self.engine.call(node, self.draft), self.engine.rules)
            cost = functools.partial(self._milliseconds_with, node, failure)
            for fix in sorted(fixes, key=lambda fix: (fix not in known, fix != FINER, cost(fix))):
                if self._try(units, [node], Recovery(fix, failure), 0, among):
                    return True
        return False

    def _milliseconds_with(self, node: Node, failure: Failure, fix: Fix) -> float:
        """Estimate what a node costs once it is rewritten, so that the quickest fix comes first."""
        with contextlib.suppress(Exception):  # trying the fix says what is wrong with it
            if subgraph := self._cutter.cut([node], like=self.failure.sample):
                fixed = self._with_fixes(subgraph[0], {node: Recovery(fix, failure)})
                return round(estimate(fixed, self.engine.target).milliseconds, _COST_DIGITS)
        return math.inf

    def signature(self, node: Node) -> tuple[Any, ...]:
        """Give what is equal for one operator on one line with the same operands, in any layer."""
        arguments = (*node.args, *node.kwargs.values())
        literals = [a for a in arguments if not any(isinstance(i, Node) for i in _items(a))]
        operands = [(describe(a.meta.get("val")), _op(behind_qdq(a))) for a in node.all_input_nodes]
        return *_line(node), repr(literals), tuple(operands), node in self.draft.analysis(constants)

    def _retry_without_suspect_pins(self, suspect: set[Node]) -> tuple[Draft, T] | None:
        """Lower again without the pins that fixed a subgraph but not the model."""
        before = self.recoveries
        self.recoveries = {n: r for n, r in before.items() if n not in suspect or not r.fix.mark}
        if self.recoveries != before:
            with contextlib.suppress(Failure):
                return self.attempt_model()
        self.recoveries = before
        return None

    def _probe(self, units: Sequence[Node]) -> Failure | None:
        outcome = self._outcome(units, {})
        return outcome if isinstance(outcome, Failure) else None

    @functools.cached_property
    def _cutter(self) -> Cutter:
        return Cutter(self.draft, self.samples or [Sample(self.draft.model.inputs or ())])

    def _outcome(self, units: Sequence[Node], trying: dict[Node, Recovery]) -> Failure | int | None:
        """Say how a subgraph fails, or count its fallbacks. None means that it was not tried."""
        try:
            if units == self.units:
                subgraph: tuple[Draft, Samples] | None = self.draft.fork(), self.samples
            else:
                subgraph = self._cutter.cut(units, like=self.failure.sample)
            if subgraph is None:
                return None
            fixed = self._with_fixes(subgraph[0], trying)
        except (Declined, NoValues):
            return None
        except Exception as error:
            self.own_error = self.own_error or (
                f"fxmend failed to try a subgraph at {units[0].name} ({summarize(error)})"
            )
            return None
        doing = next((f", {recovery.fix.description}" for recovery in trying.values()), "")
        self.clock.start_probe(f"{len(units)} of {len(self.units)} operators{doing}", self.failure)
        try:
            return self.fallbacks(self.attempt(fixed, subgraph[1] if self.samples else []))
        except Failure as failure:
            return failure

    def _with_fixes(self, draft: Draft, trying: dict[Node, Recovery]) -> Draft:
        recoveries = {node.name: recovery for node, recovery in (self.recoveries | trying).items()}
        with editing(draft):
            for node in draft.operations:
                if (recovery := recoveries.get(node.name)) and not node._erased:
                    try:
                        recovery.fix.apply(self.engine.call(node, draft), str(recovery.failure))
                    except (Declined, NoValues):
                        if any(node.name == tried.name for tried in trying):
                            raise
        if draft.changed:
            self.engine.repair(draft)
        return draft

    def _bisect(self, units: list[Node], failure: Failure, is_thorough: bool) -> None:
        """Fix a failing subgraph. Both halves are searched, so one round finds many faults."""
        before = dict(self.recoveries)
        for suspect in self._suspects(units, failure):
            if found := near_suspect(suspect, units, self._probe):
                self._fix(*found)
                if not is_thorough or len(found[0]) == len(units):
                    return
                break
        parts = halves = _halves(units)
        while parts:
            part, *parts = parts
            outcome = self._outcome(part, {})
            if outcome is None:
                parts += _halves(part)  # it was not seen to pass
            # A subgraph's inner tensors can be imprecise in a model whose outputs are not.
            elif (
                isinstance(outcome, Failure) and failure.is_wrong_result >= outcome.is_wrong_result
            ):
                self._bisect(part, outcome, is_thorough=True)

        def probe(part: Sequence[Node]) -> Failure | None:
            if failure.kind == "precision" and len(part) > _WIDEST_LOSS and part not in halves:
                raise GaveUp("the loss builds up over many operators", failure)
            return None if part in halves else self._probe(part)

        if self.recoveries == before:
            self._fix(*shrink(units, failure, probe))

    def _suspects(self, units: list[Node], failure: Failure) -> list[Node]:
        """List the nodes that the failure names, then those on the line of a node already fixed."""
        by_name, lines = {unit.name: unit for unit in units}, set(map(_line, self.recoveries))
        suspects = [by_name[name] for name in failure.suspects if name in by_name]
        suspects += [unit for unit in units if unit not in self.recoveries and _line(unit) in lines]
        return suspects[:_MOST_SUSPECTS]

    def _fix(self, units: list[Node], failure: Failure) -> None:
        """Fix the fewest nodes that fail together. The last is where results first diverge."""
        order = sorted(units, key=lambda unit: (unit.name in failure.suspects, unit), reverse=True)
        del order[_MOST_NODES_TRIED:]
        resorts = [Recovery(resort, failure) for resort in last_resorts(self.resort)]
        if self.try_rewrites(units, order, failure) or any(
            self._try(units, [node], resort) for resort in resorts for node in order
        ):
            return
        neighbours = {near for unit in units for near in around(unit, self.units)}
        for region in (units, [unit for unit in self.units if unit in neighbours]):
            is_small = 1 < len(region) <= max(8, len(self.units) // 2)
            if is_small and any(self._try(region, region, resort) for resort in resorts):
                return

        def passes_with_pins(part: list[Node]) -> bool:
            return isinstance(self._outcome(units, dict.fromkeys(part, resorts[0])), int)

        # Where a long subgraph fails only as a whole, halve the part that is pinned.
        region = minimize(units[::-1], passes_with_pins, thorough=False)
        if len(region) == len(units) or not self._try(units, region, resorts[0]):
            raise GaveUp("no rewrite fixes it, and it fails on the CPU too", failure, order)

    def _try(
        self,
        units: list[Node],
        nodes: list[Node],
        recovery: Recovery,
        most_fallbacks: float = math.inf,
        among: Collection[str] | None = None,
    ) -> bool:
        """Adopt a fix if the subgraph passes with it, for the same nodes of other layers too."""
        if all(n in self.recoveries and self.recoveries[n].fix == recovery.fix for n in nodes):
            return False
        outcome = self._outcome(units, dict.fromkeys(nodes, recovery))
        if not isinstance(outcome, int) or outcome > most_fallbacks:
            return False
        signatures = set(map(self.signature, nodes))
        for unit in self.units:
            is_open = unit not in self.recoveries and (among is None or unit.name in among)
            if unit in nodes or (is_open and self.signature(unit) in signatures):
                self.recoveries[unit] = recovery
        return True


def _halves(units: list[Node]) -> list[list[Node]]:
    return [units[: len(units) // 2], units[len(units) // 2 :]] if len(units) > 1 else []


def _line(node: Node) -> tuple[Any, ...]:
    return node.target, node.meta.get("stack_trace")


def _op(node: Node) -> Any:
    return node.target if node.op == "call_function" else None


def _items(argument: Any) -> list[Any]:
    return argument if isinstance(argument, list) else [argument]
