"""The one comparison: hold answers against a reference's, and tell a miscompile from rounding."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_map_only, tree_unflatten

from fxmend.diagnostics import InputError, Target
from fxmend.diagnostics.errors import summarize
from fxmend.lowering.failure import Stage
from fxmend.lowering.verification.gauge import Gauge, Ratio
from fxmend.lowering.verification.noise import noisy_runs
from fxmend.lowering.verification.samples import (
    Answers,
    GraphSession,
    Sample,
    Samples,
    has_state,
    scenarios,
)
from fxmend.lowering.verification.ties import (
    behind_decisions,
    nudged_runs,
    within_reach,
    without_ties,
)
from fxmend.lowering.verification.verdict import (
    Limits,
    Reading,
    Readings,
    Result,
    Verdict,
    verdict_of,
)
from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.qdq import Encoding, is_dq, is_q, operand_of
from fxmend.passes.graph.tensors import bytes_of, describe
from fxmend.runtime.compare import UNRELATED_DB, is_discrete, sqnr
from fxmend.runtime.session import Session

_KEPT_BYTES, _USUAL_SAMPLES, _RUNS_FOR_EACH = 2**28, 32, 16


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
        reference: Session | None = None,
        rounding: Target | None = None,
    ) -> None:
        self.draft, self.samples, self.limits, self.rounding = draft, samples, limits, rounding
        self.reference = reference or GraphSession(draft)
        written = [node for node in draft.inputs if node in written_placeholders(draft)]
        outputs: Any = draft.output.args[0]
        self.results = {f"input {node.name}": node for node in written}
        self.results |= {f"output {place}": node for place, node in enumerate(outputs)}
        self._scenarios = {s: each for each in scenarios(samples, has_state(draft)) for s in each}
        # Answers that do not fit the memory set aside for them are computed again.
        size = sum(bytes_of(node) for node in self.results.values() if isinstance(node, Node))
        kept = max(2, _KEPT_BYTES // max(1, size))
        self._expected = functools.lru_cache(kept)(self._answers)
        few = functools.lru_cache(max(2, kept // _RUNS_FOR_EACH))
        self._nudged = few(functools.partial(nudged_runs, draft))
        self._noisy = few(self._noisy_runs)
        self._usual = min(kept, _USUAL_SAMPLES)

    def expected(self, sample: Sample) -> list[Any]:
        scenario = self._scenario(sample)
        return self._expected(scenario)[scenario.index(sample)]

    @functools.cached_property
    def gauges(self) -> list[Gauge]:
        typical = [sample for sample in self.samples if sample.typical] or self.samples
        usual = [self.expected(s) for s in typical[:: math.ceil(len(typical) / self._usual)]]
        return [
            Gauge(node, [wants[place] for wants in usual], self.limits.fine)
            for place, node in enumerate(self.results.values())
        ]

    def judge(self, given: Answers, stage: Stage = "execute") -> Verdict:
        """`given` holds the answers to all the samples."""
        return verdict_of(self.read(self.samples, given), self.limits, stage)

    def read(self, samples: Samples, given: Any) -> Readings:
        """`given` may be an iterator, so that no more than one answer is held at a time."""
        return {s: self._reading(s, got) for s, got in zip(samples, given, strict=True)}

    def _scenario(self, sample: Sample) -> tuple[Sample, ...]:
        return self._scenarios.get(sample, (sample,))

    def _answers(self, scenario: tuple[Sample, ...]) -> Answers:
        if has_state(self.draft):
            self.reference.reset()
        return [self.reference.call("", sample.inputs) for sample in scenario]

    def _noisy_runs(self, scenario: tuple[Sample, ...]) -> list[Answers]:
        assert self.rounding
        return noisy_runs(self.draft, scenario, self.rounding.capabilities.floats.float_bits == 16)

    def _reading(self, sample: Sample, given: list[Any]) -> Reading:
        wants = self.expected(sample)
        if len(given) != len(wants) or len(wants) != len(self.results):
            what = f"has {len(given)} results, not {len(wants)},"
            return Reading([Result("the program", Ratio(UNRELATED_DB), what, is_wrong=True)])
        results = list(self._results(sample, wants, given))
        is_scored = self.limits.metric and sample.typical and not any(r.is_wrong for r in results)
        return Reading(results, self._score(wants, given) if is_scored else None)

    def _results(self, sample: Sample, wants: list[Any], given: list[Any]) -> Iterator[Result]:
        for place, (name, want, got) in enumerate(zip(self.results, wants, given, strict=True)):
            if (describe(want) or want) != (describe(got) or got):
                what = f"is {describe(got) or got}, not {describe(want) or want}"
                yield Result(name, Ratio(UNRELATED_DB), what, is_wrong=True)
            elif isinstance(want, Tensor):
                yield self._result(sample, place, name, want, got)
            else:
                yield Result(name, Ratio(sqnr(want, got)))

    def _result(self, sample: Sample, place: int, name: str, want: Tensor, got: Tensor) -> Result:
        limits, gauge, node = self.limits, self.gauges[place], self.results[name]
        scenario = self._scenario(sample)

        def picked(runs: list[Answers]) -> list[Tensor]:
            return [run[scenario.index(sample)][place] for run in runs]

        def tied(level: float) -> list[Tensor]:
            may_tie = node in self.draft.analysis(behind_decisions)
            return picked(self._nudged(scenario, level)) if may_tie else []

        if want.is_floating_point():
            # Where the model itself has no number, any will do; the CPU does not saturate.
            got = torch.where(want.isnan(), want, _saturated(got, node))
        agreement, steady, ratio = gauge.agreement(want, got), got, gauge.worst(want, got)
        enough = limits.good if self.rounding else limits.least
        falls_short = ratio.score < limits.least
        for level in dict.fromkeys((limits.good, limits.least)):
            if ratio.score >= enough:
                return Result(name, ratio, agreement=agreement, is_tipped=falls_short)
            ratio = gauge.worst(want, steady := without_ties(want, got, tied(level)))
        if self.rounding:
            is_half = self.rounding.numbers.float_bits == 16
            rounded = within_reach(want, got, picked(self._noisy(scenario)), tail=is_half)
            rounded |= without_ties(want, got, tied(limits.good)) == want
            if gauge.worst(want, torch.where(rounded, want, got)).score < min(limits.good, 60):
                if ratio.score >= enough:  # only by ties that rounding does not reach
                    ratio, steady = gauge.worst(want, got), got
                within = f" in {ratio.where}" if ratio.where else ""
                what = f"is wrong ({_figure(want, got, steady, ratio)}){within}"
                return Result(name, ratio, what, True, agreement)
        is_tipped = falls_short and ratio.score >= limits.least
        return Result(name, ratio, _figure(want, got, steady, ratio), False, agreement, is_tipped)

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


def _figure(want: Tensor, got: Tensor, steady: Tensor, ratio: Ratio) -> str:
    differ = f"{int((want != steady).sum())} of {want.numel()} differ"
    has_nan = bool((want.isfinite() & ~got.isfinite()).any())
    figure = differ if is_discrete(want) else f"{ratio.db:.1f} dB"
    return figure + (", with NaN or infinity" if has_nan else "")


def _saturated(got: Tensor, result: Any) -> Tensor:
    if isinstance(result, Node) and is_dq(result) and is_q(operand_of(result)):
        encoding = Encoding.of(result)
        if encoding.is_plain:
            return got.clamp(*encoding.range)
    return got
