"""The one comparison: hold answers against a reference's, and tell a miscompile from rounding."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_map_only, tree_unflatten

from fxmend.diagnostics import InputError, Target
from fxmend.diagnostics.errors import summarize
from fxmend.lowering.scenarios.samples import (
    Answers,
    GraphSession,
    Origin,
    Sample,
    Samples,
    Simulation,
    has_state,
    scenarios,
    simulated,
    threads_for,
)
from fxmend.lowering.verification import policy
from fxmend.lowering.verification.excuses import Answer
from fxmend.lowering.verification.gauge import Gauge, Ratio
from fxmend.lowering.verification.noise import noisy_run, within_reach
from fxmend.lowering.verification.policy import Excuse, Limits
from fxmend.lowering.verification.ties import behind_decisions, decisions_made, nudged_runs
from fxmend.lowering.verification.verdict import (
    OutputResult,
    Reading,
    Readings,
    Verdict,
    verdict_of,
)
from fxmend.lowering.worker.failure import Stage
from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.tensors import bytes_of, describe
from fxmend.runtime.compare import UNRELATED_DB, is_discrete, sqnr

_KEPT_BYTES, _USUAL_SAMPLES = 2**28, 32


class Comparison:
    """Judges answers to `samples` by those of `draft`, or of a `reference` that it stands for.

    With `rounding`, the answers are a program's for that target, and an error that its number
    formats cannot explain is a mismatch. Without, any error is a loss of precision.
    """

    def __init__(
        self,
        draft: Draft,
        samples: Samples,
        limits: Limits,
        reference: Simulation | None = None,
        rounding: Target | None = None,
    ) -> None:
        self.draft, self.samples, self.limits, self.rounding = draft, samples, limits, rounding
        self.reference = reference or GraphSession(draft)
        written = [node for node in draft.inputs if node in written_placeholders(draft)]
        outputs: Any = draft.output.args[0]
        self.results = {f"input {node.name}": node for node in written}
        self.results |= {f"output {place}": node for place, node in enumerate(outputs)}
        self._places = {
            sample: (scenario, place)
            for scenario in scenarios(samples, has_state(draft))
            for place, sample in enumerate(scenario)
        }
        # Answers that do not fit the memory set aside for them are computed again.
        size = sum(bytes_of(node) for node in self.results.values() if isinstance(node, Node))
        kept = max(2, _KEPT_BYTES // max(1, size))
        self._expected = functools.lru_cache(kept)(self._answers)
        few = functools.lru_cache(max(2, kept // policy.TIE_RUNS))
        self._nudged = few(functools.partial(nudged_runs, draft))
        self._noisy = functools.lru_cache(max(2 * policy.NOISY_RUNS, kept // 2))(
            functools.partial(noisy_run, draft)
        )
        self._usual = min(kept, _USUAL_SAMPLES)

    def expected(self, sample: Sample) -> list[Any]:
        scenario, place = self._place_of(sample)
        return self._expected(scenario)[place]

    @functools.cached_property
    def gauges(self) -> list[Gauge]:
        typical = [sample for sample in self.samples if sample.typical] or self.samples
        typical = [sample for sample in typical if sample.origin is Origin.USER] or typical
        usual = [self.expected(s) for s in typical[:: math.ceil(len(typical) / self._usual)]]
        return [
            Gauge(node, [wants[place] for wants in usual], self.limits)
            for place, node in enumerate(self.results.values())
        ]

    def gauges_for(self, sample: Sample) -> list[Gauge]:
        """An output may be far smaller late in a stream than in the user's first calls."""
        return self._late_gauges if sample.origin is Origin.STREAM else self.gauges

    @functools.cached_property
    def _late_gauges(self) -> list[Gauge]:
        late = [s for s in self.samples if s.origin is Origin.STREAM and not s.state]
        usual = [self.expected(sample) for sample in late[-self._usual :]]
        return [
            gauge.with_usual([wants[place] for wants in usual])
            for place, gauge in enumerate(self.gauges)
        ]

    def judge(self, given: Answers, stage: Stage = "execute") -> Verdict:
        """Give the verdict on `given`, which holds the outputs for all the samples."""
        return verdict_of(self.read(self.samples, given), self.limits, stage)

    def read(self, samples: Samples, given: Any) -> Readings:
        """Compare each sample's outputs. `given` may be an iterator, which bounds the memory."""
        return {s: self._reading(s, got) for s, got in zip(samples, given, strict=True)}

    def _place_of(self, sample: Sample) -> tuple[tuple[Sample, ...], int]:
        return self._places.get(sample, ((sample,), 0))

    def _answers(self, scenario: tuple[Sample, ...]) -> Answers:
        if not scenario[0].state:
            self.reference.reset()
        with threads_for(self.draft):
            return list(simulated(self.reference, scenario))

    def _reading(self, sample: Sample, given: list[Any]) -> Reading:
        wants = self.expected(sample)
        if len(given) != len(wants) or len(wants) != len(self.results):
            what = f"has {len(given)} results, not {len(wants)},"
            return Reading([OutputResult("the program", Ratio(UNRELATED_DB), what, is_wrong=True)])
        results = list(self._results(sample, wants, given))
        is_scored = self.limits.metric and sample.typical and not any(r.is_wrong for r in results)
        return Reading(results, self._score(wants, given) if is_scored else None)

    def _results(
        self, sample: Sample, wants: list[Any], given: list[Any]
    ) -> Iterator[OutputResult]:
        for place, (name, want, got) in enumerate(zip(self.results, wants, given, strict=True)):
            if (describe(want) or want) != (describe(got) or got):
                what = f"is {describe(got) or got}, not {describe(want) or want}"
                yield OutputResult(name, Ratio(UNRELATED_DB), what, is_wrong=True)
            elif isinstance(want, Tensor):
                yield self._result(sample, place, name, want, got)
            else:
                yield OutputResult(name, Ratio(sqnr(want, got)))

    def _result(
        self, sample: Sample, place: int, name: str, want: Tensor, got: Tensor
    ) -> OutputResult:
        """Each excuse is tried only while the answer falls short without it."""
        limits, gauge, node = self.limits, self.gauges_for(sample)[place], self.results[name]
        scenario, call = self._place_of(sample)

        def nudged(level: float) -> list[Tensor]:
            may_tie = node in self.draft.analysis(behind_decisions)
            return [run[call][place] for run in self._nudged(scenario, level)] if may_tie else []

        def noisy(half: bool, count: int = policy.NOISY_RUNS) -> list[Tensor]:
            runs = (self._noisy(scenario, half, number) for number in range(count))
            return [run[call][place] for run in runs if run]

        enough = limits.good if self.rounding else limits.least
        answer = plain = Answer(gauge, want, got).with_format_limits(node, enough)
        if answer.ratio.score < enough:
            answer = plain = answer.without_residue(lambda: noisy(False))
        may_tie = is_discrete(want) or not limits.is_given
        for level in dict.fromkeys((limits.good, limits.least)) if may_tie else ():
            if answer.ratio.score < enough:
                answer = plain.without_ties(nudged(level), Excuse.NEAR_TIE)
        if answer.excused.get(Excuse.NEAR_TIE, 0) > limits.changed_share * want.numel():
            answer = answer.with_exact_ties(plain, nudged(policy.EXACT_TIE_DB))
        is_wrong = False
        if self.rounding and plain.ratio.score < enough:
            is_wrong = self._is_beyond_rounding(plain, noisy, nudged(limits.good))
        if is_wrong and answer.ratio.score >= enough:
            # It passes only by ties that rounding does not reach.
            answer = plain
        elif plain.ratio.score >= limits.least and not is_wrong:
            answer = plain
        figure = answer.figure
        if is_wrong:
            figure = f"is wrong ({figure})" + (answer.ratio.where and f" in {answer.ratio.where}")
        return OutputResult(
            name,
            answer.ratio,
            figure,
            is_wrong,
            choices=gauge.choices(want, got),
            is_classifier=gauge.is_classifier,
            excused=answer.excused,
            elements=want.numel(),
            decisions=min(want.numel(), self.draft.analysis(decisions_made) or want.numel()),
        )

    def _is_beyond_rounding(self, answer: Answer, noisy: Any, nudged: list[Tensor]) -> bool:
        """Whether an error stays when all that rounding and its near-ties explain is taken away."""
        assert self.rounding
        answer, good = answer.without_ties(nudged, Excuse.NEAR_TIE), self.limits.good
        if answer.ratio.score >= good:
            return False
        half = self.rounding.capabilities.floats.float_bits == 16
        has_tail = self.rounding.numbers.float_bits == 16
        # A further run only explains more. The tail, though, is defined by all of them.
        for count in range(policy.NOISY_RUNS if has_tail else 2, policy.NOISY_RUNS + 1):
            explained = within_reach(answer.want, answer.got, noisy(half, count), has_tail)
            rest = replace(answer, got=torch.where(explained, answer.want, answer.got))
            if rest.ratio.score >= min(good, policy.EXPLAINED_DB):
                return False
        return True

    def _score(self, wants: list[Any], given: list[Any]) -> float:
        assert self.limits.metric
        structure = self.draft.model.program.call_spec.out_spec
        outputs = (each[len(each) - structure.num_leaves :] for each in (wants, given))
        copies = (tree_map_only(Tensor, torch.clone, each) for each in outputs)
        try:
            return float(self.limits.metric[0](*(tree_unflatten(c, structure) for c in copies)))
        except Exception as error:
            raise InputError(
                f"The metric raised {summarize(error)}\nIt gets the model's outputs and then the"
                " program's, each as the model returns them, and gives one number."
            ) from error
