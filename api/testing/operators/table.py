"""The table of operators. An entry writes one call on an operand that already fits it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fxmend.testing.builder import Builder
from fxmend.testing.script import Variable

Write = Callable[[Builder, Variable], "str | Variable"]
W = TypeVar("W", bound=Callable[..., "str | Variable"])
MAX_RANK = 6


@dataclass(frozen=True)
class Operator:
    name: str
    write: Write
    """Returns the code of the call, or the value that it changed in place."""
    weight: int = 2
    """How often graphs have it."""
    ranks: Sequence[int] = range(MAX_RANK + 1)
    unbatched: bool = False
    """Whether it also takes one axis fewer than its least rank."""
    least: Mapping[int, int] = field(default_factory=dict)
    """The least sizes of some of the operand's axes."""
    multiple: Mapping[int, int] = field(default_factory=dict)
    """What the sizes of some of the operand's axes must divide by."""
    longest: int = 512
    positive: bool = False
    """Whether the operand must stay well above zero."""


TABLE: dict[str, Operator] = {}


def add(name: str, write: Write, **needs: Any) -> None:
    TABLE[name] = Operator(name, write, **needs)


def operator(name: str | None = None, **needs: Any) -> Callable[[W], W]:
    """Enter a function in the table, by its own name unless another is given."""

    def enter(write: W) -> W:
        add(name or write.__name__, write, **needs)
        return write

    return enter


def ranks(least: int, greatest: int = MAX_RANK) -> range:
    return range(least, greatest + 1)


def spatial(axes: int) -> dict[str, Any]:
    """The needs of an operator on a batch, channels and so many further axes."""
    return {"ranks": [axes + 2], "unbatched": True}
