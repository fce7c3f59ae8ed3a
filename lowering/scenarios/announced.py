"""Values that the graph itself announces: masks that mask, NaN, and large angles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from fxmend.lowering.scenarios.probes import assumed, readers_of_values
from fxmend.lowering.scenarios.samples import (
    Coverage,
    GraphSession,
    Origin,
    Sample,
    answer_of,
    has_state,
    is_answered,
)
from fxmend.passes.graph.domain import Inputs
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.ops import aten, family_of, ops
from fxmend.passes.graph.tensors import is_float, is_float_tensor
from fxmend.passes.rules.float32.angles import angles
from fxmend.passes.rules.float32.nans import INFINITY_TESTS, is_nan_test, nans
from fxmend.passes.rules.float32.paths import upstream

_MASKING = ops("rsub eq ne logical_not bitwise_not masked_fill where scaled_dot_product_attention")
_UNMASKED_SHARES = (1 / 2, 1 / 16, 3 / 4, 1 / 4, 1 / 8)
_NAN_SHARES = (1 / 16, 1 / 3)
# A diffusion model counts its steps to 1,000, and a text its positions further.
_LATER_TIMES = (31, 997)


def announced_coverage(draft: Draft, calls: Sequence[Inputs]) -> Iterator[Coverage]:
    for part in (_masked, _with_nan, _with_large_angles):
        yield part(draft, calls)


def _changed(
    draft: Draft, inputs: Inputs, nodes: Sequence[Node], change: Callable[[Tensor], Tensor]
) -> Inputs:
    pairs = zip(draft.inputs, inputs, strict=True)
    return tuple(change(value) if node in nodes else value for node, value in pairs)


def _names(nodes: Sequence[Node]) -> str:
    return " and ".join(f"`{node.name}`" for node in nodes)


def _masked(draft: Draft, calls: Sequence[Inputs]) -> Coverage:
    """Some of the samples, with the end masked out of each mask that never masks anything."""
    if not (masks := _blank_masks(draft)):
        return Coverage()

    def padded(number: int, share: float) -> Inputs:
        def cut_short(mask: Tensor) -> Tensor:
            mask, size = mask.clone(), mask.shape[-1]
            mask[..., max(min(2, size - 1), int(size * share)) :] = not mask.any()
            return mask

        return _changed(draft, calls[number % len(calls)], masks, cut_short)

    made = (padded(*each) for each in enumerate(_UNMASKED_SHARES))
    return _where_answered(draft, made, f"{_names(masks)} partly masked")


def _where_answered(draft: Draft, calls: Iterable[Inputs], name: str) -> Coverage:
    samples = [
        Sample(inputs, f"a sample with {name}", Origin.VALUES, fresh=has_state(draft))
        for inputs in calls
        if is_answered(GraphSession(draft), inputs)
    ]
    return Coverage(samples, description=[name] if samples else [])


def _blank_masks(draft: Draft) -> list[Node]:
    """The inputs that are used as masks, and are all ones or all false in each of the samples."""
    found = []
    for place, node in enumerate(draft.inputs):
        seen = [inputs[place] for inputs in draft.model.given]
        if not seen or not all(isinstance(v, Tensor) and v.dim() and v.shape[-1] > 1 for v in seen):
            continue
        is_bool = seen[0].dtype is torch.bool
        if not (all((v == 1).all() for v in seen) or (is_bool and not any(v.any() for v in seen))):
            continue
        if is_bool or "mask" in node.name or any(map(_masks, readers_of_values(node))):
            found.append(node)
    return found


def _masks(reader: Node) -> bool:
    is_less_one = family_of(reader.target) is aten.sub and reader.args[1] == 1
    return bool(is_less_one) or family_of(reader.target) in _MASKING


def _with_nan(draft: Draft, calls: Sequence[Inputs]) -> Coverage:
    """NaN in each input that a test may see.

    Where it must pass several layers on its way, only the CPU could take it. That is a probe.
    """
    tests = list(filter(is_nan_test, draft.operations))
    tested = upstream(tests, lambda _: True)
    odd = math.inf if all(family_of(t.target) in INFINITY_TESTS for t in tests) else math.nan
    generator, samples, probes, covered = torch.Generator().manual_seed(0), [], [], []

    def with_gaps(node: Node, inputs: Inputs, share: float) -> Inputs:
        def holed(value: Tensor) -> Tensor:
            chance = torch.rand(value.shape, generator=generator)
            return value.masked_fill((chance < share) | (chance == chance.min()), odd)

        return _changed(draft, inputs, [node], holed)

    for node in (node for node in draft.inputs if node in tested and is_float(node)):
        name = f"{'NaN' if math.isnan(odd) else 'infinity'} in `{node.name}`"
        made = [with_gaps(node, calls[-n % len(calls)], s) for n, s in enumerate(_NAN_SHARES)]
        made = [inputs for inputs in made if answer_of(GraphSession(draft), inputs) is not None]
        label, fresh = f"a sample with {name}", has_state(draft)
        if made and _is_kept(draft, node, made[-1]):
            samples += [Sample(inputs, label, Origin.VALUES, fresh=fresh) for inputs in made]
            covered.append(name)
        elif made:
            assumption = assumed(node, f"right without {name}, which its layers do not pass on")
            probes.append(
                Sample(made[0], label, Origin.VALUES, False, fresh=True, assumption=assumption)
            )
    return Coverage(samples, probes=probes, description=covered)


def _is_kept(draft: Draft, source: Node, inputs: Inputs) -> bool:
    """Whether each result that then has NaN gets it along operators that stay in float32."""
    found, results = draft.analysis(nans), answer_of(GraphSession(draft), inputs) or []
    outputs = zip(draft.output.args[0][::-1], results[::-1], strict=False)  # type: ignore[index, arg-type]
    odd = (node for node, value in outputs if is_float_tensor(value) and value.isnan().any())
    return source in found.sources and found.carriers.issuperset(odd)


def _with_large_angles(draft: Draft, calls: Sequence[Inputs]) -> Coverage:
    """Later values of each input that is only ever turned into an angle."""
    turning = draft.analysis(angles)

    def only_turns(node: Node) -> bool:
        readers = [user for user in node.users if user.users]
        is_sine = family_of(node.target) in ops("sin cos")
        return is_sine or (bool(readers) and all(r in turning and only_turns(r) for r in readers))

    times = [node for node in draft.inputs if turning and only_turns(node)]
    times = [node for node in times if node.meta["val"].element_size() >= 4]
    made = [_changed(draft, calls[0], times, lambda t, n=n: t + n) for n in _LATER_TIMES]  # type: ignore[misc]
    return _where_answered(draft, made if times else (), f"large values of {_names(times)}")
