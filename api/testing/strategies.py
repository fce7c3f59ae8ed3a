"""Hypothesis strategies that draw `(module, inputs)`."""

from __future__ import annotations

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


@st.composite
def _cases(draw: st.DrawFn, space: Space) -> Case:
    chooser = Chooser(lambda n: draw(st.integers(0, n - 1)), lambda step: draw(_together(step)))
    return space.draw(chooser).build()


def _together(step: Callable[[], bool]) -> st.SearchStrategy[bool]:
    """One draw around a step's choices, which tells the shrinker where the step begins and ends."""
    return st.none().map(lambda _: step())
