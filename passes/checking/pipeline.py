"""Rule sets, passes, and the pipeline that checks all their rules in one walk."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel
from torch.export import ExportedProgram
from torch.fx import Node

from fxmend.diagnostics import Effect, Finding, Report, Status, Target
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.finding import grouped
from fxmend.diagnostics.report import PassRecord, Unfit
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.engine import Engine
from fxmend.passes.checking.findings import finding_at, outline
from fxmend.passes.checking.rule import Rule, Violation
from fxmend.passes.checking.toolchain import STOCK, Feature, Toolchain
from fxmend.passes.graph.branches import BOTH_BRANCHES, conditions, flatten_branches, is_in_branch
from fxmend.passes.graph.capture import Model, capture
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.functional import as_given, mark_origins, open_draft
from fxmend.passes.graph.isolation import undisturbed
from fxmend.passes.graph.marks import origin_of
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rewriting.splice import apply, editing

DECLINED_TRANSFORM = (
    "PAS001",
    Effect.CPU_FALLBACK,
    "A pass's own work on a node raised an error or was declined, so the node is as it was.",
)
BROKEN_POSTCONDITION = (
    "PAS002",
    Effect.CRASH,
    "A pass has done its work, and the graph is not as the pass promises to leave it.",
)
_UNREACHED = "It is in a branch of torch.cond that cannot be flattened. Move it out of the branch."


@dataclass(frozen=True)
class Repaired:
    """A program that unmodified ExecuTorch can lower, as far as `report` says."""

    program: ExportedProgram
    report: Report


class RuleSet(BaseModel, frozen=True):
    """A named group of rules about ExecuTorch's own passes. It does no work beyond their fixes."""

    preconditions: tuple[Rule, ...] = ()

    def __call__(
        self, program: ExportedProgram, target: str | Target = "qnn:SM8650:fp16"
    ) -> Repaired:
        """Check and repair a copy of `program` with these rules alone."""
        with undisturbed():
            pipeline = Pipeline(self.preconditions, (self,))
            return pipeline.repair(capture(program), Target.parse(target))

    def record(self, draft: Draft, engine: Engine) -> PassRecord:
        """Say what the engine has found and done with these rules so far."""
        codes = [rule.code for rule in self.preconditions]
        walk = engine.check(draft)
        left = [found for found in walk.violations if not found.violation.quiet] + walk.unknown
        fixed = {key: unfit for key, unfit in engine.fixed.items() if unfit.code in codes}
        explained = {code for code, _ in engine.findings}
        return PassRecord(
            name=type(self).__name__,
            preconditions=tuple(code for code in codes if code in engine.checked),
            checked=len(set().union(*(engine.checked.get(code, ()) for code in codes))),
            fallbacks=tuple(unfit for unfit in fixed.values() if unfit.code in explained),
            tidied=tuple(unfit for unfit in fixed.values() if unfit.code not in explained),
            reported=tuple(dict.fromkeys(v.unfit for v in left if v.rule.code in codes)),
        )


class Pass(RuleSet):
    """Work on each node that meets the preconditions, followed by a check of the postcondition.

    A node that breaks a precondition gets that rule's fix, or else a finding.
    """

    def transform(self, call: Call) -> Rewrite | None:
        """Say what to make of a node that meets every precondition. None leaves it as it is."""
        return None

    def postcondition(self, call: Call) -> Violation | None:
        """Say what is amiss with a node after the work. Nodes that were unfit are not asked."""
        return None

    @property
    def transforms(self) -> bool:
        return type(self).transform is not Pass.transform

    def run(self, draft: Draft, engine: Engine) -> PassRecord:
        """Transform a draft whose unfit nodes have had their fixes. The record is of that work."""
        # A precondition that was switched off gets no fix, and still guards the work.
        walk = Engine(self.preconditions, engine.target, engine.toolchain).walk(draft)
        unfit = {found.node: found.unfit for found in walk.unknown + walk.violations}
        transformed = []
        with editing(draft):
            for node in draft.operations:
                if node in unfit or node._erased:
                    continue
                origin = origin_of(node)
                try:
                    if rewrite := self.transform(engine.call(node, draft)):
                        apply(draft, node, rewrite)
                        transformed.append(origin)
                except Exception as error:
                    why = str(error) if isinstance(error, Declined) else summarize(error)
                    message = f"left the node as it was: {why}"
                    unfit[node] = self._report(DECLINED_TRANSFORM, node, Violation(message), engine)
        for node in (node for node in draft.operations if node not in unfit):
            if broken := self.postcondition(engine.call(node, draft)):
                broken = replace(broken, message=f"breaks its postcondition: {broken.message}")
                unfit[node] = self._report(BROKEN_POSTCONDITION, node, broken, engine)
        if transformed:
            engine.repair(draft, own_nodes=True)
        work = {"transformed": tuple(transformed), "reported": tuple(unfit.values())}
        return PassRecord.model_validate({"name": type(self).__name__, "own": True, **work})

    def _report(self, kind: Any, node: Node, violation: Violation, engine: Engine) -> Unfit:
        code, effect, about = kind
        engine.findings[code, origin_of(node)] = finding_at(
            node,
            code=code,
            effect=violation.effect or effect,
            message=f"{type(self).__name__} {violation.message}",
            help="Mend the pass, or give it a precondition that excludes such nodes.",
            status=Status.NOT_REPAIRED,
            about=about,
        )
        return Unfit(node=origin_of(node), code=code, reason=violation.message)


@dataclass(frozen=True)
class Pipeline:
    """Rule sets and passes, and the rules that are switched on, in the order of priority."""

    rules: tuple[Rule, ...]
    passes: tuple[RuleSet, ...]
    toolchain: Toolchain = STOCK

    def engine(self, target: Target) -> Engine:
        return Engine(self.rules, target, self.toolchain)

    def diagnose(self, draft: Draft, target: Target) -> Report:
        engine = self.engine(target)
        findings = grouped([*engine.diagnose(draft), *_in_branches(draft, engine)])
        report = Report(
            command="diagnose", target=target, graph=outline(draft), notes=draft.model.notes
        )
        return self._completed(report, draft, engine, findings)

    def repair(self, model: Model, target: Target) -> Repaired:
        draft = open_draft(model)
        report = self.run(draft, self.engine(target))
        return Repaired(draft.finish() if draft.changed else as_given(draft), report)

    def run(self, draft: Draft, engine: Engine) -> Report:
        """Apply the rules' fixes to the draft, and then let each pass do its own work."""
        # Neither partitioners nor quantizers look into branches.
        is_wanted = self.toolchain.has(Feature.TIDYING) and engine.target.capabilities.delegates
        flattened = bool(is_wanted or _in_branches(draft, engine)) and flatten_branches(draft)
        mark_origins(draft)
        graph, notes = outline(draft), (*draft.model.notes, *[BOTH_BRANCHES] * flattened)
        engine.repair(draft)
        work = [p.run(draft, engine) for p in self.passes if isinstance(p, Pass) and p.transforms]
        unreached = {"status": Status.NOT_REPAIRED, "fix": None, "help": _UNREACHED}
        in_branches = [f.model_copy(update=unreached) for f in _in_branches(draft, engine)]
        findings = grouped([*engine.findings.values(), *in_branches])
        report = Report(
            command="repair", target=engine.target, notes=notes, graph=graph, passes=tuple(work)
        )
        return self._completed(report, draft, engine, findings)

    def run_again(self, draft: Draft, engine: Engine, report: Report) -> Report:
        """Repair the quantized draft, on which alone some rules can tell, and update `report`."""
        unreached = [finding for finding in report.findings if finding.help == _UNREACHED]
        engine.repair(draft)
        findings = grouped([*engine.findings.values(), *unreached])
        return self._completed(report, draft, engine, findings)

    def _completed(
        self, report: Report, draft: Draft, engine: Engine, findings: tuple[Finding, ...]
    ) -> Report:
        """Add the findings, and a record for each rule set or pass that did anything."""
        work, records = {record.name: record for record in report.passes if record.own}, []
        for record in (each.record(draft, engine) for each in self.passes):
            if done := work.get(record.name):
                reported = tuple(dict.fromkeys((*done.reported, *record.reported)))
                own = {"own": True, "transformed": done.transformed, "reported": reported}
                records.append(record.model_copy(update=own))
            elif record.checked:
                records.append(record)
        update = {"findings": findings, "unchecked": engine.unchecked, "passes": tuple(records)}
        return report.model_copy(update=update)


def _in_branches(draft: Draft, engine: Engine) -> list[Finding]:
    """Find what breaks a rule inside the branches of `torch.cond`."""
    if not conditions(draft):
        return []
    flat = draft.fork()
    flatten_branches(flat, only_safe=False)
    inside = {origin_of(node) for node in flat.operations if is_in_branch(node)}
    return [finding for finding in engine.diagnose(flat) if inside.issuperset(finding.nodes)]
