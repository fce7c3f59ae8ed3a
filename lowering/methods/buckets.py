"""Dynamic dimensions at several fixed sizes, each a method of one program."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_unflatten

from fxmend.diagnostics import InputError
from fxmend.diagnostics.wording import counted
from fxmend.lowering.backends.labels import BucketPadding
from fxmend.lowering.scenarios.blends import MOST_IN_A_ROW, blends, missing_calls
from fxmend.lowering.scenarios.declared import Scenarios
from fxmend.lowering.scenarios.eager import ModelSession
from fxmend.lowering.scenarios.samples import Coverage, GraphSession, Origin, Sample, is_answered
from fxmend.lowering.scenarios.sizes import at_sizes, resized
from fxmend.lowering.verification.verifier import Verifier
from fxmend.passes.graph.capture import Model, capture
from fxmend.passes.graph.dimensions import Dimensions, Size, size_name
from fxmend.passes.graph.domain import Domain, Inputs
from fxmend.passes.graph.draft import Draft, written_placeholders
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.tensors import is_float_tensor, is_static, values_of
from fxmend.runtime.session import Session

_PADDED_SAMPLES, _MOST_PARTS = 4, 7


class Buckets:
    """Those of one method. `padding` is a value, or one for each dynamic input by its name."""

    def __init__(self, method: str, model: Model, sizes: Any, padding: Any) -> None:
        self.method, self.draft = method, open_draft(model)
        self.fakes = [node.meta.get("val") for node in self.draft.inputs]
        self.dimensions = Dimensions(self.draft)
        self.sizes, self.size_of = self.dimensions.checked(sizes), self.dimensions.size_of
        self.fills = None if padding is None else _fills(self.draft, padding)

    @property
    def names(self) -> dict[Size, str]:
        return {size: f"{self.method}_{size_name(size)}" for size in self.sizes}

    @property
    def least_filled(self) -> list[Inputs]:
        """For each bucket, the example at the least size that is padded to it."""
        starts = list(self.dimensions.just_past(self.sizes)) if self.fills else []
        least = {self._bucket_for(size): size for size in reversed(starts)}
        sizes = [least[bucket] for bucket in self.sizes if least.get(bucket, bucket) != bucket]
        return [self._at(self.draft.model.inputs or (), size) for size in sizes]

    def padded_verifier(self, of_a_bucket: Verifier) -> Verifier | None:
        """Holds calls between the buckets against the model on their inputs as they were.

        Those are some of the user's own, and the least that each bucket takes.
        """
        between = [x for x in self.draft.model.given if self.pick(x) not in (None, self.size_of(x))]
        if not (calls := (*between[:_PADDED_SAMPLES], *self.least_filled)):
            return None
        shared = of_a_bucket.original.model.shared
        draft = open_draft(dataclasses.replace(self.draft.model, shared=shared))
        samples = [
            Sample(x, f"a padded call of size {size_name(size)}", Origin.SIZES, fresh=True)
            for x, size in zip(calls, map(self.size_of, calls), strict=True)
        ]
        scenarios = Scenarios(samples, Coverage(), Domain())
        model = ModelSession(draft, bool(of_a_bucket.model.precision.widened))
        return Verifier(draft, model, scenarios, of_a_bucket.limits)

    @property
    def padding(self) -> dict[str, BucketPadding]:
        """What the file is to say of each bucket."""
        outputs = values_of(self.draft.output.args[0])
        return dict.fromkeys(
            self.names.values(), BucketPadding.of(self.fakes, outputs, self.fills or {})
        )

    @property
    def description(self) -> str:
        """The sizes that the program takes, for the report."""
        if self.fills:
            largest = "x".join(f"{length:,}" for length in self.sizes[-1])
            return f"sizes 1 to {largest} in {counted(len(self.sizes), 'bucket')}"
        return f"the sizes {', '.join(map(size_name, self.sizes))}"

    def models(self) -> dict[str, Model]:
        """Each is calibrated and checked on all samples: padded, cut or continued to its size."""
        original = self.draft.model
        source = original.module or original.program.module(check_guards=False)
        made, least_filled = {}, self.least_filled
        for size, name in self.names.items():
            padded = [each for each in least_filled if self.pick(each) == size]
            calibration, validation = (
                tuple(self._all_fitted(samples, size))
                for samples in ((*original.samples, *padded), original.validation)
            )
            example = self._fitted(original.inputs or (), size)
            static = capture(source, *tree_unflatten(example, original.program.call_spec.in_spec))
            made[name] = dataclasses.replace(
                static,
                calibration=calibration if original.calibration or padded else (),
                validation=validation,
            )
        return made

    def pick(self, inputs: Sequence[Any]) -> Size | None:
        return self._bucket_for(self.size_of(inputs))

    def _bucket_for(self, size: Size) -> Size | None:
        fits = operator.le if self.fills else operator.eq
        return next((bucket for bucket in self.sizes if all(map(fits, size, bucket))), None)

    def call(self, session: Session, inputs: Sequence[Any]) -> list[Any]:
        """Pad the inputs to their bucket, and cut the results back."""
        size, bucket = self.size_of(inputs), self.pick(inputs)
        if bucket is None:
            way_out = "" if self.fills else " Lower with padding= to take the sizes between."
            there = f"There are [{', '.join(map(size_name, self.sizes))}].{way_out}"
            raise InputError(f"No bucket takes size {size_name(size)}. {there}")
        results = session.call(self.names[bucket], self._fitted(tuple(inputs), bucket))
        written = [node for node in self.draft.inputs if node in written_placeholders(self.draft)]
        fakes = values_of((*written, *self.draft.output.args[0]))  # type: ignore[misc]
        return [
            resized(result, fake, self.dimensions.symbols_at(size)) if size != bucket else result
            for result, fake in zip(results, fakes, strict=True)
        ]

    def _at(self, inputs: Inputs, size: Size, more: Iterable[Inputs] = (), at: float = 0) -> Inputs:
        columns = zip(zip(inputs, *more, strict=True), self.fakes, strict=False)
        symbols = self.dimensions.symbols_at(size)
        return tuple(resized(v, fake, symbols, rest, at) for (v, *rest), fake in columns)

    def _all_fitted(self, samples: Sequence[Inputs], size: Size) -> Iterator[Inputs]:
        """One that is too short goes on with blends of them all. A long one gives several parts."""
        graph = GraphSession(self.draft) if missing_calls(samples) else None
        wanted = missing_calls([self._at(x, size) for x in samples])
        # Blends within the extremes of few values would pass for many that show no rare one.
        plain, tailed = blends(samples), blends(samples, with_tails=True)
        # Tokens and masks mean something else at another place.
        may_move = all(is_float_tensor(fake) for fake in self.fakes if not is_static(fake))
        for inputs in samples:
            ratio = math.prod(size) / max(1, math.prod(self.size_of(inputs)))
            more = min(int(ratio), MOST_IN_A_ROW)
            fitted = self._fitted(inputs, size, itertools.islice(tailed, more))
            if ratio > 1 and graph and not is_answered(graph, fitted):
                fitted = self._fitted(inputs, size, itertools.islice(plain, more))
            yield fitted
            later = min(int(1 / ratio) - 1, wanted // len(samples), _MOST_PARTS) if may_move else 0
            yield from (self._at(inputs, size, at=(part + 1) / later) for part in range(later))

    def _fitted(self, inputs: Inputs, size: Size, more: Iterable[Inputs] = ()) -> Inputs:
        if not self.fills or self.pick(inputs) != size:
            return self._at(inputs, size, more)
        padded = list(inputs)
        for place, fill in self.fills.items():
            value = inputs[place]
            shape = at_sizes(self.fakes[place], self.dimensions.symbols_at(size))
            padded[place] = torch.full(shape, fill, dtype=value.dtype)
            padded[place][tuple(map(slice, value.shape))] = value
        return tuple(padded)


@dataclass(frozen=True)
class BucketSession:
    """A session in which a method that has buckets goes by its own name."""

    session: Session
    buckets: Mapping[str, Buckets]

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        if method in self.buckets:
            return self.buckets[method].call(self.session, inputs)
        return self.session.call(method, inputs)

    def reset(self) -> None:
        self.session.reset()

    def close(self) -> None:
        self.session.close()


def in_buckets(
    models: Mapping[str, Model], given: Any, padding: Any
) -> tuple[dict[str, Model], dict[str, Buckets]]:
    """The methods of the program, and the buckets of those of the model that have some.

    `given` are sizes for each method with a dynamic dimension, or a dictionary of them by method.
    """
    if given is None:
        if padding is not None:
            raise InputError("padding fills inputs up to a bucket. Give buckets too.")
        return dict(models), {}
    if isinstance(given, Mapping) and not given.keys() <= models.keys():
        if len(given) != 1:
            raise InputError(f"Give buckets as sizes, or as sizes by method: {', '.join(models)}.")
        (given,) = given.values()  # by the dimension's name
    if not isinstance(given, Mapping):
        dynamic = [name for name, model in models.items() if model.program.range_constraints]
        given = dict.fromkeys(dynamic or models, given)
    buckets = {name: Buckets(name, models[name], sizes, padding) for name, sizes in given.items()}
    parts = (buckets[n].models() if n in buckets else {n: m} for n, m in models.items())
    methods = list(itertools.chain.from_iterable(part.items() for part in parts))
    if len(dict(methods)) < len(methods):
        raise InputError("A bucket would get the name of another method. Rename that method.")
    return dict(methods), buckets


def peers_of(buckets: Iterable[Buckets]) -> dict[str, str]:
    """For each method that is one size of another, that other."""
    return {name: each.method for each in buckets for name in each.names.values()}


def _fills(draft: Draft, padding: Any) -> dict[int, Any]:
    inputs = draft.inputs
    names = {at: node.name for at, node in enumerate(inputs) if not is_static(node.meta.get("val"))}
    by_name = padding if isinstance(padding, Mapping) else dict.fromkeys(names.values(), padding)
    for name in names.values():
        if not isinstance(by_name.get(name), int | float):
            raise InputError(
                f"padding has no number for `{name}`. Give one for all inputs, or a dictionary"
                f" with one for each of: {', '.join(names.values())}."
            )
    return {place: by_name[name] for place, name in names.items()}
