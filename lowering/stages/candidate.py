"""The values that the stages pass on: the method to lower, and each way of lowering it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fxmend.diagnostics import Finding, Report
from fxmend.diagnostics.recipe import MethodRecipe, RecipeFix
from fxmend.diagnostics.report import Lifted
from fxmend.lowering.compiler.attempt import Attempt, Result
from fxmend.lowering.quantization.mixed_precision import Mix, PrecisionSearch
from fxmend.lowering.quantization.ranges import tensor_of
from fxmend.lowering.recovery import findings
from fxmend.lowering.recovery.clock import Clock
from fxmend.lowering.recovery.following import Followed, places_of
from fxmend.lowering.recovery.replay import fingerprint
from fxmend.lowering.scenarios.declared import Declaration
from fxmend.lowering.scenarios.given import Split, splits_of
from fxmend.lowering.scenarios.samples import Sample, Samples
from fxmend.lowering.stages.settings import Settings
from fxmend.lowering.verification.verdict import Readings, Verdict
from fxmend.lowering.verification.verifier import Verifier
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.engine import Engine
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import origin_of
from fxmend.passes.graph.ops import op_name
from fxmend.passes.graph.qdq import is_quantized
from fxmend.passes.graph.reference import reference_forms


@dataclass(frozen=True)
class MethodTask:
    """All that stays the same while one method is lowered."""

    original: Draft
    settings: Settings
    attempt: Attempt
    clock: Clock
    declaration: Declaration | None
    """None where nothing can be compared, or nothing is to be."""
    followed: Followed | None = None

    @property
    def name(self) -> str:
        return self.attempt.method

    @property
    def quantizes(self) -> bool:
        is_done = any(map(self.original.analysis, (is_quantized, reference_forms)))
        return self.settings.target.quantized and not is_done

    @property
    def recipe(self) -> MethodRecipe | None:
        """The decisions to replay."""
        return self.followed.recipe if self.followed else None

    @property
    def replays(self) -> bool:
        """Whether a recipe decides everything, so that nothing is searched for."""
        return bool(self.followed and self.followed.is_exact)

    @property
    def may_try_again(self) -> bool:
        """Whether there is time for another candidate. A replay takes the same way as before."""
        return self.replays or not self.clock.must_stop()

    @property
    def is_fitted(self) -> bool:
        """Whether anything is fitted to the samples, so that some of them must be held out."""
        return self.quantizes and not self.replays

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
    lifter: PrecisionSearch | None = None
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
        own = [cure for cure in cures if (cure.stage == "quantize") == of_quantizer]
        if self.method.replays:
            names = {node.name for node in self.draft.operations}
            return [cure for cure in own if cure.node in names or not self.is_rewritten]
        by_origin = {(cure.origin, cure.operator): cure for cure in own}
        nodes = {node.name: (origin_of(node), op_name(node)) for node in self.draft.operations}
        found = ((name, by_origin[key]) for name, key in nodes.items() if key in by_origin)
        return [cure.model_copy(update={"node": name}) for name, cure in found]

    @property
    def is_right(self) -> bool:
        return bool(self.build.result) and not self.verdict.failure

    @property
    def rank(self) -> tuple[bool, bool, int, int, float]:
        """A right program is best, then one that assumes less, delegates more, or is quicker."""
        if not (self.is_right and (result := self.build.result)):
            return False, bool(self.build.result), 0, 0, 0
        time = result.milliseconds(self.method.settings.target)
        return True, True, -len(self.failed_probes), -len(result.survey.cpu_operators), -time

    @property
    def on_cpu(self) -> set[str]:
        """The model's nodes that run on the CPU."""
        names = self.build.result.on_cpu if self.build.result else ()
        return {origin_of(node) for node in self.lowered.operations if node.name in names}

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
        ranges, fixes = self.lowered.model.ranges, (*self.quantizer_fixes, *self.build.fixes)
        # A node that a rule or the quantizer made has no place in the model.
        named = (*self.precisions, *map(tensor_of, ranges), *(fix.node for fix in fixes))
        places = self.method.original.analysis(places_of)
        rounder = self.lifter.rounder if self.lifter and self.mix and self.mix.rounded else None
        return MethodRecipe(
            graph=fingerprint(self.method.original),
            nodes=places | {name: "" for name in named if name not in places},
            withheld=tuple(self.engine.withheld),
            precisions=dict(self.precisions),
            ranges=dict(ranges),
            rounding=rounder.recipe if rounder else None,
            cures=fixes,
        )

    def judged(self, readings: Readings) -> Candidate:
        """Add these readings, in place of earlier ones of the same samples, and judge again."""
        assert self.verifier
        readings = {**self.readings, **readings}
        return replace(self, readings=readings, verdict=self.verifier.verdict(readings))
