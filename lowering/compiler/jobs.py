"""What a worker can be asked to do. Each job is plain data, and `run` happens in the worker."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import io
import logging
import tempfile
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar

import torch

from fxmend.diagnostics import Target
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.report import PassRecord
from fxmend.lowering.backends.backend import LoweringOptions, PassLog, backend_of
from fxmend.lowering.backends.emit import write
from fxmend.lowering.quantization.pt2e import quantize
from fxmend.lowering.quantization.ranges import Ranges
from fxmend.lowering.toolchain.compat.edge import Buffers, copy_of
from fxmend.lowering.toolchain.compat.probes import failed_probes, patched
from fxmend.lowering.worker import blame, wire
from fxmend.lowering.worker.client import Job
from fxmend.lowering.worker.failure import Failure, Stage
from fxmend.lowering.worker.shelf import Shelf, make_room
from fxmend.partition.survey import Survey, survey
from fxmend.passes.checking.toolchain import STOCK, Feature, Toolchain
from fxmend.passes.graph.contiguous import make_contiguous
from fxmend.passes.graph.domain import Run
from fxmend.runtime.pte.overlap import with_equal_weights_once
from fxmend.runtime.session import native_runtime

_LARGE_BYTES = 2**24
_ALWAYS = Feature.CACHED_OPERATOR_LISTS, Feature.CACHED_SIGNATURES, Feature.CODE_ON_DEMAND
_WHILE_QUANTIZING = (*_ALWAYS, Feature.ONE_SWEEP_FOR_NORMS, Feature.QUICK_OBSERVERS)
_WHILE_LOWERING = (
    *_ALWAYS,
    Feature.FEWER_OVERRIDES,
    Feature.NO_IDLE_RETRACES,
    Feature.NONZERO_BY_ROWS,
    Feature.STATE_APART,
)
_kept: dict[str, tuple[Any, tuple[Any, PassLog]]] = {}
"""In a worker, each method's last Edge program, and what it was made of."""


@dataclass(frozen=True)
class Quantize:
    """PT2E with the backend's own quantizer."""

    stage: ClassVar[Stage] = "quantize"
    program: wire.Packed
    target: Target
    runs: Sequence[Run]
    toolchain: Toolchain = STOCK
    clips: bool = False
    ranges: Ranges = field(default_factory=dict)

    def run(self) -> tuple[wire.Packed, Ranges]:
        toolchain, given = self.toolchain, wire.received(self.program)
        quantizer = backend_of(self.target).quantizer(self.target, toolchain.is_stock, self.clips)
        of_qnn = [Feature.NO_HADAMARD] if self.target.backend == "qnn" else []
        with patched(toolchain, *_WHILE_QUANTIZING, *of_qnn):
            program, ranges = quantize(given, quantizer, self.runs, self.ranges, toolchain.is_stock)
        packed = wire.dump(program, self.program.shelf)
        if toolchain.is_stock and len(packed.operators) > len(self.program.operators):
            # The caller cannot load the quantizer's own operators, so their fault must show here.
            Compile({"forward": packed}, self.target, LoweringOptions(toolchain)).run()
        return packed, ranges


@dataclass(frozen=True)
class Compiled:
    buffer: bytes
    surveys: dict[str, Survey]
    passes: dict[str, list[PassRecord]]
    spends_worker: bool = False
    """ExecuTorch holds on to some of a large program's weights, and a new worker is cheap."""


@dataclass(frozen=True)
class Compile:
    """Lower each method, and serialize them as one program."""

    stage: ClassVar[Stage] = "lower"
    methods: dict[str, wire.Packed]
    target: Target
    options: LoweringOptions = field(default_factory=LoweringOptions)
    keeps: bool = False
    """Whether the worker holds on to the Edge program, for the linked one that is to follow."""
    buffers: Mapping[str, Buffers] = field(default_factory=dict)

    def run(self) -> Compiled:
        """Through a file, so that the program and all that it was made of are never both held."""
        with tempfile.TemporaryFile() as file:
            surveys, passes = self._write(file)
            make_room(size := file.tell())
            file.seek(0)
            buffer = with_equal_weights_once(file.read())
        return Compiled(buffer, surveys, passes, size > _LARGE_BYTES and not self.keeps)

    def _write(self, file: IO[bytes]) -> tuple[dict[str, Survey], dict[str, list[PassRecord]]]:
        with patched(self.options.toolchain, *_WHILE_LOWERING):
            edges, surveys, passes = {}, {}, {}
            for name, (edge, log) in self.lower().items():
                edges[name], passes[name] = edge, log.passes
                if self.keeps or self.buffers:
                    edges[name] = copy_of(edge, name, self.buffers.get(name, {}))
                surveys[name] = survey(edge.exported_program(name), log.bytes_permuted)
            names = {name: packed.names for name, packed in self.methods.items()}
            write(file, edges, names, self.options, backend_of(self.target))
            return surveys, passes

    def lower(self) -> dict[str, tuple[Any, PassLog]]:
        options = dataclasses.replace(self.options, constant_methods={}, padding={})
        keys = {
            n: (packed.graph, packed.tensors, self.target, options)
            for n, packed in self.methods.items()
        }
        made = {
            name: _kept[name][1]
            for name, key in keys.items()
            if name in _kept and _kept[name][0] == key
        }
        if not self.keeps:
            _kept.clear()
        programs = {n: wire.received(packed) for n, packed in self.methods.items() if n not in made}
        if options.toolchain.has(Feature.EMITTER):
            for program in programs.values():
                make_contiguous(program)
        made |= backend_of(self.target).lower(programs, self.target, options)
        _kept.update({name: (keys[name], made[name]) for name in keys if self.keeps})
        return {name: made[name] for name in keys}

    def saved_edge_programs(self) -> dict[str, bytes]:
        """Give the Edge programs, delegates in place, as `exir.save` writes them."""
        from executorch import exir

        files = {name: io.BytesIO() for name in self.methods}
        for name, (edge, _) in self.lower().items():
            exir.save(edge.exported_program(name), files[name])
        return {name: file.getvalue() for name, file in files.items()}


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
    # To choose NNPACK a trace asks whether the batch is under 16, which then bounds a dynamic one.
    torch.backends.nnpack.set_flags(False)
    logging.disable(logging.INFO)
    gc.set_threshold(100_000)
    native_runtime()

    # A backend that cannot be imported fails the jobs that need it, and no others.
    for target in map(Target.parse, ("qnn:SM8650:8a8w", "xnnpack:int8", "vulkan")):
        with contextlib.suppress(Exception):
            backend_of(target).partitioners(target)
            backend_of(target).quantizer(target, False)
    options = LoweringOptions(Toolchain(frozenset(Feature) - failed_probes().keys()))
    with contextlib.suppress(Exception):
        program = torch.export.export(torch.nn.Conv2d(1, 1, 1), (torch.ones(1, 1, 2, 2),))
        Compile({"forward": wire.dump(program, Shelf())}, Target.parse("portable"), options).run()
