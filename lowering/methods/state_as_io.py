"""Turn the state that methods share into their inputs and outputs, which the app passes along."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_unflatten

from fxmend.diagnostics import InputError
from fxmend.lowering.methods.state import Buffer, State
from fxmend.lowering.worker.wire import dynamic_shapes_of
from fxmend.passes.graph.capture import Model, capture
from fxmend.passes.graph.draft import Draft, state_of, without_strings
from fxmend.passes.graph.evaluate import Runner
from fxmend.passes.graph.export import Export
from fxmend.passes.graph.functional import open_draft

INITIAL_STATE = "initial_state"


def with_state_as_io(models: Mapping[str, Model]) -> Export:
    """Give methods that share nothing, the state's first values, and a note on its order."""
    state = State(models)
    if not state.shared:
        raise InputError("state_as_io is for methods that share state, and these share none.")
    changed, orders = dict(models), [f"{INITIAL_STATE} gives {_names(state.shared)}"]
    for name, model in models.items():
        if held := [buffer for buffer in state.shared if name in buffer.names]:
            writes = state_of(open_draft(model))
            written = [buffer for buffer in held if buffer.names[name] in writes]
            targets = ([buffer.names[name] for buffer in each] for each in (held, written))
            changed[name] = _captured(_PassesState(model, *targets), model, state.drafts[name])
            gives = f", and gives {_names(written)} after its outputs" if written else ""
            orders.append(f"{name} takes {_names(held)} after its inputs{gives}")
    first = [buffer.first.detach().clone() for buffer in state.shared]
    note = f"The app passes the state from call to call: {'; '.join(orders)}."
    return Export(changed, {INITIAL_STATE: first}, [note])


class _PassesState(nn.Module):
    """Takes a model's flat inputs and `held` buffers, and gives its outputs and `written` ones."""

    def __init__(self, model: Model, held: list[str], written: list[str]) -> None:
        super().__init__()
        self.model = model.program.module() if model.module is None else model.module
        self.in_spec, self.held, self.written = model.program.call_spec.in_spec, held, written
        self.training = False

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        count = len(inputs) - len(self.held)
        args, kwargs = tree_unflatten(inputs[:count], self.in_spec)
        state = {name: x.clone() for name, x in zip(self.held, inputs[count:], strict=True)}
        outputs = torch.func.functional_call(self.model, state, args, kwargs)
        return (*tree_leaves(outputs), *(state[name] for name in self.written))


def _captured(module: _PassesState, model: Model, draft: Draft) -> Model:
    """Export the method. Each sample gets the state that the calls before it have left."""
    if model.inputs is None:
        raise InputError("state_as_io needs example inputs for each method.")
    nodes = [state_of(draft)[name] for name in module.held]

    def with_state(samples: Iterable[Sequence[Any]]) -> list[tuple[Any, ...]] | None:
        runner, extended = Runner(draft), []
        for sample in samples:
            before: list[Tensor] = [runner.state[node].clone() for node in nodes]
            extended.append((*sample, *before))
            runner(without_strings(sample))
        return extended or None

    example = (*model.inputs, *(draft.stored[node].detach().clone() for node in nodes))
    if shapes := dynamic_shapes_of(model.program):
        shapes = ((*shapes, *[None] * len(nodes)),)
    samples = with_state(model.calibration), with_state(model.validation)
    return capture(module, example, None, shapes, *samples)


def _names(buffers: Iterable[Buffer]) -> str:
    return ", ".join(buffer.name for buffer in buffers)
