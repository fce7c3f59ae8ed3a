"""What faults of a known size cost at a model's outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import Runner, compute
from fxmend.passes.graph.tensors import tensors_in

_MOST_SAMPLES = 4


@dataclass(frozen=True)
class Damage:
    """What the backend computes at `node` instead, from the node's own arguments.

    It raises `NoValues` where the samples cannot show the fault.
    """

    node: Node
    function: Callable[..., Any]


def error_with(draft: Draft, damages: Iterable[Damage]) -> float:
    """The worst output's relative error with all the damage done; 1 where that cannot be told."""
    functions = {damage.node: damage.function for damage in damages}

    def damaged(node: Node, values: Mapping[Node, Any]) -> Any:
        if node not in functions:
            return compute(node, values)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        with torch.no_grad():
            return functions[node](*args, **kwargs)

    runners = Runner(draft), Runner(draft, step=damaged)
    try:
        return max(
            error
            for sample in draft.model.samples[:_MOST_SAMPLES]
            for error in map(_error, *(tensors_in(runner(sample)) for runner in runners))
        )
    except Exception:
        return 1.0


def _error(right: Tensor, wrong: Tensor) -> float:
    if not right.is_floating_point():
        return float(not torch.equal(right, wrong))
    # The median, which neither outliers nor fills set. Of a bell curve it is 2/3 of the spread.
    size = torch.minimum(1.5 * right.abs().median(), right.square().mean().sqrt())
    return float(((right - wrong).square().mean().sqrt() / size).nan_to_num(1.0))
