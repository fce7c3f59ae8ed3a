"""Check rules against a draft in one walk, and apply their fixes until none is left to apply."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node

from fxmend.diagnostics import Effect, Finding, Status, Target
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.finding import Remedy
from fxmend.diagnostics.report import Unchecked, Unfit
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.damage import error_with
from fxmend.passes.checking.findings import finding_at
from fxmend.passes.checking.rule import Rule, Violation, is_checked
from fxmend.passes.checking.toolchain import STOCK, Toolchain
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import NoValues
from fxmend.passes.graph.marks import Mark, origin_of
from fxmend.passes.graph.ops import Ops, family_of
from fxmend.passes.graph.qdq import behind_qdq
from fxmend.passes.rewriting.rewrite import Declined
from fxmend.passes.rewriting.splice import apply, editing

# A fix may leave operators that break other rules. Real models settle in three or four rounds.
MAX_ROUNDS = 16
# Errors of the outputs that are small beside the format's own rounding.
_SLIGHT, _SLIGHT_QUANTIZED = 0.015, 0.08
PLACEHOLDER = "placeholder"
"""In a rule's `ops`, the graph's inputs and weights."""


@dataclass(frozen=True)
class ViolationAt:
    rule: Rule
    node: Node
    violation: Violation

    @property
    def effect(self) -> Effect:
        return self.violation.effect or self.rule.effect

    @property
    def unfit(self) -> Unfit:
        node = origin_of(behind_qdq(self.node))
        return Unfit(node=node, code=self.rule.code, reason=self.violation.message)


@dataclass
class Walk:
    """One check of a graph."""

    violations: list[ViolationAt] = field(default_factory=list)
    unknown: list[ViolationAt] = field(default_factory=list)
    """Where a rule could not be checked, and why."""


class Engine:
    """A set of rules at work on one model, with the account of all that they found and did."""

    def __init__(self, rules: Iterable[Rule], target: Target, toolchain: Toolchain = STOCK) -> None:
        self.target, self.toolchain = target, toolchain
        in_scope = (rule for rule in rules if rule.scope.may_hold_on(target))
        self.rules = [rule for rule in in_scope if not toolchain.has(rule.handled_by)]
        self.findings: dict[tuple[str, str], Finding] = {}
        """By code and origin."""
        self.checked: dict[str, set[str]] = defaultdict(set)
        """The origins of the nodes that each code was checked on."""
        self.fixed: dict[tuple[str, str], Unfit] = {}
        self.withheld: dict[str, str] = {}
        """The codes whose fixes are not to be applied, and why."""
        self._repaired: Walk | None = None
        self._by_op: dict[Any, list[Rule]] = {}
        self._unchecked: dict[str, str] = {}
        self._declined: dict[tuple[str, Node], str] = {}

    @property
    def unchecked(self) -> tuple[Unchecked, ...]:
        return tuple(Unchecked(code=code, reason=why) for code, why in self._unchecked.items())

    def call(self, node: Node, draft: Draft) -> Call:
        return Call(node, draft, self.target, self.toolchain)

    def check(self, draft: Draft) -> Walk:
        """The graph is walked again only once it has changed."""
        return draft.analysis(self.walk)

    def walk(self, draft: Draft) -> Walk:
        walk = Walk()
        for node in draft.graph.nodes:
            rules = self._rules_for(node)
            if not rules or (node.op == "call_function" and not _is_live(node)):
                continue
            call, origin = self.call(node, draft), origin_of(node)
            for rule in rules:
                try:
                    if not (_counts(rule, call) and rule.scope.holds_at(call)):
                        continue
                    self.checked[rule.code].add(origin)
                    violation = rule.check(call)
                except Exception as error:
                    why = f"its check failed on {node.name} ({summarize(error)})"
                    why = f"it needs values, and {error}" if isinstance(error, NoValues) else why
                    self._unchecked.setdefault(rule.code, why)
                    walk.unknown.append(ViolationAt(rule, node, Violation(why)))
                else:
                    if violation and _counts(violation, call) and _matters(rule, node, violation):
                        walk.violations.append(ViolationAt(rule, node, violation))
        return walk

    def _rules_for(self, node: Node) -> list[Rule]:
        op = family_of(node.target) if node.op == "call_function" else node.op
        if op not in self._by_op:
            general = node.op == "call_function" and op is not operator.getitem
            self._by_op[op] = [
                rule for rule in self.rules if (op in _families(rule.ops) if rule.ops else general)
            ]
        return self._by_op[op]

    def diagnose(self, draft: Draft) -> list[Finding]:
        return list(map(self._finding, self._weighed(draft)))

    def _weighed(self, draft: Draft) -> list[ViolationAt]:
        """The violations to report. Those of a known damage are weighed together."""
        found = [v for v in self.check(draft).violations if not v.violation.quiet]
        damages = [v.violation.damage for v in found if v.violation.damage]
        slight = _SLIGHT_QUANTIZED if self.target.quantized else _SLIGHT
        if not damages or (error := error_with(draft, damages)) > slight:
            return found
        return [_as_risk(v, error) if v.violation.damage else v for v in found]

    def repair(self, draft: Draft, own_nodes: bool = False) -> None:
        """Repair `draft`, and add the findings of the graph as it came, and any that stand.

        With `own_nodes` a pass has made what is new, so only the latter concern the user.
        """
        if self.check(draft) is self._repaired:
            return
        violations = self.check(draft).violations
        before = set(self.fixed)
        first = {_key(v): self._finding(v) for v in self._weighed(draft)}
        for _ in range(MAX_ROUNDS):
            with editing(draft):
                early = [found for found in violations if found.rule.comes_first]
                if not (self._apply_fixes(draft, early) or self._apply_fixes(draft, violations)):
                    break
            violations = self.check(draft).violations
        self._repaired = self.check(draft)
        inexact = {rule.code for rule in self.rules if not rule.exact}
        changed = {origin for code, origin in self.fixed.keys() - before if code in inexact}
        for key, finding in first.items():
            if key in self.findings or not own_nodes:
                known = self.findings.get(key, finding)
                # A fix may leave operators to another rule, whose fix is not exact.
                if (fix := known.fix) and key[1] in changed:
                    fix = fix.model_copy(update={"exact": False})
                repaired = {"status": Status.REPAIRED, "fix": fix}
                self.findings[key] = known.model_copy(update=repaired)
        # A check that now raises does not show that its earlier finding has gone.
        unproven = first.keys() - self.fixed.keys()
        standing = [v for v in self._repaired.unknown if _key(v) in unproven]
        for found in standing + [v for v in violations if not v.violation.quiet]:
            code = found.rule.code
            why = self.withheld.get(code) or self._declined.get((code, found.node))
            prefix = f"The fix was not applied: {why}. " if why else ""
            update = {"status": Status.NOT_REPAIRED, "help": prefix + found.rule.help, "fix": None}
            finding = first.get(_key(found)) or self._finding(found)
            self.findings[_key(found)] = finding.model_copy(update=update)

    def _apply_fixes(self, draft: Draft, violations: list[ViolationAt]) -> bool:
        fixed: set[Node] = set()
        for found in violations:
            rule, node, unfit = found.rule, found.node, found.unfit
            refused = (rule.code, node) in self._declined or rule.code in self.withheld
            if node._erased or node in fixed or not rule.has_fix or refused:
                continue
            try:
                apply(draft, node, rule.rewrite(self.call(node, draft)), rule.exact)
            except (Declined, NoValues) as reason:
                self._declined[rule.code, node] = str(reason)
            except Exception as error:
                self._declined[rule.code, node] = f"it failed ({summarize(error)})"
            else:
                fixed.add(node)
                self.fixed.setdefault((unfit.code, unfit.node), unfit)
        return bool(fixed)

    def _finding(self, found: ViolationAt) -> Finding:
        rule, limit = found.rule, found.violation.limit
        remedy = f"{rule.remedy}, {limit}" if limit else rule.remedy
        fix = Remedy(description=remedy, exact=rule.exact and not limit)
        return finding_at(
            found.node,
            source=found.violation.source,
            code=rule.code,
            effect=found.effect,
            message=found.violation.message,
            help=f"`fxmend repair` {remedy}." if rule.has_fix else rule.help,
            fix=fix if rule.has_fix else None,
            about=" ".join(rule.documentation.split()),
            certain=rule.certain and is_checked(self.target.executorch),
        )


def _counts(subject: Rule | Violation, call: Call) -> bool:
    """Whether a rule or a violation concerns the toolchain that the graph goes on into."""
    return (not subject.needs or call.has(subject.needs)) and not call.has(subject.handled_by)


def _matters(rule: Rule, node: Node, violation: Violation) -> bool:
    """A node that the user pinned to the CPU may fall back."""
    return (violation.effect or rule.effect) is not Effect.CPU_FALLBACK or not Mark.CPU.of(node)


@functools.cache
def _families(ops: Ops) -> Ops:
    """A rule may name an operator by any of its overloads or aliases."""
    return frozenset(
        family_of(getattr(op, op.overloads()[0]) if hasattr(op, "overloads") else op) for op in ops
    )


def _as_risk(found: ViolationAt, error: float) -> ViolationAt:
    message = f"{found.violation.message}; on the samples it changes the outputs by {error:.1%}"
    return replace(found, violation=Violation(message, Effect.PRECISION_RISK))


def _key(found: ViolationAt) -> tuple[str, str]:
    return found.rule.code, origin_of(found.node)


def _is_live(node: Node) -> bool:
    """ExecuTorch drops what nothing reads."""
    return bool(node.users)
