"""What a worker can be asked to do. Each job is plain data, and `run` happens in the worker."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from fxmend.diagnostics import Target
from fxmend.diagnostics.errors import summarize
from fxmend.lowering import blame, wire
from fxmend.lowering.backends import LoweringOptions, backend_of, to_bytes
from fxmend.lowering.failure import Failure, Stage
from fxmend.lowering.quantize import quantize
from fxmend.lowering.shortcuts import cache_operator_lists, code_on_demand, fewer_overrides
from fxmend.lowering.toolchain import is_tested_executorch
from fxmend.lowering.worker.client import Job
from fxmend.partition.survey import Survey, survey
from fxmend.runtime.execute import execute


@dataclass(frozen=True)
class Quantize:
    """PT2E with the backend's own quantizer."""

    stage: ClassVar[Stage] = "quantize"
    program: bytes
    target: Target
    samples: Sequence[Sequence[Any]]
    stock: bool = False

    def run(self) -> bytes:
        quantizer = backend_of(self.target).quantizer(self.target, self.stock)
        return wire.dump(quantize(wire.unpack(self.program), quantizer, self.samples))


@dataclass(frozen=True)
class Compiled:
    buffer: bytes
    surveys: dict[str, Survey]


@dataclass(frozen=True)
class Compile:
    """Lower each method, and serialize them as one program."""

    stage: ClassVar[Stage] = "lower"
    methods: dict[str, bytes]
    target: Target
    options: LoweringOptions = field(default_factory=LoweringOptions)

    def run(self) -> Compiled:
        with contextlib.ExitStack() as stack:
            for shortcut in (code_on_demand, fewer_overrides) if is_tested_executorch() else ():
                stack.enter_context(shortcut())
            edges, surveys = self.lower()
            return Compiled(to_bytes(edges, self.options), surveys)

    def lower(self) -> tuple[dict[str, Any], dict[str, Survey]]:
        backend, edges, surveys = backend_of(self.target), {}, {}
        for name, packed in self.methods.items():
            edges[name], permuted = backend.lower(
                name, wire.unpack(packed), self.target, self.options
            )
            surveys[name] = survey(edges[name].exported_program(name).graph_module, permuted)
        return edges, surveys


@dataclass(frozen=True)
class LowerToEdge:
    """The Edge programs of a compilation, delegates in place, as `exir.save` writes them."""

    stage: ClassVar[Stage] = "lower"
    compilation: Compile

    def run(self) -> dict[str, bytes]:
        from executorch import exir

        saved = {}
        for name, edge in self.compilation.lower()[0].items():
            with io.BytesIO() as file:
                exir.save(edge.exported_program(name), file)
                saved[name] = file.getvalue()
        return saved


@dataclass(frozen=True)
class Execute:
    stage: ClassVar[Stage] = "execute"
    buffer: bytes
    method: str
    calls: Sequence[Sequence[Any]]

    def run(self) -> list[list[Any]]:
        return execute(self.buffer, self.method, self.calls)


def outcome_of(job: Job[Any]) -> Any:
    """The job's result, or its failure."""
    blame.forget()
    try:
        return job.run()
    except (Exception, SystemExit) as error:
        trace = "".join(traceback.format_exception(error))
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        return Failure(job.stage, "exception", summarize(cause), blame.suspects(error), trace)


def warm_up() -> None:
    """Import, and lower one operator, so that no worker has to."""
    # Thread pools do not survive a fork.
    torch.set_num_threads(1)
    # oneDNN's convolutions crash beside QNN's libraries on AMD processors.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    gc.set_threshold(100_000)
    import executorch.kernels.quantized
    import executorch.runtime  # noqa: F401

    # A backend that cannot be imported fails the jobs that need it, and no others.
    for name in ("qnn:SM8650", "xnnpack"):
        with contextlib.suppress(Exception):
            backend_of(Target.parse(name))
    if is_tested_executorch():
        cache_operator_lists()
    with contextlib.suppress(Exception):
        program = torch.export.export(torch.nn.Conv2d(1, 1, 1), (torch.ones(1, 1, 2, 2),))
        Compile({"forward": wire.dump(program)}, Target.parse("portable")).run()
