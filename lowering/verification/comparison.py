"""The one comparison: hold answers against a reference's, and tell a miscompile from rounding."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Target
from fxmend.diagnostics.capabilities import INT8
from fxmend.diagnostics.report import OutputError
from fxmend.lowering.failure import Failure, Kind, Stage
from fxmend.lowering.verification.noise import noisy_runs
from fxmend.lowering.verification.samples import Answers, GraphSession, Samples, answers
from fxmend.lowering.verification.ties import nudged_runs, within_reach, without_ties
from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.qdq import Encoding, is_dq, is_q, is_quantized, operand_of
from fxmend.passes.graph.tensors import describe
from fxmend.runtime.compare import UNRELATED_DB, is_discrete, ratio_beside_fills, sqnr

_SHALLOW, _DEEP_FLOAT16_DB = 64, 20.0


@dataclass(frozen=True)
class Limits:
    """In dB: what needs no explanation, and the least that passes where rounding explains it."""

    good: float
    least: float

    @classmethod
    def of(cls, draft: Draft, target: Target, tolerance: float | None = None) -> Limits:
        if tolerance is not None:
            return cls(tolerance, tolerance)
        numbers = INT8 if draft.analysis(is_quantized) and not target.quantized else target.numbers
        if numbers.float_bits != 16:
            return cls(numbers.good_db, numbers.least_db)
        # Rounding errors add up in power, so a deep model is allowed more of them.
        allowance = 10 * math.log10(max(1, len(draft.operations) / _SHALLOW))
        return cls(numbers.good_db, round(max(_DEEP_FLOAT16_DB, numbers.least_db - allowance), 1))


@dataclass(frozen=True)
class Verdict:
    """Each result at its worst, and the gravest failure among them."""

    outputs: list[OutputError]
    failure: Failure | None = None


class Comparison:
    """Judges answers to `samples` by those of `draft`, or by `expected`, which it stands for.

    With `rounding`, the answers are a program's for that target, and an error that its number
    formats cannot explain is a mismatch. Without, any error is a loss of precision.
    """

    def __init__(
        self,
        draft: Draft,
        samples: Samples,
        limits: Limits,
        expected: Answers | None = None,
        rounding: Target | None = None,
    ) -> None:
        self.draft, self.samples, self.limits, self.rounding = draft, samples, limits, rounding
        self.expected = answers(GraphSession(draft), samples) if expected is None else expected
        written = [node for node in draft.inputs if node in written_placeholders(draft)]
        outputs: Any = draft.output.args[0]
        self.results = {f"input {node.name}": node for node in written}
        self.results |= {f"output {place}": node for place, node in enumerate(outputs)}
        self._nudged = functools.cache(functools.partial(nudged_runs, draft, samples))

    def judge(self, given: Answers, stage: Stage = "execute") -> Verdict:
        if any(len(got) != len(self.results) for got in given):
            message = f"there are {len(given[0])} results, not {len(self.results)}"
            return Verdict([], Failure(stage, "mismatch", message))
        outputs, failures = [], []
        for place, name in enumerate(self.results):
            ratios = []
            for call, sample in enumerate(self.samples):
                db, kind, what = self._judge_one(call, place, given[call][place])
                if kind == "mismatch" or (kind and sample.typical):
                    failures.append(Failure(stage, kind, f"{name} {what} on {sample.name}", db=db))
                ratios += [db] if sample.typical else []
            db = min(ratios, default=db)
            outputs.append(OutputError(name=name, db=db, required_db=self.limits.least))
        gravest = min(failures, key=lambda f: (f.kind != "mismatch", f.db), default=None)
        return Verdict(outputs, gravest)

    def _judge_one(self, call: int, place: int, got: Any) -> tuple[float, Kind | None, str]:
        want, limits = self.expected[call][place], self.limits
        if (describe(want) or want) != (describe(got) or got):
            what = f"is {describe(got) or got}, not {describe(want) or want}"
            return UNRELATED_DB, "mismatch", what
        if not isinstance(want, Tensor):
            return sqnr(want, got), None, ""
        if want.is_floating_point():
            # Where the model itself has no number, any will do; the CPU does not saturate.
            result = list(self.results.values())[place]
            got = torch.where(want.isnan(), want, _saturated(got, result))
        for level in dict.fromkeys((math.inf, limits.good, limits.least)):
            tied = [] if level == math.inf else [run[call][place] for run in self._nudged(level)]
            db = ratio_beside_fills(want, steady := without_ties(want, got, tied))
            if db >= limits.good and level >= limits.good:
                return db, None, ""
        differ = f"{int((want != steady).sum())} of {want.numel()} differ"
        figure = differ if is_discrete(want) else f"{db:.1f} dB"
        has_nan = bool((want.isfinite() & ~got.isfinite()).any())
        figure += ", with NaN or infinity" if has_nan else ""
        if self.rounding:
            rounded = within_reach(want, got, [run[call][place] for run in self._noisy_runs])
            tied = [run[call][place] for run in self._nudged(limits.good)]
            rounded |= without_ties(want, got, tied) == want
            if ratio_beside_fills(want, torch.where(rounded, want, got)) < min(limits.good, 60):
                return db, "mismatch", f"is wrong ({figure})"
        return db, "precision" if db < limits.least else None, f"has lost its precision ({figure})"

    @functools.cached_property
    def _noisy_runs(self) -> list[Answers]:
        assert self.rounding
        half = self.rounding.capabilities.floats.float_bits == 16
        return noisy_runs(self.draft, self.samples, half)


def _saturated(got: Tensor, result: Any) -> Tensor:
    if isinstance(result, Node) and is_dq(result) and is_q(operand_of(result)):
        encoding = Encoding.of(result)
        if encoding.is_plain:
            return got.clamp(*encoding.range)
    return got
