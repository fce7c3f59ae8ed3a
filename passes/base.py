"""A pass: preconditions, and work on the nodes that meet them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel
from torch.export import ExportedProgram

from fxmend.diagnostics import Effect, Finding, Report, Status, Target
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.finding import grouped
from fxmend.passes.branches import BOTH_BRANCHES, conditions, flatten_branches, is_in_branch
from fxmend.passes.call import Call
from fxmend.passes.capture import Subject, capture
from fxmend.passes.draft import Draft
from fxmend.passes.encodings import encode_new_tensors
from fxmend.passes.engine import Engine
from fxmend.passes.findings import finding_at, outline
from fxmend.passes.functional import as_given, mark_origins, open_draft
from fxmend.passes.isolation import undisturbed
from fxmend.passes.marks import origin_of
from fxmend.passes.rewrite import Declined, Rewrite
from fxmend.passes.rule import Rule
from fxmend.passes.splice import apply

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


class Pass(BaseModel, frozen=True):
    """A named set of preconditions. Override `transform` to do work beyond their fixes."""

    preconditions: tuple[Rule, ...] = ()

    def transform(self, call: Call) -> Rewrite | None:
        """What to make of a node that meets every precondition; None leaves it."""
        return None

    def __call__(
        self, program: ExportedProgram, target: str | Target = "qnn:SM8650:fp16"
    ) -> Repaired:
        """Run this pass alone. `program` is not changed."""
        with undisturbed():
            return repair_subject(
                capture(program), Target.parse(target), self.preconditions, [self]
            )


def repair_subject(
    subject: Subject, target: Target, rules: Sequence[Rule], passes: Sequence[Pass]
) -> Repaired:
    draft = open_draft(subject)
    report = repair_draft(draft, target, rules, passes)
    return Repaired(draft.finish() if draft.changed else as_given(draft), report)


def repair_draft(
    draft: Draft, target: Target, rules: Sequence[Rule], passes: Sequence[Pass]
) -> Report:
    """Apply the rules' fixes, then let each pass work on the nodes that meet its preconditions."""
    engine = Engine(rules, target)
    # Neither partitioners nor quantizers look into branches.
    is_needed = draft.subject.for_lowering and target.backend != "portable"
    flattened = (is_needed or _in_branches(draft, engine)) and flatten_branches(draft)
    graph = outline(draft)
    mark_origins(draft)
    findings = engine.repair(draft)
    unreached = {"status": Status.NOT_REPAIRED, "fix": None, "help": _UNREACHED}
    findings += [f.model_copy(update=unreached) for f in _in_branches(draft, engine)]
    for a_pass in passes:
        if type(a_pass).transform is not Pass.transform:
            changed, declined = _transform(draft, a_pass, target)
            findings += declined
            if changed:
                findings += [finding for finding in engine.repair(draft) if finding.stands]
    return Report(
        command="repair",
        target=target,
        findings=grouped(findings),
        unchecked=engine.unchecked,
        notes=(BOTH_BRANCHES,) if flattened else (),
        graph=graph,
    )


def diagnose_draft(draft: Draft, target: Target, rules: Sequence[Rule]) -> Report:
    engine = Engine(rules, target)
    return Report(
        command="diagnose",
        target=target,
        findings=grouped(engine.diagnose(draft) + _in_branches(draft, engine)),
        unchecked=engine.unchecked,
        graph=outline(draft),
    )


def _in_branches(draft: Draft, engine: Engine) -> list[Finding]:
    """What the rules find inside the branches of `torch.cond`."""
    if not conditions(draft):
        return []
    flat = draft.fork()
    flatten_branches(flat, only_safe=False)
    inside = {origin_of(node) for node in flat.calls if is_in_branch(node)}
    return [finding for finding in engine.diagnose(flat) if inside.issuperset(finding.nodes)]


def _transform(draft: Draft, a_pass: Pass, target: Target) -> tuple[bool, list[Finding]]:
    unfit = {breach.node for breach in Engine(a_pass.preconditions, target).check(draft)}
    changed, findings = False, []
    for node in draft.calls:
        if node in unfit or node._erased:
            continue
        try:
            if rewrite := a_pass.transform(Call(node, draft, target)):
                apply(draft, node, rewrite)
                changed = True
        except Exception as error:
            why = str(error) if isinstance(error, Declined) else summarize(error)
            findings.append(
                finding_at(
                    node,
                    code=DECLINED_TRANSFORM[0],
                    effect=DECLINED_TRANSFORM[1],
                    message=f"{type(a_pass).__name__} left the node as it was: {why}",
                    help="Give the pass a precondition that excludes such nodes.",
                    status=Status.NOT_REPAIRED,
                )
            )
    if changed:
        encode_new_tensors(draft)
        draft.forget()
    return changed, findings
