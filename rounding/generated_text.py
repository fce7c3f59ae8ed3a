"""Have the graph of a language model's step write calibration text, many texts at a time.

A few prompts have fewer tokens than a layer has inputs, which is too few for error feedback.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fxmend.passes.graph.bounds import is_integer
from fxmend.passes.graph.domain import Inputs
from fxmend.passes.graph.draft import ASSERT_METADATA, Draft, state_of
from fxmend.passes.graph.evaluate import Runner, compute
from fxmend.passes.graph.ops import MOVES, aten, family_of
from fxmend.passes.graph.qdq import operand_of, readers_of
from fxmend.passes.graph.tensors import bytes_of, is_float, is_static

STEPS = 48
_LEAST_TEXTS, _STATE_BYTES = 2, 2**29
_SHAPE_QUERIES: dict[Any, Any] = {
    aten.sym_size.int: Tensor.size,
    aten.sym_numel.default: Tensor.numel,
}


def generated_steps(
    draft: Draft, calls: Sequence[Inputs], tokens: int, watched: Collection[Node]
) -> Iterator[dict[Node, Tensor]]:
    """Give the `watched` tensors at each step, with the texts along a new first axis.

    A graph that is no language model gives none.
    """
    if not (ids := _token_input(draft)):
        return
    place = draft.inputs.index(ids)
    starts = [call for call in calls if not call[1 - place].flatten()[0]]
    runner, state = Runner(draft), list(filter(is_float, state_of(draft).values()))
    count = min(math.ceil(tokens / STEPS), _STATE_BYTES // max(1, sum(map(bytes_of, state))))
    if not starts or count < _LEAST_TEXTS:
        return

    def call(token: Tensor, buffers: list[Tensor], position: int) -> tuple[Tensor, list[Tensor]]:
        seen: dict[Node, Tensor] = {}
        runner.step = _compute_batched
        runner.observe = lambda node, x: seen.setdefault(node, x) if node in watched else x
        runner.state |= dict(zip(state, buffers, strict=True))
        pair = (token, torch.tensor(position))[:: 1 - 2 * place]
        inputs = (x.to(y.dtype).view([1] * y.dim()) for x, y in zip(pair, starts[0], strict=True))
        logits = runner(list(inputs))[0]
        return logits.flatten(), [seen[node] for node in watched]

    buffers = [
        runner.state[node].expand(count, *runner.state[node].shape).clone() for node in state
    ]
    current = torch.stack([starts[text % len(starts)][place].flatten()[0] for text in range(count)])
    generator = torch.Generator().manual_seed(0)
    # The texts end where the cache does, or at an operator that cannot be batched.
    with contextlib.suppress(RuntimeError, IndexError):
        for position in range(STEPS):
            logits, values = torch.vmap(call, (0, 0, None))(current, buffers, position)
            shares = logits.float().softmax(-1).cumsum(-1)
            drawn = torch.rand(count, 1, generator=generator) * shares[:, -1:]
            current = torch.searchsorted(shares, drawn)[:, 0]
            yield dict(zip(watched, values, strict=True))


def _token_input(draft: Draft) -> Node | None:
    """Find the tokens of a step that takes tokens and positions, and gives logits."""
    inputs, outputs = draft.inputs, list[Any](draft.output.args[0])  # type: ignore[arg-type]
    if len(inputs) != 2 or not all(map(is_integer, inputs)) or not state_of(draft):
        return None
    if any(is_static(node.meta["val"]) and node.meta["val"].numel() != 1 for node in inputs):
        return None
    if not (outputs and isinstance(outputs[0], Node) and is_float(outputs[0])):
        return None
    vocabulary = outputs[0].meta["val"].shape[-1:]
    for node in inputs:
        for reader in (readers := readers_of(node)):
            is_lookup = reader.target is aten.embedding.default
            if is_lookup and operand_of(reader).meta["val"].shape[:1] == vocabulary:
                return node
            readers += readers_of(reader) if family_of(reader.target) in MOVES else ()
    return None


def _compute_batched(node: Node, values: Mapping[Node, Any]) -> Any:
    """As `compute`. `vmap` has no rule for the operators that only read a tensor's shape."""
    if query := _SHAPE_QUERIES.get(node.target):
        return query(*map_arg(node.args, values.__getitem__))
    return None if node.target is ASSERT_METADATA else compute(node, values)
