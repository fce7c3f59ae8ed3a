"""One method on its way: repair, quantize, lower, and hold each step against the user's model."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from fxmend.diagnostics import Finding
from fxmend.diagnostics.recipe import Cure, MethodRecipe
from fxmend.diagnostics.report import Assumption, Lifted, OutputError
from fxmend.lowering.attempt import Attempt
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.build import Build, Builder
from fxmend.lowering.quantization.lifting import Lifter, Mix, mark_precisions, precisions_of
from fxmend.lowering.quantization.losses import ratios_along
from fxmend.lowering.quantization.ranges import tensor_of
from fxmend.lowering.recovery import findings
from fxmend.lowering.recovery.clock import Clock, GaveUp
from fxmend.lowering.recovery.search import Search
from fxmend.lowering.repairing import faithful, repaired
from fxmend.lowering.replay import fingerprint, require_known
from fxmend.lowering.settings import Settings
from fxmend.lowering.verification.made_up import made_up_samples
from fxmend.lowering.verification.ranges import range_assumptions
from fxmend.lowering.verification.samples import Answers, Sample
from fxmend.lowering.verification.unseen import integer_probes, padded_inputs
from fxmend.lowering.verification.verdict import Limits, Readings, Verdict
from fxmend.lowering.verification.verifier import Verifier
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import is_random
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.qdq import is_quantized

# Where the program loses more than its q/dq graph showed, that graph must gain so much.
_SPARE_DB = 6.0


class MethodLowering:
    """After `run`, `built.result` is None where the method could not be saved."""

    def __init__(self, draft: Draft, attempt: Attempt, settings: Settings, clock: Clock) -> None:
        self.original, self.attempt, self.settings, self.clock = draft, attempt, settings, clock
        self.target, self.backend = settings.target, backend_of(settings.target)
        self.quantizes = self.target.quantized and not draft.analysis(is_quantized)
        self.not_executed = self._why_not_execute()
        self.given = settings.recipe.methods[attempt.method] if settings.recipe else None
        self.built = Build(draft)
        self.precisions: dict[str, Any] = dict(self.given.precisions) if self.given else {}
        self._cures: list[Cure] = []
        if self.given:
            self.attempt = dataclasses.replace(attempt, ranges=self.given.ranges)
        self.verifier: Verifier | None = None
        self.simulated: Readings = {}
        """The draft that was lowered, against the model."""
        self.verdict = Verdict()
        """The program against the model, or its draft where it was not executed."""
        self.lifted: list[Lifted] = []
        self.assumptions: list[Assumption] = []
        self.node_db: dict[str, float] = {}
        """The q/dq graph against the float model, at each of the model's nodes."""
        self._notes: list[str] = []
        self._met: list[Finding] = []
        self._why_lost = "the backend's rounding loses it, at no single operator"

    @property
    def met(self) -> list[Finding]:
        """The findings that no rule foresaw."""
        met, failure = [*self._met, *self.built.met], self.verdict.failure
        if failure and not any(finding.stands for finding in met):
            met.append(self.built.loss or findings.unfixed(GaveUp(self._why_lost, failure), []))
        return met

    @property
    def notes(self) -> list[str]:
        return [*self._notes, *self.built.notes, *self.verdict.notes, *self.backend.notes()]

    @property
    def outputs(self) -> list[OutputError]:
        if not (self.verifier and self.built.result and self.built.samples):
            return []
        alone = self.verifier.verdict(self.simulated).outputs if self.quantizes else []
        of_graph = self.built.result.verdict.outputs if self.quantizes else []
        parts = {"quantization_db": alone, "graph_db": of_graph}
        return [
            output.model_copy(
                update={
                    key: o.db for key, each in parts.items() for o in each if o.name == output.name
                }
            )
            for output in self.verdict.outputs
        ]

    @property
    def recipe(self) -> MethodRecipe:
        return MethodRecipe(
            graph=fingerprint(self.original),
            withheld=tuple(self.context.engine.withheld),
            precisions=self.precisions,
            ranges=dict(self.built.draft.model.ranges),
            cures=(*self._cures, *self.built.cures),
        )

    def run(self) -> None:
        if not self._repair():
            return
        if self.quantizes:
            self._quantize_and_lower()
        else:
            self._lower(self.built.draft)
        if self.verifier and self.built.result:
            self._find_assumptions(self.verifier, self.built.result.compiled.buffer)

    def add_finding(self, finding: Finding) -> None:
        self._met.append(finding)

    def judge(self, given: Answers) -> None:
        """Hold the program's answers against the model's. Other samples count as simulated."""
        if self.verifier:
            readings = {**self.simulated, **self.verifier.read(self.built.samples, given)}
            self.verdict = self.verifier.verdict(readings)
            self.assumptions += self.verifier.assumptions(readings)

    def _why_not_execute(self) -> str | None:
        if not self.settings.verify:
            return "verification was switched off"
        if self.original.model.inputs is None:
            return "there are no example inputs"
        if any(map(is_random, self.original.operations)):
            return "the model draws random numbers, so its results cannot be compared"
        return self.attempt.executor.why_not

    def _repair(self) -> bool:
        self.clock.say("repairing")
        original, pipeline = self.original, self.settings.pipeline
        compares = self.settings.verify or self.quantizes
        compares &= original.model.inputs is not None and not any(
            map(is_random, original.operations)
        )
        if compares:
            original.model = dataclasses.replace(original.model, padded=padded_inputs(original))
        withheld = self.given.withheld if self.given else ()
        repair = repaired(original, pipeline, self.target, withheld, "the recipe withholds it")
        fatal = {rule.code for rule in pipeline.rules if rule.stops_lowering}
        goes_on = not any(f.stands and f.code in fatal for f in repair.report.findings)
        if compares and goes_on:
            self.verifier = Verifier(original, self._limits(repair.draft), self.quantizes)
            self._notes += self.verifier.notes
            if self.given:
                self.simulated = self.verifier.simulate(repair.draft)
            else:
                repair, self.simulated = faithful(repair, pipeline, self.verifier)
            if self.verifier.verdict(self.simulated).failure:
                self._why_lost = "the exported graph already differs from the model in eager mode"
        self.built, self.context, self.report = Build(repair.draft), repair.context, repair.report
        # A fix may have replaced a custom operator.
        self.not_executed = self.not_executed or self.attempt.missing_kernel(repair.draft)
        rules = [rule for rule in pipeline.rules if rule.code not in self.context.engine.withheld]
        least, cures = self.settings.min_partition_operators, self._given_cures(of_quantizer=False)
        self.builder = Builder(self.attempt, rules, self.clock, least, cures)
        if self.given:
            require_known(self.precisions, (node.name for node in self.report.graph), "a precision")
            mark_precisions(repair.draft, self.precisions)
        return goes_on

    def _given_cures(self, of_quantizer: bool) -> list[Cure]:
        cures = self.given.cures if self.given else ()
        return [cure for cure in cures if (cure.stage == "quantize") == of_quantizer]

    def _limits(self, draft: Draft) -> Limits:
        settings = self.settings
        if self.quantizes and settings.quantizer is None:
            limits = Limits.of_quantizing(self.target, settings.tolerance)
        else:
            limits = Limits.of(draft, self.target, settings.tolerance)
        return dataclasses.replace(limits, metric=settings.metric)

    def _quantize_and_lower(self) -> None:
        self.clock.say("quantizing")
        if not (made := self._quantize()):
            return
        floats, quantized = made
        if not self.verifier:
            self._lower(quantized)
            return
        is_own = self.settings.quantizer is None
        marks = (Mark.WIDE,) * (is_own and self.backend.widens(self.target)) + (Mark.FLOAT,)
        is_curable = not self.verifier.verdict(self.simulated).failure
        marks *= self.settings.mixed_precision and is_curable and not self.given
        lifter = Lifter(
            floats, self.attempt.quantize, self.verifier, self.target, self.clock, marks
        )
        mix = lifter.mix((), quantized)
        mix = lifter.with_best_ranges(mix) if is_own and quantized.model.ranges else mix
        mix = lifter.improve(mix, aims=is_own and not self.settings.metric)
        self._lower_mix(mix, is_curable)
        optional = {origin for lift in mix.lifts if not lift.is_needed for origin in lift.origins}
        is_refused = self.target.capabilities.explains_refusals and optional & self.built.left
        if optional and (is_refused or not self._is_right):
            # What was only nice to have may have cost an operator its place on the accelerator.
            plainer = lifter.mix(tuple(lift for lift in mix.lifts if lift.is_needed))
            if not plainer.verdict.failure:
                mix = plainer if self._is_better(plainer) else mix
        loses_more = self.built.result and self.verdict.failure and not mix.verdict.failure
        if loses_more and (richer := lifter.improve(mix, _SPARE_DB)).lifts != mix.lifts:
            self._is_better(richer)
        self.node_db = ratios_along(self.original, self.built.draft, self.original.model.samples[0])

    def _quantize(self) -> tuple[Draft, Draft] | None:
        """The draft as the quantizer took it, and its q/dq graph."""
        draft, builder = self.built.draft, self.builder
        if not (draft.model.calibration or self.given or self.target.numbers.dynamic):
            self._notes.append("Calibrated on the example inputs alone. Give calibration data.")
        samples = [Sample(draft.model.samples[0])]
        attempt = functools.partial(self.attempt.quantize_faithfully, rounds=False)
        search = Search(
            draft, samples, attempt, lambda _: 0, Mark.FLOAT, self.target, builder.rules, self.clock
        )
        search.adopt(self._given_cures(of_quantizer=True))
        try:
            made = search.run(functools.partial(builder.check_toolchain, False))
        except GaveUp as ending:
            if ending.failure.kind != "precision":
                self._met += [
                    *findings.fixed(search.recoveries),
                    findings.unfixed(ending, search.units),
                ]
                return None
            made = (whole := search.whole()), self.attempt.quantize(whole)
        self._met += findings.fixed(search.recoveries)
        self._cures = search.cures
        known = [
            *map(tensor_of, made[1].model.ranges),
            *(node.name for node in made[1].graph.nodes),
        ]
        require_known(map(tensor_of, self.attempt.ranges), known, "a range")
        return made

    def _lower_mix(self, mix: Mix, is_curable: bool = True) -> None:
        if mix.verdict.failure and is_curable:
            self._why_lost = f"quantizing loses it, and {mix.why_not_better}"
        self.simulated, self.lifted = mix.readings, mix.lifted or self._given_lifts()
        if not self.given:
            self.precisions = precisions_of(mix.lifts, self.target)
        nearest = min(reading.db for reading in mix.readings.values())
        attempt = dataclasses.replace(self.attempt, graph_db=nearest)
        self.builder = dataclasses.replace(self.builder, attempt=attempt)
        self._lower(mix.draft)

    def _given_lifts(self) -> list[Lifted]:
        given = self.given.precisions if self.given else {}
        return [
            Lifted(node=node.name, tensor="tensors", precision=given[node.name], source=node.source)
            for node in self.report.graph
            if node.name in given
        ]

    def _is_better(self, mix: Mix) -> bool:
        """Lower `mix`, and keep it if it is right where the last was not, or more delegated."""
        before, rank = dict(vars(self)), (self._is_right, -self.built.on_cpu)
        self._lower_mix(mix)
        if self._is_right and (True, -self.built.on_cpu) > rank:
            return True
        vars(self).update(before)
        return False

    @property
    def _is_right(self) -> bool:
        return bool(self.built.result) and not self.verdict.failure

    def _lower(self, draft: Draft) -> None:
        if self.quantizes:
            self.report = self.settings.pipeline.run_again(draft, self.context, self.report)
        self.backend.prepare(draft)
        samples = []
        if self.verifier and not self.not_executed:
            half = self.target.numbers.float_bits == 16
            made_up, notes = made_up_samples(self.original, draft.analysis(is_quantized))
            samples = [*self.verifier.chosen(draft, self.simulated, half), *made_up]
            self._notes = [*self._notes, *notes]
        self.clock.say("lowering and executing" if samples else "lowering")
        # Where the draft's limits are not the model's, rounding matters only if the latter fail.
        is_lenient = bool(self.quantizes or self.settings.metric)
        for takes_loss in (True, False) if is_lenient else (False,):
            self.built, self.assumptions = self.builder.build(draft, samples, takes_loss), []
            self.judge(self.built.result.answers if self.built.result else [])
            if not (
                self.verdict.failure and self.built.result and self.built.result.verdict.failure
            ):
                break

    def _find_assumptions(self, verifier: Verifier, buffer: bytes) -> None:
        self.assumptions += range_assumptions(self.original, self.built.draft, self.target)
        if self.built.samples:
            execute = functools.partial(self.attempt.execute, buffer, self.built.draft)
            probes = integer_probes(
                self.original, large=not self.built.draft.analysis(is_quantized)
            )
            self.assumptions += verifier.failed(probes, execute)
