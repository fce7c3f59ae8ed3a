"""Check rules against a draft in one walk, and apply their fixes until none is left to apply."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fxmend.diagnostics import Effect, Finding, Status, Target
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.finding import Remedy
from fxmend.diagnostics.report import Unchecked
from fxmend.passes.call import Call
from fxmend.passes.draft import Draft
from fxmend.passes.encodings import encode_new_tensors
from fxmend.passes.evaluate import NoValues
from fxmend.passes.findings import finding_at
from fxmend.passes.marks import Mark, origin_of
from fxmend.passes.ops import Ops, family_of
from fxmend.passes.rewrite import Declined
from fxmend.passes.rule import Rule, Violation, is_checked
from fxmend.passes.splice import apply

# A fix may leave operators that break other rules. Real models settle in three or four rounds.
MAX_ROUNDS = 16
PLACEHOLDER = "placeholder"
"""In a rule's `ops`, the graph's inputs and weights."""


@dataclass(frozen=True)
class Breach:
    rule: Rule
    node: Node
    violation: Violation

    @property
    def effect(self) -> Effect:
        return self.violation.effect or self.rule.effect


class Engine:
    """A set of rules at work for one target."""

    def __init__(self, rules: Iterable[Rule], target: Target) -> None:
        self.target = target
        self.rules = [rule for rule in rules if rule.scope.covers(target)]
        self._by_op: dict[Any, list[Rule]] = {}
        self._unchecked: dict[str, str] = {}

    @property
    def unchecked(self) -> tuple[Unchecked, ...]:
        return tuple(Unchecked(code=code, reason=why) for code, why in self._unchecked.items())

    def check(self, draft: Draft) -> list[Breach]:
        found = []
        for node in draft.graph.nodes:
            rules = self._rules_for(node)
            if not rules or (node.op == "call_function" and not _is_live(node)):
                continue
            call = Call(node, draft, self.target)
            for rule in rules:
                try:
                    violation = rule.check(call)
                except NoValues as reason:
                    self._unchecked.setdefault(rule.code, f"it needs values, and {reason}")
                except Exception as error:
                    why = f"its check failed on {node.name} ({summarize(error)})"
                    self._unchecked.setdefault(rule.code, why)
                else:
                    if violation and self._effect_matters(rule, node, violation):
                        found.append(Breach(rule, node, violation))
        return found

    @staticmethod
    def _effect_matters(rule: Rule, node: Node, violation: Violation) -> bool:
        """A node that the user pinned to the CPU may fall back."""
        return (violation.effect or rule.effect) is not Effect.CPU_FALLBACK or not Mark.CPU.of(node)

    def _rules_for(self, node: Node) -> list[Rule]:
        op = family_of(node.target) if node.op == "call_function" else node.op
        if op not in self._by_op:
            general = node.op == "call_function" and op is not operator.getitem
            self._by_op[op] = [
                rule for rule in self.rules if (op in _families(rule.ops) if rule.ops else general)
            ]
        return self._by_op[op]

    def diagnose(self, draft: Draft) -> list[Finding]:
        return [self._finding(b) for b in self.check(draft) if not b.violation.quiet]

    def repair(self, draft: Draft) -> list[Finding]:
        """Mend `draft`. The findings are those of the graph as it came, and any that stand."""
        breaches = self.check(draft)
        first = {_key(b): self._finding(b) for b in breaches if not b.violation.quiet}
        declined: dict[tuple[str, Node], str] = {}
        for _ in range(MAX_ROUNDS):
            if not self._apply_fixes(draft, breaches, declined):
                break
            encode_new_tensors(draft)
            draft.forget()
            breaches = self.check(draft)
        standing = {}
        for breach in breaches:
            if not breach.violation.quiet:
                finding = first.get(_key(breach)) or self._finding(breach)
                why = declined.get((breach.rule.code, breach.node))
                prefix = f"The fix was not applied: {why}. " if why else ""
                update = {"status": Status.NOT_REPAIRED, "help": prefix + breach.rule.help}
                standing[_key(breach)] = finding.model_copy(update={**update, "fix": None})
        repaired = {
            key: f.model_copy(update={"status": Status.REPAIRED}) for key, f in first.items()
        }
        return list((repaired | standing).values())

    def _apply_fixes(
        self, draft: Draft, breaches: list[Breach], declined: dict[tuple[str, Node], str]
    ) -> bool:
        mended: set[Node] = set()
        for breach in breaches:
            rule, node = breach.rule, breach.node
            if node._erased or node in mended or not rule.has_fix or (rule.code, node) in declined:
                continue
            try:
                apply(draft, node, rule.rewrite(Call(node, draft, self.target)), rule.exact)
            except (Declined, NoValues) as reason:
                declined[rule.code, node] = str(reason)
            except Exception as error:
                declined[rule.code, node] = f"it failed ({summarize(error)})"
            else:
                mended.add(node)
        return bool(mended)

    def _finding(self, breach: Breach) -> Finding:
        rule = breach.rule
        return finding_at(
            breach.node,
            code=rule.code,
            effect=breach.effect,
            message=breach.violation.message,
            help=f"`fxmend repair` {rule.remedy}." if rule.has_fix else rule.help,
            fix=Remedy(description=rule.remedy, exact=rule.exact) if rule.has_fix else None,
            certain=is_checked(self.target.executorch),
        )


@functools.cache
def _families(ops: Ops) -> Ops:
    """A rule may name an operator by any of its overloads or aliases."""
    return frozenset(
        family_of(getattr(op, op.overloads()[0]) if hasattr(op, "overloads") else op) for op in ops
    )


def _key(breach: Breach) -> tuple[str, str]:
    return breach.rule.code, origin_of(breach.node)


def _is_live(node: Node) -> bool:
    """ExecuTorch drops what nothing reads."""
    return bool(node.users)
