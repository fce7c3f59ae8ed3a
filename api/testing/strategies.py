"""Hypothesis strategies that draw `(module, inputs)`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from fxmend.testing.chooser import Chooser
from fxmend.testing.drawing import Space
from fxmend.testing.recipe import Case

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "The strategies need hypothesis. Install it with: pip install 'fxmend[testing]'",
        name="hypothesis",
    ) from error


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
    """
    return _cases(Space.of(operators, min_operators, max_operators, quantized))


def single_operators(*names: str, quantized: bool = False) -> st.SearchStrategy[Case]:
    """Models of one of these operators, or of any, over its whole space of arguments and ranks."""
    return _cases(Space.of(names or None, 1, 1, quantized, corners=True))


def _cases(space: Space) -> st.SearchStrategy[Case]:
    # A closure, since hypothesis prints a strategy's arguments, and a space holds the whole table.
    @st.composite
    def models(draw: st.DrawFn) -> Case:
        chooser = Chooser(lambda n: draw(_below(n)), lambda part: draw(_nested(part)))
        return space.draw(chooser).build()

    return models()


@functools.cache
def _below(bound: int) -> st.SearchStrategy[int]:
    return st.integers(0, bound - 1)


@st.composite
def _nested(draw: st.DrawFn, part: Callable[[], None]) -> None:
    """One draw around several choices, which tells the shrinker where they begin and end."""
    draw(st.none())  # hypothesis warns of a composite that draws only through another's `draw`
    part()
