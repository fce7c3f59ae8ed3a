"""Hold a program's outputs against its graph, and tell a miscompile from honest rounding."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.diagnostics import Target
from fxmend.diagnostics.report import OutputError
from fxmend.lowering.failure import Failure
from fxmend.lowering.noise import noisy_runs
from fxmend.lowering.sizes import resized_inputs
from fxmend.passes.draft import Draft
from fxmend.passes.evaluate import Runner
from fxmend.passes.qdq import Encoding, is_dq, is_q, is_quantized, operand_of
from fxmend.runtime.compare import ratios, sqnr

# In dB: what needs no explanation, and the least that passes even where rounding explains it.
FLOAT32_DB, FLOAT16_DB, QUANTIZED_DB = (60.0, 30.0), (40.0, 30.0), (25.0, 15.0)
_SHALLOW, _DEEP_FLOAT16_DB = 64, 20.0
# The share of elements that may land on the other side of a step, as of `floor` or `argmax`.
_FLIPS = 0.02


def trial_calls(draft: Draft) -> list[tuple[Any, ...]]:
    """The example inputs, a seeded second set since zeros hide bugs, and another dynamic size."""
    example = draft.subject.inputs
    assert example is not None
    generator = torch.Generator().manual_seed(0)
    quantized = draft.analysis(is_quantized)
    second = tuple(_varied(value, generator, quantized) for value in example)
    calls = [example]
    for call in filter(None, (second, resized_inputs(draft))):
        # The model may take only some values, as sorted edges or valid lengths.
        with contextlib.suppress(Exception):
            Runner(draft)(call)
            calls.append(call)
    return calls


def _varied(value: Any, generator: torch.Generator, quantized: bool) -> Any:
    """Other values of the same range. Integers stay, since they may be indices."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel():
        return value
    flat = value.detach().flatten()
    other = flat[torch.randperm(len(flat), generator=generator)].view(value.shape)
    if flat.min() == flat.max() and not quantized:
        other = value + torch.rand(value.shape, generator=generator)
    elif bool((flat.isfinite() & (flat != flat.round())).any()) and bool(flat.isfinite().all()):
        other = value.lerp(other, 0.7)
    return torch.empty_like(value).copy_(other)


class Reference:
    """What a draft computes for some calls. `tolerance` is the user's own least ratio in dB."""

    def __init__(
        self, draft: Draft, calls: Sequence[Sequence[Any]], target: Target, tolerance: float | None
    ) -> None:
        self.draft, self.calls, self.tolerance = draft, calls, tolerance
        self.quantized = draft.analysis(is_quantized)
        self.half = target.backend == "qnn"
        limits = QUANTIZED_DB if self.quantized else FLOAT16_DB if self.half else FLOAT32_DB
        self.good, self.least = limits if tolerance is None else (tolerance, tolerance)
        if tolerance is None and limits is FLOAT16_DB:
            # Rounding errors add up in power, so a deep model is allowed more of them.
            depth = max(1, len(draft.calls) / _SHALLOW)
            self.least = round(max(_DEEP_FLOAT16_DB, self.least - 10 * math.log10(depth)), 1)
        self.results: Any = draft.output.args[0]
        self.expected = list(map(Runner(draft), calls))

    def judge(self, outputs: Sequence[Sequence[Any]]) -> list[OutputError]:
        """Each output's ratio on the example inputs, or else a `Failure` raised."""
        count = len(self.results)
        if any(len(got) < count for got in outputs):
            raise Failure("execute", "mismatch", f"the program gives fewer than {count} outputs")
        for call, got in enumerate(outputs):
            for place, value in enumerate(got[len(got) - count :]):
                self._judge_one(call, place, value)
        dbs = ratios(self.expected[0], outputs[0])
        return [
            OutputError(name=f"output {i}", db=db, required_db=self.least)
            for i, db in enumerate(dbs)
        ]

    def _judge_one(self, call: int, place: int, got: Any) -> None:
        want, result = self.expected[call][place], self.results[place]
        if isinstance(want, Tensor) and isinstance(got, Tensor) and want.shape == got.shape:
            if want.is_floating_point():
                # Where the model itself has no number, any will do; the CPU does not saturate.
                got = torch.where(want.isnan(), want, _saturated(got, result).to(want.dtype))
            if (db := sqnr(want, got)) >= self.good:
                return
            noisy = [run[call][place] for run in self._noisy_runs]
            rounded = _within_noise(want, got, noisy)
            explained = sqnr(want, torch.where(rounded, want, got)) >= min(self.good, 60.0)
            if explained and self._is_tolerable(call, want, got, rounded):
                return
            kind = "precision" if explained else "mismatch"
            verb = "has lost its precision" if explained else "is wrong"
            nans = " and holds NaN or infinity" if (want.isfinite() & ~got.isfinite()).any() else ""
            message = f"the result {verb} ({db:.1f} dB){nans}"
            raise Failure("execute", kind, message, db=db)  # type: ignore[arg-type]
        if sqnr(want, got) < self.good:
            shapes = [list(v.shape) if isinstance(v, Tensor) else v for v in (got, want)]
            raise Failure("execute", "mismatch", "the result is {}, not {}".format(*shapes), db=-99)

    def _is_tolerable(self, call: int, want: Tensor, got: Tensor, rounded: Tensor) -> bool:
        if call > 0 or (self.tolerance is None and not want.is_floating_point()):
            return True
        if self.tolerance is not None or not got[want.isfinite()].isfinite().all():
            return False
        errors = torch.where(rounded, (want - got).abs().nan_to_num(0), 0).flatten()
        flips = errors.topk(math.ceil(_FLIPS * len(errors)) if len(errors) > 8 else 0).indices
        steady = got.flatten().index_copy(0, flips, want.flatten()[flips])
        return sqnr(want, got) >= self.least or sqnr(want.flatten(), steady) >= self.good

    @functools.cached_property
    def _noisy_runs(self) -> list[list[list[Any]]]:
        return noisy_runs(self.draft, self.calls, self.half)


def _saturated(got: Tensor, result: Any) -> Tensor:
    if isinstance(result, Node) and is_dq(result) and is_q(operand_of(result)):
        encoding = Encoding.of(result)
        if encoding.is_plain:
            return got.clamp(*encoding.range)
    return got


def _within_noise(want: Tensor, got: Tensor, noisy: list[Tensor]) -> Tensor:
    """Which elements are off by no more than rounding moves them."""
    moves = [
        (n.double() - want.double()).abs().nan_to_num(math.inf, math.inf)
        for n in noisy
        if n.shape == want.shape
    ]
    reach = torch.stack(moves).amax(0) if moves else torch.zeros(want.shape)
    error = (got.double() - want.double()).abs().nan_to_num(math.inf, math.inf)
    return error <= 2 * reach
