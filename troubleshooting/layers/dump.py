"""Execute a program in the worker, and read what ETDump saw in its last call."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fxmend.diagnostics.names import Names
from fxmend.lowering.worker.failure import Stage
from fxmend.lowering.worker.operators import kernels_for
from fxmend.runtime.by_name import to_model_order, to_program_order
from fxmend.runtime.codes import from_codes, to_codes
from fxmend.runtime.pte.reader import read_pte
from fxmend.runtime.session import Calls, laid_out
from fxmend.troubleshooting.layers.opening import Encodings, with_open_delegates

_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BYTE": torch.uint8,
    "CHAR": torch.int8,
    "SHORT": torch.int16,
    "UINT16": torch.uint16,
}


@dataclass(frozen=True)
class Inside:
    """The tensors of one call, about in the order of execution. Integers are codes."""

    tensors: list[Tensor]
    results: list[Any]
    is_named: bool = False
    """Whether a delegate gave tensors of its own."""


@dataclass(frozen=True)
class Dump:
    stage: ClassVar[Stage] = "execute"
    buffer: bytes
    calls: Calls
    room: int
    """The bytes that the tensors of a call may take."""
    names: Mapping[str, Names] = field(default_factory=dict)

    def run(self) -> Inside:
        from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
        from executorch.runtime import Runtime

        file, buffer, encodings = read_pte(self.buffer), self.buffer, Encodings()
        methods = {method.name: method for method in file.methods}
        kernels_for(file.calls["cpu_kernels"]).load()
        if "XnnpackBackend" in file.backends:
            buffer, encodings = with_open_delegates(buffer, self.calls[-1][0])
        room = self.room * len(self.calls)
        program = Runtime.get().load_program(buffer, enable_etdump=True, debug_buffer_size=room)
        loaded = {name: program.load_method(name) for name in dict(self.calls)}
        for name, inputs in self.calls:
            method, names = methods[name], self.names.get(name, Names())
            given = laid_out(to_codes(to_program_order(inputs, names, method), method), method)
            results = to_model_order(from_codes(loaded[name].execute(given), method), names, method)
        with tempfile.TemporaryDirectory() as folder:
            log, data = Path(folder, "log"), Path(folder, "data")
            program.write_etdump_result_to_file(str(log), str(data))
            last = deserialize_from_etdump_flatcc(log.read_bytes()).run_data[-1]
            events = [event.debug_event for event in last.events if event.debug_event]
            memory = torch.from_file(str(data), False, room, dtype=torch.uint8)
            tensors = list(_tensors(events, memory, encodings))
        is_named = any(event.delegate_debug_id_str for event in events)
        return Inside(tensors, tree_map_only(Tensor, torch.clone, results), is_named)


def _tensors(events: list[Any], memory: Tensor, encodings: Encodings) -> Iterator[Tensor]:
    """After a delegate's own tensors come the arguments of its call, inputs too."""
    seen = set()
    for instruction, group in itertools.groupby(events, lambda event: event.instruction_id):
        for place, event in enumerate(group):
            entry = event.debug_entry
            for logged in entry.tensor_list.tensors if entry.tensor_list else [entry.tensor]:
                if logged and logged.scalar_type.name in _DTYPES and all(logged.sizes):
                    dtype = _DTYPES[logged.scalar_type.name]
                    size = torch.Size(logged.sizes).numel() * dtype.itemsize
                    raw = memory[logged.offset : logged.offset + size].clone()
                    tensor = raw.view(dtype).as_strided(logged.sizes, logged.strides)
                    if encoding := encodings.get((instruction, place)):
                        tensor = (tensor.float() - encoding[1]) * encoding[0]
                    if (key := (*logged.sizes, hash(raw.numpy().tobytes()))) not in seen:
                        seen.add(key)
                        yield tensor
