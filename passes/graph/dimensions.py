"""A model's dynamic dimensions, by the lengths that its inputs' axes have."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fxmend.diagnostics import InputError
from fxmend.diagnostics.wording import counted
from fxmend.passes.graph.draft import Draft

Size = tuple[int, ...]
"""A length for each dimension."""


def size_name(size: Size) -> str:
    return "x".join(map(str, size))


class Dimensions:
    """They come in the order of the inputs' axes. A derived one goes by its axis's length."""

    def __init__(self, draft: Draft) -> None:
        axes = [
            (place, axis, size.node.expr)
            for place, node in enumerate(draft.inputs)
            if isinstance(node.meta.get("val"), Tensor)
            for axis, size in enumerate(node.meta["val"].shape)
            if not isinstance(size, int) and len(size.node.expr.free_symbols) == 1
        ]
        self.axes: dict[Any, tuple[int, int, Any]] = {}
        """For each symbol, the input and axis that stand for it, and the length of that axis."""
        for place, axis, length in axes:
            (symbol,) = length.free_symbols
            if symbol not in self.axes or (length == symbol != self.axes[symbol][2]):
                self.axes[symbol] = place, axis, length
        self.bounds = draft.model.program.range_constraints
        if not self.axes:
            raise InputError("buckets need a dynamic dimension, and the model has none.")
        if draft.model.inputs is None:
            raise InputError("buckets need example inputs, and there are none.")

    def size_of(self, inputs: Sequence[Any]) -> Size:
        return tuple(inputs[place].shape[axis] for place, axis, _ in self.axes.values())

    def symbols_at(self, size: Size) -> dict[Any, int]:
        """The value of each symbol. Export derives a length only as `step * symbol + offset`."""
        pairs = zip(self.axes, size, self._progressions(), strict=True)
        return {symbol: (n - offset) // step for symbol, n, (step, offset) in pairs}

    def checked(self, given: Any) -> list[Size]:
        """Read the sizes of buckets, and give them from the smallest to the largest."""
        listed = given if isinstance(given, Sequence) else ()
        sizes = {tuple(each) if isinstance(each, Sequence) else (each,) for each in listed}
        if not (sizes and all(isinstance(n, int) and n > 0 for size in sizes for n in size)):
            raise InputError(f"buckets cannot be {given!r}. Give sizes, as in [32, 128].")
        if any(len(size) != len(self.axes) for size in sizes):
            raise InputError(
                f"The model has {counted(len(self.axes), 'dynamic dimension')}. Give each bucket"
                " a size for each, as in [(224, 320), (480, 640)] for two, or give the same Dim"
                " to the axes that vary together."
            )
        for size in sizes:
            for symbol, n, (step, offset) in zip(
                self.axes, size, self._progressions(), strict=True
            ):
                if (n - offset) % step:
                    form = f"{step} * n" + (f" + {offset}" if offset else "")
                    raise InputError(f"The bucket {size_name(size)} is not of the form {form}.")
                if symbol in self.bounds and n > (
                    most := self.bounds[symbol].upper * step + offset
                ):
                    raise InputError(
                        f"The bucket {size_name(size)} is past the dimension's max of {most}."
                    )
        return sorted(sizes, key=lambda size: (math.prod(size), size))

    def just_past(self, sizes: Sequence[Size]) -> Iterator[Size]:
        """Yield the sizes whose lengths are the least, or the next after one of `sizes`."""
        lengths = []
        for place, (symbol, (step, offset)) in enumerate(
            zip(self.axes, self._progressions(), strict=True)
        ):
            least = max(2, int(self.bounds[symbol].lower)) if symbol in self.bounds else 2
            lengths.append({least * step + offset, *(size[place] + step for size in sizes)})
        yield from sorted(itertools.product(*lengths), key=lambda size: (math.prod(size), size))

    def _progressions(self) -> list[tuple[int, int]]:
        lengths = ((symbol, length) for symbol, (_, _, length) in self.axes.items())
        return [
            (int(length.coeff(symbol)), int(length.subs(symbol, 0))) for symbol, length in lengths
        ]
