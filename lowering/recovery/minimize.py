"""The one bisection. It knows no graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def minimize(items: list[T], holds: Callable[[list[T]], object], thorough: bool = True) -> list[T]:
    """Few of `items`, in their order, of which `holds` is true, as it is taken to be of them all.

    It halves for as long as one half holds. With `thorough` it then widens a window around the
    middle until that holds, and drops ever smaller runs of what is left.
    """
    while len(items) > 1:
        middle = len(items) // 2
        half = next(filter(holds, (items[:middle], items[middle:])), None)
        if half is None:
            break
        items = half
    if not thorough:
        return items
    middle, reach = len(items) // 2, 2
    while reach < middle and not holds(items[middle - reach : middle + reach]):
        reach *= 2
    items = items[middle - reach : middle + reach] if reach < middle else items
    size = max(1, len(items) // 4) if len(items) > 2 else 0
    while size:
        start = 0
        while start < len(items) and len(items) > size:
            rest = items[:start] + items[start + size :]
            items, start = (rest, start) if holds(rest) else (items, start + size)
        size //= 2
    return items
