"""The values that the stages pass on: the method to lower, and each way of lowering it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fxmend.diagnostics import Finding, Report
from fxmend.diagnostics.recipe import Cure, MethodRecipe
from fxmend.diagnostics.report import Lifted
from fxmend.lowering.compiler.attempt import Attempt, Result
from fxmend.lowering.quantization.lifting import Lifter, Mix
from fxmend.lowering.recovery import findings
from fxmend.lowering.recovery.clock import Clock, GaveUp
from fxmend.lowering.recovery.replay import fingerprint
from fxmend.lowering.scenarios.declared import Declaration
from fxmend.lowering.scenarios.given import Split, splits_of
from fxmend.lowering.scenarios.samples import Sample, Samples
from fxmend.lowering.stages.settings import Settings
from fxmend.lowering.verification.verdict import Readings, Verdict
from fxmend.lowering.verification.verifier import Verifier
from fxmend.passes.checking.pipeline import Context
from fxmend.passes.checking.rule import Rule
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark, origin_of
from fxmend.passes.graph.qdq import is_quantized


@dataclass(frozen=True)
class Method:
    """All that stays the same while one method is lowered."""

    original: Draft
    settings: Settings
    attempt: Attempt
    clock: Clock
    declaration: Declaration | None
    """None where nothing can be compared, or nothing is to be."""

    @property
    def name(self) -> str:
        return self.attempt.method

    @property
    def quantizes(self) -> bool:
        return self.settings.target.quantized and not self.original.analysis(is_quantized)

    @property
    def recipe(self) -> MethodRecipe | None:
        """The recipe to replay."""
        return self.settings.recipe.methods[self.name] if self.settings.recipe else None

    @property
    def splits(self) -> list[Split]:
        """Only quantizing fits anything to the samples, and a replay fits nothing."""
        return splits_of(self.original) if self.quantizes and not self.recipe else [Split()]


@dataclass(frozen=True)
class Build:
    """What compiling gave. `result` is None where no program could be made."""

    samples: Samples = ()
    """Those that were executed."""
    result: Result | None = None
    met: tuple[Finding, ...] = ()
    """The findings that no rule foresaw."""
    loss: Finding | None = None
    """Where rounding loses too much of the draft. It stands only if the model's check fails."""
    notes: tuple[str, ...] = ()
    cures: tuple[Cure, ...] = ()


@dataclass(frozen=True)
class Candidate:
    """One way of lowering a method, as far as it has come. Backtracking is `max` by `rank`."""

    method: Method
    draft: Draft
    context: Context
    report: Report
    """That of the rules."""
    is_refused: bool = False
    """No later stage can make a program of it."""
    not_executed: str | None = None
    """Why the program will not be executed, if so."""
    verifier: Verifier | None = None
    simulated: Readings = field(default_factory=dict)
    """The draft against the model."""
    notes: tuple[str, ...] = ()
    why_lost: str = "the backend's rounding loses it, at no single operator"
    """What to say if the answers fall short."""

    # From quantizing.
    quantizer_findings: tuple[Finding, ...] = ()
    quantizer_cures: tuple[Cure, ...] = ()
    lifter: Lifter | None = None
    mix: Mix | None = None
    precisions: Mapping[str, Any] = field(default_factory=dict)
    lifted: tuple[Lifted, ...] = ()

    # From compiling and verifying.
    build: Build = Build()
    readings: Readings = field(default_factory=dict)
    """The program against the model. Samples that were not executed count as simulated."""
    verdict: Verdict = field(default_factory=Verdict)
    failed_probes: tuple[Sample, ...] = ()

    @property
    def lowered(self) -> Draft:
        """The draft that the program was made of, with all its fixes."""
        return self.build.result.draft if self.build.result else self.draft

    @property
    def rules(self) -> list[Rule]:
        withheld = self.context.engine.withheld
        return [rule for rule in self.method.settings.pipeline.rules if rule.code not in withheld]

    @property
    def is_rewritten(self) -> bool:
        """Whether rules made some of its nodes, which another release may name otherwise."""
        return bool(self.context.engine.fixed)

    def recipe_fixes(self, of_quantizer: bool) -> list[Cure]:
        """A fault at a node that has another name by now is searched for again."""
        cures = self.method.recipe.cures if self.method.recipe else ()
        names = {node.name for node in self.draft.operations}
        own = (cure for cure in cures if (cure.stage == "quantize") == of_quantizer)
        return [cure for cure in own if cure.node in names or not self.is_rewritten]

    @property
    def is_right(self) -> bool:
        return bool(self.build.result) and not self.verdict.failure

    @property
    def rank(self) -> tuple[bool, bool, int, int]:
        """A right program is best, then one that assumes less, then one that delegates more."""
        if not (self.is_right and self.build.result):
            return False, bool(self.build.result), 0, 0
        return True, True, -len(self.failed_probes), -len(self.build.result.survey.cpu_operators)

    @property
    def on_cpu(self) -> set[str]:
        """The model's nodes that run on the CPU."""
        result = self.build.result
        nodes = {op.node for op in result.survey.cpu_operators} if result else ()
        return {origin_of(node) for node in self.lowered.operations if Mark.NODE.of(node) in nodes}

    @property
    def met(self) -> list[Finding]:
        """The findings that no rule foresaw."""
        met, failure = [*self.quantizer_findings, *self.build.met], self.verdict.failure
        if failure and not any(finding.stands for finding in met):
            met.append(self.build.loss or findings.unfixed(GaveUp(self.why_lost, failure), []))
        return met

    @property
    def recipe(self) -> MethodRecipe:
        return MethodRecipe(
            graph=fingerprint(self.method.original),
            withheld=tuple(self.context.engine.withheld),
            precisions=dict(self.precisions),
            ranges=dict(self.lowered.model.ranges),
            cures=(*self.quantizer_cures, *self.build.cures),
        )

    def judged(self, readings: Readings) -> Candidate:
        """The candidate with these readings too, in place of earlier ones of the same samples."""
        assert self.verifier
        readings = {**self.readings, **readings}
        return replace(self, readings=readings, verdict=self.verifier.verdict(readings))
