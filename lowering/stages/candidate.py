"""The values that the stages pass on: the method to lower, and each way of lowering it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fxmend.diagnostics import Finding, Report
from fxmend.diagnostics.recipe import MethodRecipe, RecipeFix
from fxmend.diagnostics.report import Lifted
from fxmend.lowering.compiler.attempt import Attempt, Result
from fxmend.lowering.quantization.lifting import Lifter, Mix
from fxmend.lowering.recovery import findings
from fxmend.lowering.recovery.clock import Clock
from fxmend.lowering.recovery.replay import fingerprint, weights_digest
from fxmend.lowering.scenarios.declared import Declaration
from fxmend.lowering.scenarios.given import Split, splits_of
from fxmend.lowering.scenarios.samples import Sample, Samples
from fxmend.lowering.stages.settings import Settings
from fxmend.lowering.verification.verdict import Readings, Verdict
from fxmend.lowering.verification.verifier import Verifier
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.engine import Engine
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark, origin_of
from fxmend.passes.graph.qdq import is_quantized


@dataclass(frozen=True)
class MethodTask:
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
    def has_stale_ranges(self) -> bool:
        """Whether the recipe's ranges were calibrated for other weights."""
        known = self.recipe.weights if self.recipe and self.recipe.ranges else ""
        return known not in ("", self.original.analysis(weights_digest))

    @property
    def is_fitted(self) -> bool:
        """Whether anything is fitted to the samples, so that some of them must be held out."""
        recalibrates = self.has_stale_ranges and not self.attempt.ranges
        return self.quantizes and (not self.recipe or recalibrates)

    @property
    def splits(self) -> list[Split]:
        return splits_of(self.original) if self.is_fitted else [Split()]


@dataclass(frozen=True)
class Build:
    """What compiling gave. `result` is None where no program could be made."""

    samples: Samples = ()
    """The samples that the program was executed on."""
    result: Result | None = None
    met: tuple[Finding, ...] = ()
    """The findings that no rule foresaw."""
    loss: Finding | None = None
    """Where rounding loses too much of the draft. It stands only if the model's check fails."""
    notes: tuple[str, ...] = ()
    fixes: tuple[RecipeFix, ...] = ()


@dataclass(frozen=True)
class Candidate:
    """One way of lowering a method, as far as it has come. Backtracking is `max` by `rank`."""

    method: MethodTask
    draft: Draft
    engine: Engine
    report: Report
    """The findings of the rules."""
    refusal: Failure | None = None
    """Why no later stage can make a program of it."""
    not_executed: str | None = None
    """Why the program will not be executed, if so."""
    verifier: Verifier | None = None
    simulated: Readings = field(default_factory=dict)
    """How the draft, simulated in PyTorch, compares with the model on each sample."""
    notes: tuple[str, ...] = ()
    why_lost: str = "the backend's rounding loses it, at no single operator"
    """What to say if the answers fall short."""

    # From quantizing.
    quantizer_findings: tuple[Finding, ...] = ()
    quantizer_fixes: tuple[RecipeFix, ...] = ()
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

    def new_engine(self) -> Engine:
        """Make an engine for the recovery loop, without the rules whose fixes were withheld."""
        rules = [rule for rule in self.engine.rules if rule.code not in self.engine.withheld]
        return Engine(rules, self.engine.target, self.engine.toolchain)

    @property
    def is_rewritten(self) -> bool:
        """Whether rules made some of its nodes, which another release may name otherwise."""
        return bool(self.engine.fixed)

    def recipe_fixes(self, of_quantizer: bool) -> list[RecipeFix]:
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
            unfixed = findings.unfixed(replace(failure, why_unfixed=self.why_lost))
            met.append(self.build.loss or unfixed)
        return met

    @property
    def recipe(self) -> MethodRecipe:
        return MethodRecipe(
            graph=fingerprint(self.method.original),
            weights=self.method.original.analysis(weights_digest),
            withheld=tuple(self.engine.withheld),
            precisions=dict(self.precisions),
            ranges=dict(self.lowered.model.ranges),
            cures=(*self.quantizer_fixes, *self.build.fixes),
        )

    def judged(self, readings: Readings) -> Candidate:
        """Add these readings, in place of earlier ones of the same samples, and judge again."""
        assert self.verifier
        readings = {**self.readings, **readings}
        return replace(self, readings=readings, verdict=self.verifier.verdict(readings))
