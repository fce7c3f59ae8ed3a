"""Hypothesis strategies that draw `(module, inputs)`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from random import Random
from typing import Any

from fxmend.testing.chooser import Chooser
from fxmend.testing.compat import with_integers_from
from fxmend.testing.drawing import SEEDS, Space
from fxmend.testing.guide import GUIDES, Guide
from fxmend.testing.recipe import Case

try:
    from hypothesis import settings
    from hypothesis import strategies as st
    from hypothesis.control import current_build_context
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "The strategies need hypothesis. Install it with: pip install 'fxmend[testing]'",
        name="hypothesis",
    ) from error

_CORNERS = 0.25
"""The share of models in which odd ranks and sizes are as likely as usual ones."""
_RUNS: weakref.WeakKeyDictionary[Random, Guide] = weakref.WeakKeyDictionary()


def models(
    operators: Iterable[str] | None = None,
    *,
    min_operators: int = 1,
    max_operators: int = 6,
    quantized: bool = False,
) -> st.SearchStrategy[Case]:
    """Valid models in eval mode, with their inputs. `repr(module)` is runnable source.

    `operators` are names from `operator_names()`. The reshapes and scalings that make one
    operator fit the next are not counted. With `quantized`, tensors pass through q/dq pairs.

    A test draws every operator in turn. Once `check_pass` has seen which ones its pass names or
    acts on, most models are built around those.
    """
    return _cases(Space.of(operators, min_operators, max_operators, quantized))


def single_operators(*names: str, quantized: bool = False) -> st.SearchStrategy[Case]:
    """Models of one of these operators, or of any, over its whole space of arguments and ranks."""
    return _cases(Space.of(names or None, 1, 1, quantized, corners=True))


def _cases(space: Space) -> st.SearchStrategy[Case]:
    # A closure, since hypothesis prints a strategy's arguments, and a space holds the whole table.
    @st.composite
    def models(draw: st.DrawFn) -> Case:
        source = _Source(current_build_context().data)
        guide, seed = source.guide, draw(st.integers(0, SEEDS - 1))
        with source.chooser() as chooser:
            drawn = replace(space, corners=True) if chooser.chance(_CORNERS) else space
            recipe = drawn.draw(chooser, seed, advice=guide.advice(space) if guide else None)
        module, inputs = recipe.build()
        if guide:
            guide.drawn.update(recipe.operators)
            GUIDES[module] = guide
        return module, inputs

    return models()


class _Source:
    """The choices of one example. Hypothesis records them all, and so can replay and shrink it.

    Where hypothesis has no choice to replay, it asks its provider for a random one. Only those
    answers follow advice. The others are uniform, which the provider's own are not.
    """

    def __init__(self, data: Any) -> None:
        self.data, self.is_fresh = data, False
        self.advice: int | None = None
        # All examples of one run of a test share one generator, and an explicit example has none.
        self.random: Random | None = getattr(data, "_random", None)

    @property
    def guide(self) -> Guide | None:
        if self.random is not None and self.random not in _RUNS:
            own = Random(self.random.getrandbits(64))
            _RUNS[self.random] = Guide(own, settings().max_examples)
        return None if self.random is None else _RUNS[self.random]

    @contextlib.contextmanager
    def chooser(self) -> Iterator[Chooser]:
        steered = with_integers_from(self.data, self._provide)
        with contextlib.nullcontext() if self.random is None else steered:
            yield Chooser(self._below, self._nested, self._advise)

    def _advise(self, choice: int) -> None:
        self.advice = choice

    def _below(self, bound: int) -> int:
        choice = self.data.draw_integer(0, bound - 1)
        self.advice = None
        return int(choice)

    def _provide(self, min_value: int, max_value: int, **_: object) -> int:
        assert self.random
        self.is_fresh = True
        return self.random.randint(min_value, max_value) if self.advice is None else self.advice

    def _nested(self, part: Callable[[], None]) -> None:
        # Hypothesis would spend most examples on copies of a fresh one with its parts swapped.
        if self.is_fresh:
            part()
        else:
            self.data.draw(_part(part))


@st.composite
def _part(draw: st.DrawFn, part: Callable[[], None]) -> None:
    """One draw around several choices, which tells the shrinker where they begin and end."""
    draw(st.none())
    part()
