"""The user's names for a method's flat inputs and outputs, and how two lists of them are matched.

A name is a path with dots, such as `batch.left` for the key `left` of the parameter `batch`. Where
the parameter's name is not known, its position stands for it, as in `0.left`.
"""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from fxmend.diagnostics.errors import InputError

Name = str | None
Path = tuple[Any, ...]
"""The way to a value through its containers. A key is a string, and a position is a number."""
_POSITIONS = re.compile(r"^(\d+\.)+")


class Names(NamedTuple):
    """A value that only has a position, such as an item of a returned tuple, has no name."""

    inputs: tuple[Name, ...] = ()
    outputs: tuple[Name, ...] = ()


def name_of(path: Path) -> Name:
    return ".".join(map(str, path)) if any(isinstance(step, str) for step in path) else None


def keys_in(context: object, count: int) -> list[Any] | None:
    """The keys or fields of a container of `count` items, from what torch's pytree keeps of it."""
    if not isinstance(context, list | tuple):
        return None
    # For a dataclass or a defaultdict, they are in a list of their own.
    keys = next((item for item in context if isinstance(item, list)), list(context))
    return keys if len(keys) == count else None


def _matches(given: Sequence[Name], wanted: Sequence[Name]) -> dict[int, int]:
    """The places in `given` by those in `wanted`. The end of a path will do where it is unique."""
    free = {at: name for at, name in enumerate(given) if name is not None}
    sought = {place: name for place, name in enumerate(wanted) if name is not None}
    found: dict[int, int] = {}
    for fits in (operator.eq, _ends_alike, _ends_alike_after_positions):
        pairs = [(p, at) for p, a in sought.items() for at, b in free.items() if fits(a, b)]
        if fits is _ends_alike:
            takers, givers = Counter(p for p, _ in pairs), Counter(at for _, at in pairs)
            pairs = [(p, at) for p, at in pairs if takers[p] == givers[at] == 1]
        for place, at in pairs:
            if place in sought and at in free:
                found[place] = at
                del sought[place], free[at]
    return found


def _ends_alike(first: str, second: str) -> bool:
    return f".{first}".endswith(f".{second}") or f".{second}".endswith(f".{first}")


def _ends_alike_after_positions(first: str, second: str) -> bool:
    bare = _POSITIONS.sub("", first), _POSITIONS.sub("", second)
    return bare != (first, second) and _ends_alike(*bare)


def order_by_name(given: Sequence[Name], wanted: Sequence[Name]) -> list[int]:
    """The order that turns `given` into `wanted`. What no name matches keeps its own order."""
    if len(given) != len(wanted) or tuple(given) == tuple(wanted):
        return list(range(len(given)))
    found = _matches(given, wanted)
    taken = set(found.values())
    is_renamed = all(
        any(name for place, name in enumerate(names) if place not in matched)
        for names, matched in ((given, taken), (wanted, found))
    )
    if is_renamed and taken != found.keys():
        return list(range(len(given)))  # as for (x, y) and (y, z), where y is a coincidence
    rest = (at for at in range(len(given)) if at not in taken)
    return [found[place] if place in found else next(rest) for place in range(len(given))]


def require_names(given: Sequence[Name], wanted: Sequence[Name], takes: str) -> None:
    """Raise an `InputError` where a wanted name is missing, or a given one has no place.

    A value without a name may stand for any. `takes` begins the message.
    """
    found = _matches(given, wanted)
    missing = [name for place, name in enumerate(wanted) if name and place not in found]
    unknown = [name for at, name in enumerate(given) if name and at not in found.values()]
    if len(missing) > given.count(None) or len(unknown) > wanted.count(None):
        raise InputError(mismatch(takes, list(filter(None, wanted)), missing, unknown))


def mismatch(
    takes: str, wanted: Sequence[object], missing: Sequence[object], unknown: Sequence[object]
) -> str:
    """A sentence that says which names are wrong. `takes` is as in "forward takes the inputs"."""
    problems = [f"{name!r} is missing" for name in missing]
    problems += [f"{name!r} is unknown" for name in unknown]
    return f"{takes} {list(wanted)}, and {' and '.join(problems)}."
