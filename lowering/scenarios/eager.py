"""The user's own model as a session. It shares no step with fxmend's work on the graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_map_only, tree_unflatten

from fxmend.diagnostics.errors import summarize
from fxmend.passes.graph.draft import Draft, state_of, written_placeholders
from fxmend.passes.graph.isolation import copy_of
from fxmend.passes.graph.tensors import place_of
from fxmend.runtime.reference import ReferencePrecision


class ModelSession:
    """Calls a copy of the model that shares its weights. `original` is its draft, as opened.

    `in_float32` says that the program computes the model's half precision in float32.
    """

    def __init__(self, original: Draft, in_float32: bool = False) -> None:
        self.model, written = original.model, written_placeholders(original)
        self.writes = [node in written for node in original.inputs]
        tensors = {**self.model.program.state_dict, **self.model.program.constants}
        self.held = {name: tensors[name] for name in state_of(original)}
        self.state = list(self.held.values())
        self.source, self.note, self.precision = self.model.module, "", ReferencePrecision()
        try:
            self._start()
        except Exception as error:
            if self.source is None:
                raise
            self.note = f"Compared with the exported graph, since the module {_problem(error)}"
            self.source = None
            self._start()
        if in_float32 and (reason := self.precision.choose(original, self._answers)):
            self.note = f"{self.note} {reason}".strip()

    @property
    def description(self) -> str:
        return (
            "the model in eager mode" if self.source is self.model.module else "the exported graph"
        )

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        own = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), list(inputs))
        args, kwargs = tree_unflatten(self._with_strings(own), self.model.program.call_spec.in_spec)
        with torch.no_grad(), _as_exported():
            outputs = self.precision.call(self.copied, args, kwargs)
        written = [value for value, writes in zip(own, self.writes, strict=True) if writes]
        return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), [*written, *outputs])

    def _answers(self, inputs: Sequence[Any]) -> list[Any]:
        results = self.call("", inputs)
        self.reset()
        return results

    def reset(self) -> None:
        if self.state:
            self.start_from({})

    def start_from(self, buffers: Mapping[str, Tensor]) -> None:
        """Start anew, with copies of these buffers in place of the first values."""
        self.hold({name: value.clone() for name, value in {**self.model.shared, **buffers}.items()})

    def hold(self, buffers: Mapping[str, Tensor]) -> None:
        """Make a new copy of the model, which holds these very tensors in place of its own."""
        assert self.source is not None
        own = set(map(id, self.state))
        memo: dict[int, Any] = {id(p): p for p in self.source.parameters() if id(p) not in own}
        given = {place_of(own): buffers[name] for name, own in self.held.items() if name in buffers}
        for tensor in (*self.source.buffers(), *self.source.parameters()) if given else ():
            if type(tensor) in (Tensor, nn.Parameter) and place_of(tensor) in given:
                memo[id(tensor)] = given[place_of(tensor)]
        self.copied: nn.Module = copy_of(self.source, memo)

    def _start(self) -> None:
        """Copy the model. One that has state is tried, since a closure would defeat the copy."""
        if self.source is None:
            self.source = self.model.program.module(check_guards=False)
        self.start_from({})
        if self.state and self.model.inputs is not None:
            with _guarded(self.state):
                self.call("", self.model.inputs)
            self.reset()

    def _with_strings(self, inputs: list[Any]) -> list[Any]:
        specs = self.model.program.graph_signature.input_specs
        fixed = [getattr(s.arg, "value", None) for s in specs if s.kind is InputKind.USER_INPUT]
        given = iter(inputs)
        return [value if isinstance(value, str) else next(given) for value in fixed]


class _SharedState(Exception):
    pass


def _problem(error: Exception) -> str:
    if isinstance(error, _SharedState):
        return "writes to tensors that a copy of it shares."
    return f"cannot be copied and called: {summarize(error)}"


@contextlib.contextmanager
def _guarded(tensors: list[Tensor]) -> Iterator[None]:
    """Undo any write to the user's tensors, and raise if there was one."""
    before = [(tensor, tensor._version, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        if changed := [
            (tensor, old) for tensor, version, old in before if tensor._version != version
        ]:
            for tensor, old in changed:
                tensor.detach().copy_(old)
            raise _SharedState


@contextlib.contextmanager
def _as_exported() -> Iterator[None]:
    """The fast path of `nn.TransformerEncoder`, which export never takes, zeroes padded rows."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
