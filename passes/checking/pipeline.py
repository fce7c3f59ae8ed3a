"""A pass: preconditions, and work on the nodes that meet them. A pipeline runs several."""

from __future__ import annotations

from dataclasses import dataclass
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
from fxmend.passes.checking.rule import Rule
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

_UNREACHED = "It is in a branch of torch.cond that cannot be flattened. Move it out of the branch."


@dataclass(frozen=True)
class Repaired:
    """A program that unmodified ExecuTorch can lower, as far as `report` says."""

    program: ExportedProgram
    report: Report


@dataclass(frozen=True)
class Context:
    """What the passes of one call share. One engine checks all their preconditions in one walk."""

    engine: Engine
    repairs: bool = True
    """Without it the passes only check."""

    @property
    def target(self) -> Target:
        return self.engine.target


class Pass(BaseModel, frozen=True):
    """A named set of preconditions. Override `transform` to do work beyond their fixes."""

    preconditions: tuple[Rule, ...] = ()

    def transform(self, call: Call) -> Rewrite | None:
        """What to make of a node that meets every precondition; None leaves it."""
        return None

    @property
    def transforms(self) -> bool:
        return type(self).transform is not Pass.transform

    def run(self, graph: Any, context: Context) -> PassRecord:
        """Check the preconditions, fix the nodes that break one, and transform the others."""
        engine, codes = context.engine, [rule.code for rule in self.preconditions]
        if context.repairs:
            engine.repair(graph)
        own = context.repairs and self.transforms
        transformed, left = self._transform_fit(graph, context) if own else ([], [])
        walk = engine.check(graph)
        found = [v for v in walk.violations if not v.violation.quiet] + walk.unknown
        left += [v.unfit for v in found if v.rule.code in codes]
        return PassRecord(
            name=type(self).__name__,
            own=own,
            preconditions=tuple(code for code in codes if code in engine.checked),
            checked=len(set().union(*(engine.checked.get(code, ()) for code in codes))),
            transformed=tuple(transformed),
            fallbacks=tuple(unfit for unfit in engine.fixed.values() if unfit.code in codes),
            reported=tuple(dict.fromkeys(left)),
        )

    def __call__(
        self, program: ExportedProgram, target: str | Target = "qnn:SM8650:fp16"
    ) -> Repaired:
        """Run this pass alone. `program` is not changed."""
        with undisturbed():
            pipeline = Pipeline(self.preconditions, (self,))
            return pipeline.repair(capture(program), Target.parse(target))

    def _transform_fit(self, draft: Draft, context: Context) -> tuple[list[str], list[Unfit]]:
        # A precondition that was switched off gets no fix, and still guards the work.
        walk = Engine(self.preconditions, context.target).walk(draft)
        unfit = {found.node: found.unfit for found in walk.unknown + walk.violations}
        transformed = []
        with editing(draft):
            for node in draft.operations:
                if node in unfit or node._erased:
                    continue
                origin = origin_of(node)
                try:
                    if rewrite := self.transform(Call(node, draft, context.target)):
                        apply(draft, node, rewrite)
                        transformed.append(origin)
                except Exception as error:
                    why = str(error) if isinstance(error, Declined) else summarize(error)
                    unfit[node] = self._left(node, why, context.engine)
        if transformed:
            context.engine.repair(draft, own_nodes=True)
        return transformed, list(unfit.values())

    def _left(self, node: Node, why: str, engine: Engine) -> Unfit:
        code, effect, _ = DECLINED_TRANSFORM
        engine.findings[code, origin_of(node)] = finding_at(
            node,
            code=code,
            effect=effect,
            message=f"{type(self).__name__} left the node as it was: {why}",
            help="Give the pass a precondition that excludes such nodes.",
            status=Status.NOT_REPAIRED,
        )
        return Unfit(node=origin_of(node), code=code, reason=why)


@dataclass(frozen=True)
class Pipeline:
    """Passes, and those of their preconditions that are switched on, in the order of priority."""

    rules: tuple[Rule, ...]
    passes: tuple[Pass, ...]

    def diagnose(self, model: Model, target: Target) -> Report:
        return self.run(open_draft(model), Context(Engine(self.rules, target), repairs=False))

    def repair(self, model: Model, target: Target) -> Repaired:
        draft = open_draft(model)
        report = self.run(draft, Context(Engine(self.rules, target)))
        return Repaired(draft.finish() if draft.changed else as_given(draft), report)

    def run(self, draft: Draft, context: Context) -> Report:
        engine, flattened = context.engine, False
        if context.repairs:
            # Neither partitioners nor quantizers look into branches.
            is_needed = draft.model.own_passes and context.target.capabilities.delegates
            flattened = bool(is_needed or _in_branches(draft, engine)) and flatten_branches(draft)
            mark_origins(draft)
        graph = outline(draft)
        records = [a_pass.run(draft, context) for a_pass in self.passes]
        findings = _in_branches(draft, engine)
        if context.repairs:
            unreached = {"status": Status.NOT_REPAIRED, "fix": None, "help": _UNREACHED}
            findings = [finding.model_copy(update=unreached) for finding in findings]
        found = engine.findings.values() if context.repairs else engine.diagnose(draft)
        return Report(
            command="repair" if context.repairs else "diagnose",
            target=context.target,
            findings=grouped([*found, *findings]),
            unchecked=engine.unchecked,
            notes=(BOTH_BRANCHES,) if flattened else (),
            graph=graph,
            passes=tuple(records),
        )

    def run_again(self, draft: Draft, context: Context, report: Report) -> Report:
        """`report` after a check of the quantized draft, on which alone some rules can tell."""
        records = zip(self.passes, report.passes, strict=True)
        passes = tuple(old if p.transforms else p.run(draft, context) for p, old in records)
        unreached = [finding for finding in report.findings if finding.help == _UNREACHED]
        context.engine.repair(draft)
        findings = grouped([*context.engine.findings.values(), *unreached])
        update = {"findings": findings, "unchecked": context.engine.unchecked, "passes": passes}
        return report.model_copy(update=update)


def _in_branches(draft: Draft, engine: Engine) -> list[Finding]:
    """What the rules find inside the branches of `torch.cond`."""
    if not conditions(draft):
        return []
    flat = draft.fork()
    flatten_branches(flat, only_safe=False)
    inside = {origin_of(node) for node in flat.operations if is_in_branch(node)}
    return [finding for finding in engine.diagnose(flat) if inside.issuperset(finding.nodes)]
