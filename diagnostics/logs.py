"""Names the known errors in a log. What is known stands in `signatures.toml`."""

from __future__ import annotations

import functools
from importlib.resources import files
from typing import Literal, get_args

import tomli
from pydantic import BaseModel

from fxmend.diagnostics.errors import InputError
from fxmend.diagnostics.log_search import Hit, first_hits

MAX_LOG_SIZE = 256 << 20

Kind = Literal["toolchain", "model", "device"]
# In the order in which they are told. `signatures.toml` says what each means.
Role = Literal["cause", "refusal", "symptom", "warning", "harmless"]


class _Knowledge(BaseModel, frozen=True, extra="forbid"):
    id: str
    kind: Kind
    role: Role = "cause"
    vague: bool = False
    """Whether several faults print this, so that another line may say more."""
    cause: str
    remedy: str
    url: str | None = None


class LogSignature(_Knowledge, frozen=True):
    """One kind of error, and how a log shows it."""

    patterns: tuple[str, ...]
    context: tuple[str, ...] = ()
    example: str

    def first_hit(self, hits: dict[str, Hit]) -> Hit | None:
        if self.context and not any(pattern in hits for pattern in self.context):
            return None
        return min((hits[pattern] for pattern in self.patterns if pattern in hits), default=None)


class Explanation(_Knowledge, frozen=True):
    """A known error, at the first line that shows it."""

    harmless: bool
    line_number: int
    line: str


@functools.cache
def signatures() -> tuple[LogSignature, ...]:
    table = tomli.loads(files(__package__).joinpath("signatures.toml").read_text("utf-8"))
    return tuple(LogSignature(id=name, **fields) for name, fields in table.items())


def explain_log(text: str) -> tuple[Explanation, ...]:
    """The known errors in `text`, root cause first and harmless last. Empty if none is known."""
    check_log_size(len(text))
    hits = first_hits(text, {p for each in signatures() for p in each.patterns + each.context})
    found = [
        Explanation(
            **signature.model_dump(include=set(_Knowledge.model_fields)),
            harmless=signature.role == "harmless",
            line_number=hit.line_number,
            line=hit.line,
        )
        for signature in signatures()
        if (hit := signature.first_hit(hits))
    ]
    roles = get_args(Role)
    return tuple(sorted(found, key=lambda e: (roles.index(e.role), e.vague, e.line_number)))


def check_log_size(size: int) -> None:
    if size > MAX_LOG_SIZE:
        raise InputError(
            f"The log is over the limit of {MAX_LOG_SIZE >> 20} MiB. "
            "Give the part around the failure, such as the output of `tail -c 100M`."
        )
