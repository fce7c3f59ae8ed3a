"""The user's own samples, and which of them are kept back from calibration and the search."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxmend.lowering.scenarios.samples import Sample, has_state
from fxmend.passes.graph.domain import Inputs
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.tensors import tensors_in

_ONE_IN = 4


@dataclass(frozen=True)
class Split:
    """Which samples are held out. By default none are, as where nothing is fitted."""

    calibration: frozenset[int] = frozenset()
    validation: bool = False


def splits_of(draft: Draft) -> list[Split]:
    """The splits to try in turn. One is given up where its samples show a need, which is then met.

    Without validation samples, a quarter of the calibration samples are kept back: of a stream the
    last, and otherwise some that hold no extreme, since the ranges need those.
    """
    calls = draft.model.calibration
    if draft.model.validation:
        return [Split(validation=True), Split()]
    count, places = len(calls) // _ONE_IN, range(len(calls))
    if has_state(draft):
        choices = [list(places)[len(calls) - count :]]
    else:
        needed = {0, *extremes(calls)} if count else {0}
        ordinary = [place for place in reversed(places) if place not in needed]
        step = max(2, len(ordinary) // max(1, count))
        choices = [ordinary[start::step][:count] for start in range(2)]
    return [*(Split(frozenset(choice)) for choice in choices if choice), Split()]


def users_samples(draft: Draft, calibrates: bool, split: Split) -> list[Sample]:
    """`calibrates` says that ranges are taken from the samples, which the example need not fit."""
    model, with_state = draft.model, has_state(draft)
    assert model.inputs is not None

    def numbered(kind: str, calls: Sequence[Inputs]) -> Iterator[Sample]:
        for place, inputs in enumerate(calls):
            is_calibration = kind == "calibration"
            held_out = place in split.calibration if is_calibration else split.validation
            yield Sample(
                inputs,
                f"{kind} sample {place + 1}",
                fresh=with_state and not place,
                calibrated=is_calibration and not held_out,
                held_out=held_out,
            )

    samples = [*numbered("calibration", model.calibration)]
    samples += numbered("validation", model.validation)
    is_listed = any(_same(model.inputs, inputs) for inputs in model.calibration or model.validation)
    typical = is_listed or not (calibrates and model.calibration)
    # With state it comes again, since the made-up samples that follow it need a short past.
    if with_state or not is_listed or (calibrates and not model.calibration):
        sets_ranges = not model.calibration
        samples.append(
            Sample(model.inputs, typical=typical, fresh=with_state, calibrated=sets_ranges)
        )
    return samples


def extremes(calls: Sequence[Inputs]) -> Iterator[int]:
    """For each measure and each input, the places of the calls at both ends, if they differ."""
    measures: tuple[Callable[[Tensor], object], ...] = (
        lambda tensor: tensor.abs().max(),
        Tensor.numel,
        Tensor.count_nonzero,
        Tensor.min,
    )
    for measure in measures:
        for tensors in zip(*map(tensors_in, calls), strict=True):
            reals = (t.abs() if t.is_complex() else t.double().nan_to_num() for t in tensors)
            values = [float(measure(t)) if t.numel() else 0.0 for t in reals]  # type: ignore[arg-type]
            if max(values) > min(values):
                yield from (values.index(end(values)) for end in (max, min))


def _same(one: Inputs, other: Inputs) -> bool:
    return all(
        a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True)
        for a, b in zip(tensors_in(one), tensors_in(other), strict=True)
    )
