"""Near-ties: where a slight change of a float tips a decision, either answer is the model's."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.lowering.scenarios.samples import Answers, GraphSession, Samples, simulated
from fxmend.lowering.verification import policy
from fxmend.lowering.verification.fills import spread_of
from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.evaluate import (
    compute,
    compute_stably,
    constants,
    data_operands,
    is_unstable_sort,
)
from fxmend.passes.graph.ops import family_of, op_name, ops
from fxmend.passes.graph.qdq import is_blockwise, is_qdq
from fxmend.passes.graph.tensors import example_shape, is_float, tensors_of
from fxmend.runtime.compare import is_discrete

# The runs of a long stream are fewer, so that they make about so many calls in all.
_CALLS = 4096
_STEPS = ops("floor ceil round trunc frac sign sgn floor_divide remainder fmod")
_THRESHOLDS = ops("threshold hardshrink heaviside")
_ORDERINGS = ops("argmax argmin max min topk sort argsort max_pool2d_with_indices")


def nudged_runs(draft: Draft, samples: Samples, db: float) -> list[Answers]:
    """Runs in which each decision sees its operands with noise `db` below their spread."""
    decisions, moved = draft.analysis(decisions_of), draft.analysis(behind_decisions)
    generator = torch.Generator().manual_seed(0)
    # What comes before the decisions is computed once.
    reuses = len(samples) == 1 and not written_placeholders(draft)
    steady: dict[Node, Any] = {}

    def nudged(value: Tensor, orders: bool) -> Tensor:
        noise = torch.randn(value.shape, generator=generator) * spread_of(value) * 10 ** (-db / 20)
        # Counts and masks are exact in any format, and so are the ties among them.
        whole = value == value.round()
        return torch.where(whole.all() if orders else whole, value, value + noise.to(value.dtype))

    def step(node: Node, values: Mapping[Node, Any]) -> Any:
        if reuses and node not in moved:
            if runs:
                return steady.get(node)
            value = compute(node, values)
            if any(user in moved or user.op == "output" for user in node.users):
                steady[node] = value
            return value
        if node in decisions:
            floats = set(filter(is_float, node.all_input_nodes)) - draft.analysis(constants)
            orders = family_of(node.target) in _ORDERINGS
            values = {
                a: nudged(values[a], orders) if a in floats else values[a]
                for a in node.all_input_nodes
            }
            return compute_stably(node, values)
        return compute(node, values)

    runs: list[Answers] = []
    calls = sum(1 + len(sample.lead) for sample in samples if not sample.state) or 1
    for _ in range(min(policy.TIE_RUNS, max(4, _CALLS // calls)) if decisions else 0):
        with contextlib.suppress(IndexError, RuntimeError):  # an index moved out of range
            runs.append(list(simulated(GraphSession(draft, step=step), samples)))
    return runs


def decisions_of(draft: Draft) -> set[Node]:
    return set(filter(_decides, draft.operations)) - draft.analysis(constants)


def decisions_made(draft: Draft) -> int:
    """How many elements the largest decision has. One that tips may change many later values."""
    tensors = (tensor for node in draft.analysis(decisions_of) for tensor in tensors_of(node))
    return max((math.prod(example_shape(tensor)) for tensor in tensors), default=0)


def behind_decisions(draft: Draft) -> set[Node]:
    """The nodes that a tipped decision may change, in this call or through state in a later one."""
    found = set(draft.analysis(decisions_of))
    found |= written_placeholders(draft) if found else set()
    for node in draft.operations:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _decides(node: Node) -> bool:
    if is_unstable_sort(node):
        return True
    if (
        is_qdq(node)
        or _is_dynamic_quantization(node)
        or not any(map(is_float, data_operands(node)))
    ):
        return False
    steps = family_of(node.target) in _STEPS | _THRESHOLDS or node.kwargs.get("rounding_mode")
    return bool(steps) or any(map(is_discrete, tensors_of(node)))


def _is_dynamic_quantization(node: Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return is_blockwise(source) or op_name(source).startswith("choose_qparams")
