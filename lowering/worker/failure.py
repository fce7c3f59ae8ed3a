"""One way in which quantizing, lowering or executing a program went wrong."""

from __future__ import annotations

import re
from dataclasses import astuple, dataclass

from fxmend.diagnostics.recipe import Kind, Stage


@dataclass(eq=False)
class Failure(Exception):
    """An attempt raises it. A search returns it and a candidate holds it, as a value."""

    stage: Stage
    kind: Kind
    message: str
    suspects: tuple[str, ...] = ()
    """The nodes that the traceback or the native log names, likeliest first."""
    log: str = ""
    db: float | None = None
    sample: str = ""
    """The name of the sample on which a result is wrong."""
    why_unfixed: str = ""
    """Why the search for a fix ended without one."""

    def __reduce__(self) -> tuple[type[Failure], tuple[object, ...]]:
        return Failure, astuple(self)

    def __str__(self) -> str:
        return self.message

    @property
    def is_wrong_result(self) -> bool:
        return self.kind in ("mismatch", "precision")

    def is_like(self, other: Failure) -> bool:
        """Whether two failures are the same but for node names and numbers."""
        if self.is_wrong_result or other.is_wrong_result:
            return self.is_wrong_result == other.is_wrong_result and self.stage == other.stage
        return (self.stage, self.kind, self._gist) == (other.stage, other.kind, other._gist)

    @property
    def _gist(self) -> list[str]:
        return re.sub(r"\S*[\d_]\S*", "", self.message).split()[:6]
