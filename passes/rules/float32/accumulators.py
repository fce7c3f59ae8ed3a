"""State that adds up its rounding errors from call to call, or grows past any range."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Node

from fxmend.passes.graph.domain import Run
from fxmend.passes.graph.draft import Draft, state_of
from fxmend.passes.graph.evaluate import Runner, finite_range
from fxmend.passes.graph.ops import aten, family_of
from fxmend.passes.graph.tensors import is_float
from fxmend.passes.rules.float32.paths import COPIES, is_light, upstream

# A tensor that changes its size by more than this, between the stream's end and far beyond it.
_GROWTH, _DECAY = 1.5, 8.0


def accumulators(draft: Draft) -> dict[str, set[Node]]:
    """For each float buffer that is computed from its old value, the light operators between."""
    found = {}
    for name, buffer in state_of(draft).items():
        writes = [user for user in buffer.users if user.target is aten.copy_.default]
        behind = upstream([w.all_input_nodes[-1] for w in writes if w.args[0] is buffer], is_light)
        path = {buffer}
        for node in sorted(behind):
            if is_light(node) and is_float(node) and path.intersection(node.all_input_nodes):
                path.add(node)
        path.remove(buffer)
        if is_float(buffer) and any(family_of(node.target) not in COPIES for node in path):
            found[name] = path
    return found


def unbounded(draft: Draft) -> set[Node]:
    """The tensors that keep growing, or keep shrinking, for as long as the stream goes on."""
    if not (drift := draft.model.domain.drift):
        return set()
    now, later = (_peaks(draft, run) for run in drift)
    return {n for n, peak in now.items() if not peak / _DECAY <= later[n] <= peak * _GROWTH}


def _peaks(draft: Draft, run: Run) -> dict[Node, float]:
    peaks: dict[Node, float] = {}

    def observe(node: Node, value: Any) -> Any:
        is_number = (
            isinstance(value, Tensor) and not value.is_complex() and value.element_size() > 1
        )
        if is_number and (node in runner.written or node not in draft.stored):
            peaks[node] = max(peaks.get(node, 0.0), *map(abs, finite_range(value)))
        return value

    (runner := Runner(draft, observe)).play([run])
    return peaks
