"""Give partitions back to the CPU that do not pay for crossing to the delegate and back."""

from __future__ import annotations

from collections import defaultdict

from torch.fx import Node

from fxmend.cost.estimate import cpu_milliseconds, estimate
from fxmend.cost.rates import PORTABLE
from fxmend.diagnostics import Target
from fxmend.lowering.compiler.attempt import Result
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark

# The estimate is rough, and another lowering takes time, so only a clear gain is taken.
_LEAST_GAIN_MS, _LEAST_GAIN_SHARE = 1.0, 0.2
_NOT_WORTH_IT = "crossing to its partition costs more than the CPU does, by estimate"


def without_small_partitions(
    draft: Draft, result: Result, target: Target, least: int
) -> Draft | None:
    """Pin the partitions of fewer than `least` operators, or else those that slow the program.

    A partition with a convolution or a product is pinned only on request.
    """
    partitions = result.survey.partitions
    nodes: dict[int | None, list[Node]] = defaultdict(list)
    for node in draft.operations:
        nodes[result.survey.partition_of.get(Mark.NODE.of(node))].append(node)
    if least:
        small = [place for place, part in enumerate(partitions) if part.operators < least]
        why = f"its partition had fewer than {least} operators"
        return _pinned(draft, {node.name for place in small for node in nodes[place]}, why)
    if len(partitions) < 2:
        return None
    on_cpu = {node.name for node in nodes[None]} & result.on_cpu
    now = estimate(draft, target, on_cpu)
    light = {
        node.name
        for place, part in enumerate(partitions)
        if not part.multiply_adds
        and sum(cpu_milliseconds(node, PORTABLE) for node in nodes[place]) < now.overhead
        for node in nodes[place]
    }
    then = estimate(draft, target, on_cpu | light)
    gain, needed = now.milliseconds - then.milliseconds, _LEAST_GAIN_SHARE * now.milliseconds
    is_worth_it = then.crossings and gain > max(_LEAST_GAIN_MS, needed)
    return _pinned(draft, light, _NOT_WORTH_IT) if is_worth_it else None


def _pinned(draft: Draft, names: set[str], why: str) -> Draft | None:
    if not names:
        return None
    draft = draft.fork()
    for node in draft.operations:
        if node.name in names:
            Mark.CPU.set(node, why)
    return draft
