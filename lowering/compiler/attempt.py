"""One attempt to quantize or lower a draft. Each gives its result, or raises a `Failure`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import torch

from fxmend.cost.estimate import estimate
from fxmend.diagnostics import Target, ToolchainError
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.names import Names
from fxmend.diagnostics.recipe import Kind
from fxmend.lowering.backends.backend import LoweringOptions, backend_of
from fxmend.lowering.cache.results import Cache
from fxmend.lowering.compiler.jobs import Compile, Compiled, Quantize
from fxmend.lowering.quantization.pt2e import quantize
from fxmend.lowering.quantization.ranges import Ranges
from fxmend.lowering.quantization.sensitivity import without_rounding
from fxmend.lowering.scenarios.samples import (
    Answers,
    GraphSession,
    Samples,
    answers,
    has_state,
    scenarios,
    simulated,
    work_of,
)
from fxmend.lowering.verification.comparison import Comparison
from fxmend.lowering.verification.noise import rounding_of_weights
from fxmend.lowering.verification.policy import Limits
from fxmend.lowering.verification.verdict import Verdict
from fxmend.lowering.worker import wire
from fxmend.lowering.worker.client import Job, Task, end_idle_workers, retried, submit
from fxmend.lowering.worker.failure import Failure
from fxmend.lowering.worker.host import HostSession
from fxmend.lowering.worker.operators import custom_operators, without_kernels
from fxmend.lowering.worker.shelf import Shelf, make_room
from fxmend.partition.survey import Survey
from fxmend.passes.checking.toolchain import Toolchain
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import compute
from fxmend.passes.graph.functional import as_given, open_draft
from fxmend.passes.graph.isolation import waiting
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.tensors import bytes_of
from fxmend.passes.graph.work import multiply_adds
from fxmend.rounding.blocks import torchao_operators
from fxmend.rounding.weights import Remembered
from fxmend.runtime.by_name import NamedSession, to_model_order, to_program_order
from fxmend.runtime.codes import FloatSession, from_codes, to_codes
from fxmend.runtime.pte.reader import read_pte
from fxmend.runtime.session import Executor, Session

T = TypeVar("T")
# Weights of 4 bits may lose nearly all, and are then given more.
_UNRELATED_4_BIT_DB = -3.0
# In a model with fewer layers, a search soon finds the layer whose weights lose too much.
_DEEP_LAYERS = 16
_EMULATED_WORK, _NATIVE_WORK, _WORK_FOR_A_NODE = 6 * 10**8, 6 * 10**10, 5000
# A call of so much work takes longer than loading its program. Each worker holds a copy of that.
_WORK_FOR_A_WORKER, _LOADED_BYTES = 10**8, 2**29
# Each call of a runner is a file for each input and output.
_FEWEST_CALLS, _MOST_RUNNER_CALLS = 4, 256


@dataclass(frozen=True)
class Result:
    """A method that lowered. `answers` is empty where it was not executed."""

    draft: Draft
    packed: wire.Packed
    compiled: Compiled
    survey: Survey
    answers: Answers
    verdict: Verdict
    """The program against the draft that it was made of."""
    options: LoweringOptions

    @property
    def on_cpu(self) -> set[str]:
        """The names of the draft's nodes that run on the CPU."""
        left = {operator.node for operator in self.survey.cpu_operators}
        return {node.name for node in self.draft.operations if Mark.NODE.of(node) in left}

    def milliseconds(self, target: Target) -> float:
        """Estimate the time of one call."""
        return estimate(self.draft, target, self.on_cpu).milliseconds


@dataclass(frozen=True)
class Attempt:
    target: Target
    options: LoweringOptions = field(default_factory=LoweringOptions)
    tolerance: float | None = None
    quantizer: Any = None
    timeout: float | None = None
    method: str = "forward"
    ranges: Ranges = field(default_factory=dict)
    """The activation ranges that a recipe sets."""
    graph_db: float = math.inf
    """The q/dq graph against the model. A program that is nearer to the graph is no miscompile."""
    tolerates: tuple[Kind, ...] = ()
    """A program that differs from its draft in these ways is a result, whose verdict says so."""
    is_alone: bool = True
    """Whether the program has no other method."""
    shelf: Shelf = field(default_factory=Shelf)
    cache: Cache = field(default_factory=Cache)
    rounded: Remembered = field(default_factory=dict)
    device: Executor | None = None
    names: Mapping[str, Names] = field(default_factory=dict)
    """The model's, by method, for a program that may have its values in another order."""

    @property
    def toolchain(self) -> Toolchain:
        return self.options.toolchain

    @property
    def executor(self) -> Executor:
        return self.device or backend_of(self.target).executor

    def lower(self, draft: Draft, samples: Samples) -> Result:
        """Compile the draft, execute it on `samples` where that can be done, and compare."""
        if not (self.target.numbers.block and self.target.capabilities.is_emulated):
            return self._lower(draft, samples)
        # With weights in blocks, QNN now and then fails on a graph that it otherwise gets right.
        with contextlib.suppress(Failure):
            return self._lower(draft, samples)
        end_idle_workers()
        return dataclasses.replace(self, cache=Cache())._lower(draft, samples)

    def _lower(self, draft: Draft, samples: Samples) -> Result:
        packed = self._pack(draft, "lower")
        job = Compile({self.method: packed}, self.target, self.options, not self.is_alone)
        make_room(sum(map(bytes_of, draft.stored)))
        compiled = self.run(job, "compilation", self.seconds(draft))
        given, verdict = [], Verdict()
        if samples and not self.executor.why_not:
            given = self.execute(compiled.buffer, draft, samples)
            limits = Limits.of(draft, self.target, self.tolerance)
            good = max(limits.least, min(limits.good, self.graph_db))
            fine = limits.fine and not self.toolchain.is_stock
            limits = dataclasses.replace(limits, good=good, fine=fine, bounds_excuses=fine)
            verdict = Comparison(draft, samples, limits, rounding=self.target).judge(given)
        if verdict.failure and verdict.failure.kind not in self.tolerates:
            raise verdict.failure
        survey = compiled.surveys[self.method]
        return Result(draft, packed, compiled, survey, given, verdict, self.options)

    def run(self, job: Job[T], what: str, seconds: float) -> T:
        """Give a job's result, from the cache or else from a worker."""
        return self.cache.result(what, lambda: job, lambda: submit(job, seconds), self.shelf)

    def milliseconds(self, buffer: bytes, draft: Draft) -> float | None:
        """Time a call on the example inputs, on the device or natively on this machine."""
        if self.device or self.target.capabilities.is_emulated:
            return self.executor.milliseconds(buffer, self.method)
        seconds = self.seconds(draft)
        (method,) = (each for each in read_pte(buffer).methods if each.name == self.method)
        with (
            contextlib.suppress(Failure),
            contextlib.closing(HostSession(buffer, seconds)) as session,
        ):
            return session.time(self.method, to_codes(draft.model.inputs or (), method))
        return None

    def execute(self, buffer: bytes, draft: Draft, samples: Samples) -> Answers:
        if self.device and has_state(draft):
            return self.execute_long_runs(buffer, draft, samples)

        def answered(some: Samples) -> Answers:
            return retried(lambda: answers(self.open(buffer, draft), some, self.method))

        runs = scenarios(samples, has_state(draft))
        if (workers := min(len(runs), self._workers_for(buffer, draft))) < 2:
            return answered(samples)
        with waiting(), ThreadPool(workers) as pool:
            return [answer for run in pool.imap(answered, runs) for answer in run]

    def _workers_for(self, buffer: bytes, draft: Draft) -> int:
        """The emulator uses one core, so slow calls go to as many workers as torch has threads."""
        is_slow = self.target.capabilities.is_emulated and work_of(draft) > _WORK_FOR_A_WORKER
        if self.device or not is_slow:
            return 1
        return min(torch.get_num_threads(), _LOADED_BYTES // len(buffer))

    def execute_long_runs(self, buffer: bytes, draft: Draft, samples: Samples) -> Answers:
        """As `execute`, for samples with a lead. A runner gets all calls of a scenario at once."""
        methods, found = {each.name: each for each in read_pte(buffer).methods}, []

        def coded(call: tuple[str, Sequence[Any]]) -> tuple[str, list[Any]]:
            name, inputs = call
            ordered = to_program_order(inputs, self.names.get(name, Names()), methods[name])
            return name, to_codes(ordered, methods[name])

        def decoded(results: list[Any]) -> list[Any]:
            method, names = methods[self.method], self.names.get(self.method, Names())
            return to_model_order(from_codes(results, method), names, method)

        for scenario in scenarios(samples, has_state(draft)):
            calls, compared = [], []
            for sample in scenario:
                calls += [*sample.lead, (self.method, sample.inputs)]
                compared.append(len(calls) - 1)
            results = self.executor.run(buffer, list(map(coded, calls)), self.seconds(draft))
            found += [decoded(results[place]) for place in compared]
        return found

    def executable_calls(self, draft: Draft) -> int:
        """How many calls of a long run the executor makes in about half a minute."""
        is_slow = self.target.capabilities.is_emulated
        work = work_of(draft) + _WORK_FOR_A_NODE * len(draft.operations)
        calls = (_EMULATED_WORK if is_slow else _NATIVE_WORK) // max(1, work)
        return max(_FEWEST_CALLS, min(calls, _MOST_RUNNER_CALLS) if self.device else calls)

    def open(self, buffer: bytes, draft: Draft) -> Session:
        session = self.executor.open(buffer, self.seconds(draft), has_state(draft))
        file = read_pte(buffer)
        return NamedSession(FloatSession(session, file), file, self.names)

    def missing_kernel(self, draft: Draft) -> str | None:
        if self.device or not (operators := custom_operators(draft.graph)):
            return None
        missing = submit(Task("execute", without_kernels, operators), self.seconds(draft))
        return f"the runtime here has no kernel for {', '.join(missing)}" if missing else None

    def quantize(self, draft: Draft, other_ranges: bool = False) -> Draft:
        """The draft's q/dq graph, calibrated on its model's samples.

        With `other_ranges`, outliers are left out if the backend's way keeps them, and else kept.
        """
        backend, runs, stock = backend_of(self.target), draft.model.runs, self.toolchain.is_stock
        make_room(sum(map(bytes_of, draft.stored)))
        if self.target.numbers.block:
            torchao_operators()
        if self.quantizer is not None:
            program = wire.unpack(self._pack(draft, "quantize"))
            # The user's quantizer may not pickle, and its imports are already made here.
            with _as_failure():
                program, ranges = quantize(program, self.quantizer, runs, self.ranges, stock)
        elif stock or backend.needs_pt2e(draft, self.target):
            packed, clips = self._pack(draft, "quantize"), backend.clips != other_ranges
            job = Quantize(packed, self.target, runs, self.toolchain, clips, self.ranges)
            seconds = self.seconds(draft) * len(draft.model.samples)
            packed, ranges = self.run(job, "calibration", seconds)
            program = wire.unpack(packed)
        else:
            program, ranges = draft.finish(), {}
        model = dataclasses.replace(draft.model, program=program, from_module=False, ranges=ranges)
        quantized = open_draft(model)
        quantized.sweep(() if stock else list(quantized.stored))
        if self.quantizer is None and not stock:
            with _as_failure():
                backend.quantize_further(quantized, self.target, self.shelf.mapped)
        return quantized

    def quantize_faithfully(self, draft: Draft, samples: Samples, rounds: bool = True) -> Draft:
        """`quantize`, failing where the q/dq graph is far from the float one.

        Without `rounds` the activations are left exact, so what fails is no matter of their bits.
        """
        quantized = self.quantize(draft)
        limits = dataclasses.replace(Limits.of(draft, self.target), bounds_excuses=False)
        if self.target.numbers.weight_bits == 4:
            limits = dataclasses.replace(limits, least=_UNRELATED_4_BIT_DB)
        comparison = Comparison(draft, samples, limits)
        with _as_failure():
            step = compute if rounds else without_rounding
            given = list(simulated(GraphSession(quantized, step=step), samples))
        failure = comparison.judge(given, "quantize").failure
        if failure and not (failure.kind == "precision" and self._amplifies_rounding(comparison)):
            raise failure
        return quantized

    def _amplifies_rounding(self, comparison: Comparison) -> bool:
        """Whether a deep model fails with any weights of so few bits, by no node's fault."""
        draft, bits = comparison.draft, self.target.numbers.weight_bits or 8
        products = filter(multiply_adds, draft.operations)
        weights = {a for node in products for a in node.all_input_nodes[1:2] if a in draft.stored}
        if self.toolchain.is_stock or len(weights) < _DEEP_LAYERS:
            return False
        rounded = GraphSession(draft, rounding_of_weights(weights, bits))
        return bool(comparison.judge(list(simulated(rounded, comparison.samples))).failure)

    def seconds(self, draft: Draft) -> float:
        """When to call it a hang: some ten times what the slowest step takes on one core."""
        if self.timeout is not None:
            return self.timeout
        work = (
            sum(map(multiply_adds, draft.operations)) / 2e6
            + sum(map(bytes_of, draft.graph.nodes)) / 1e6
        )
        return 90 + len(draft.graph.nodes) / 2 + work

    def _pack(self, draft: Draft, stage: Any) -> wire.Packed:
        try:
            untouched = self.toolchain.is_stock and not draft.changed
            return wire.dump(as_given(draft) if untouched else draft.finish(), self.shelf)
        except ToolchainError:
            raise
        except Exception as error:
            raise Failure(stage, "exception", f"cannot be saved: {summarize(error)}") from error


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Failure("quantize", "exception", summarize(error)) from error
