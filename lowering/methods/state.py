"""The state of a program's methods: which buffers are one, and what earlier methods leave there."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxmend.diagnostics import InputError
from fxmend.lowering.scenarios.eager import ModelSession
from fxmend.lowering.scenarios.samples import Coverage, Origin, Sample, Samples
from fxmend.lowering.scenarios.streams import Later, later_calls, read_after
from fxmend.passes.graph.capture import Model
from fxmend.passes.graph.domain import Inputs
from fxmend.passes.graph.draft import Draft, hides_state, state_of
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.tensors import place_of
from fxmend.runtime.pte.contents import ProgramFile
from fxmend.runtime.session import Calls, Session

_CALLS_AFTER_A_RESET = 4


@dataclass(frozen=True)
class Buffer:
    """One tensor of state. `names` has its name in each method that holds it."""

    name: str
    first: Tensor
    names: dict[str, str]


class State:
    """Opens the methods' drafts. Each starts where the samples of those before it end.

    Methods come in the order given, those that only read shared state last. `peers` names, for a
    method that is one size of another, that other: sizes are alternatives, not steps.
    """

    def __init__(self, models: Mapping[str, Model], peers: Mapping[str, str] | None = None) -> None:
        self.drafts = {name: _opened(model) for name, model in models.items()}
        self.buffers = _buffers(self.drafts)
        _refuse_views(self.drafts, self.buffers)
        self.writers: list[str] = []
        """The methods that write shared state, in the order in which they are called."""
        self.before: dict[str, Calls] = dict.fromkeys(models, ())
        self.shared = [buffer for buffer in self.buffers if len(buffer.names) > 1]
        if self.shared:
            self._share(models, peers or {})

    def as_saved(self, method: str) -> dict[str, tuple[str, Tensor]]:
        """For each of its buffers, the name that all methods know it by, and its first value."""
        held = (buffer for buffer in self.buffers if method in buffer.names)
        return {b.names[method]: (b.name, b.first.detach()) for b in held}

    def primed(self, method: str, session: Session) -> Session:
        """`session`, at the state that the method's samples start from."""
        return _Primed(session, self.before[method])

    def from_the_start(self, method: str, samples: Samples) -> list[Sample]:
        """Long runs for the linked program: those of the method alone get the calls before it."""
        return [
            dataclasses.replace(sample, lead=[*self.before[method], *sample.lead])
            if sample.fresh and not sample.state
            else sample
            for sample in samples
        ]

    def after_writers(
        self, reader: str, executable: Callable[[Draft], int], calls: Sequence[Inputs]
    ) -> Later:
        """A method's `calls` at the states that a long run of the last method to write leaves."""
        held = [buffer for buffer in self.shared if reader in buffer.names]
        writers = [w for w in self.writers if any(w in buffer.names for buffer in held)]
        if reader in self.writers or not writers:
            return Later(self._after_resets(reader, held, calls))
        draft = self.drafts[writer := writers[-1]]
        names = {b.names[writer]: b.names[reader] for b in held if writer in b.names}
        later = later_calls(draft, writer, draft.model.runs[0].calls, executable(draft))
        # Buffers that it does not hold would be at other values in the program.
        limit = executable(draft) if len(names) == len(held) else 0
        return read_after(later, writer, names, calls, self.before[writer], limit)

    def _after_resets(self, reader: str, held: list[Buffer], calls: Sequence[Inputs]) -> Coverage:
        """A method whose answers do not show what it writes is checked by those that read it."""
        samples, first = list[Sample](), {b.names[reader]: b.first.detach() for b in held}
        for setter in (name for name in self.writers if hides_state(self.drafts[name])):
            own = {b.names[setter]: b for b in self.shared if setter in b.names}
            after = self._after_samples(setter, {name: b.first for name, b in own.items()})
            state = {own[n].names[reader]: v for n, v in after.items() if reader in own[n].names}
            lead = [(setter, inputs) for inputs in self.drafts[setter].model.runs[0].calls]
            for inputs in calls[:_CALLS_AFTER_A_RESET] if state and setter != reader else ():
                sample = Sample(inputs, f"a call after {setter}", Origin.STREAM, fresh=True)
                samples.append(dataclasses.replace(sample, state=first | state, lead=lead))
        return Coverage([dataclasses.replace(each, lead=()) for each in samples], samples)

    def unshared_in(self, file: ProgramFile) -> str | None:
        """A buffer that the memory plan does not share. Python's runtime could hide that."""
        methods = {method.name: method for method in file.methods}
        for buffer in self.shared:
            holders = [methods[name] for name in buffer.names]
            names = {buffer.name, *buffer.names.values()}
            places = {(s.arena, s.offset) for m in holders for s in m.state if s.name in names}
            if len(places) > 1 or any(method.arenas < 2 for method in holders):
                return buffer.name
        return None

    def _share(self, models: Mapping[str, Model], peers: Mapping[str, str]) -> None:
        def only_reads(method: str) -> bool:
            written = state_of(self.drafts[method])
            return not any(buffer.names.get(method) in written for buffer in self.shared)

        self.writers = [method for method in models if not only_reads(method)]
        groups: dict[str, list[str]] = {}
        for method in sorted(models, key=only_reads):
            groups.setdefault(peers.get(method, method), []).append(method)
        values, calls = {b.name: b.first.detach() for b in self.shared}, list[Any]()
        for group in groups.values():
            for method in group:
                start = {b.names[method]: values[b.name] for b in self.shared if method in b.names}
                self.drafts[method] = _opened(dataclasses.replace(models[method], shared=start))
                self.before[method] = tuple(calls) if start else ()
            is_last = group is list(groups.values())[-1]
            if not is_last and (after := self._after_samples(method, start)):
                values |= {b.name: after[b.names[method]] for b in self.shared if method in b.names}
                calls += [(method, inputs) for inputs in self.drafts[method].model.runs[0].calls]

    def _after_samples(self, method: str, start: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Nothing where the model refuses one of them; the method's own check then says so."""
        model = self.drafts[method].model
        buffers = {name: value.detach().clone() for name, value in start.items()}
        try:
            (session := ModelSession(self.drafts[method])).hold(buffers)
            for inputs in model.runs[0].calls if buffers else ():
                session.call(method, inputs)
        except Exception:
            return {}
        return buffers


def _opened(model: Model) -> Draft:
    draft = open_draft(model)
    draft.drop_string_inputs()
    return draft


def _refuse_views(drafts: Mapping[str, Draft], buffers: Sequence[Buffer]) -> None:
    """A program has a tensor of its own for each name, so a write would not show in a view."""
    by_storage: dict[Any, list[Buffer]] = {}
    for buffer in buffers:
        by_storage.setdefault(place_of(buffer.first)[0], []).append(buffer)
    for method, draft in drafts.items() if buffers else ():
        for node, value in draft.stored.items():
            is_read = node.users and type(value) in (Tensor, nn.Parameter) and not value.is_meta
            for buffer in by_storage.get(place_of(value)[0], ()) if is_read else ():
                if _is_view_of(value, buffer.first):
                    of_method = f" of the method {method}" if len(drafts) > 1 else ""
                    raise InputError(
                        f"`{draft.specs[node].target}`{of_method} is a view of the buffer"
                        f" `{buffer.name}`, which the model writes to. Hold the buffer itself, and"
                        " take the view in forward."
                    )


def _is_view_of(value: Tensor, buffer: Tensor) -> bool:
    """Whether two tensors of one storage have elements in common, and are not the same."""
    if (place_of(value), value.stride()) == (place_of(buffer), buffer.stride()):
        return False
    if value.element_size() != buffer.element_size():
        return True
    elements = buffer.untyped_storage().nbytes() // buffer.element_size()
    marks = torch.zeros(elements, dtype=torch.bool)
    marks.as_strided(buffer.shape, buffer.stride(), buffer.storage_offset()).fill_(True)
    return bool(marks.as_strided(value.shape, value.stride(), value.storage_offset()).any())


def _buffers(drafts: Mapping[str, Draft]) -> list[Buffer]:
    found: dict[Any, Buffer] = {}
    for draft in drafts.values():
        for name, node in state_of(draft).items():
            if (place := place_of(draft.stored[node])) not in found:
                is_taken = any(name == buffer.name for buffer in found.values())
                unique = f"{name}_{len(found)}" if is_taken else name
                found[place] = Buffer(unique, draft.stored[node], {})
    for method, draft in drafts.items():
        for node, value in draft.stored.items():
            is_held = node.users and type(value) in (Tensor, nn.Parameter)
            if is_held and (buffer := found.get(place_of(value))):
                buffer.names[method] = str(draft.specs[node].target)
    # ExecuTorch takes any two buffers of one name for the same.
    others = {
        spec.target
        for method, draft in drafts.items()
        for spec in draft.specs.values()
        if not any(buffer.names.get(method) == spec.target for buffer in found.values())
    }
    return [
        dataclasses.replace(buffer, name=f"{buffer.name}_state")
        if buffer.name in others
        else buffer
        for buffer in found.values()
    ]


@dataclass
class _Primed:
    session: Session
    before: Calls
    is_ready: bool = False

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        for earlier in () if self.is_ready else self.before:
            self.session.call(*earlier)
        self.is_ready = True
        return self.session.call(method, inputs)

    def reset(self) -> None:
        self.session.reset()
        self.is_ready = False

    def close(self) -> None:
        self.session.close()
