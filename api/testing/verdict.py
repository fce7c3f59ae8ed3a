"""What a campaign learnt of one model, as plain data."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

from fxmend.diagnostics import Effect
from fxmend.testing.recipe import Kind

Check = Literal["lower-crashed", "lower-wrong", "error", "unforeseen", "false-alarm"]


class Miss(BaseModel, frozen=True):
    """A check that fxmend failed. An `error` is an exception before `lower`."""

    check: Check
    cause: str
    """Free of node names and numbers, so that it is the same for one fault in two models."""
    suspects: tuple[str, ...] = ()
    """The operators that may be at fault, where the cause alone says too little."""
    detail: str = ""


class FuzzVerdict(BaseModel):
    """One line of results.jsonl."""

    seed: int
    index: int
    target: str
    kind: Kind = "static"
    operators: tuple[str, ...]
    stock: Effect | Literal["right", "not-run"] = "not-run"
    stock_detail: str = ""
    alarms: tuple[str, ...] = ()
    """The codes of the crashes and wrong results that `diagnose` predicted."""
    fallbacks: tuple[str, ...] = ()
    """The codes of the CPU fallbacks that it predicted."""
    codes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    lower: Literal["right", "crashed", "wrong", "not-run"] = "not-run"
    recoveries: tuple[str, ...] = ()
    """The faults that `lower` had to search for, each as its code and operator."""
    cpu_operators: tuple[str, ...] = ()
    """What `lower` left on the CPU."""
    misses: tuple[Miss, ...] = ()
    seconds: float = 0
    forward: str
    source: str

    @property
    def stock_fails(self) -> bool:
        return isinstance(self.stock, Effect) and self.stock.is_alarm

    @property
    def stock_is_right(self) -> bool:
        return self.stock in ("right", Effect.CPU_FALLBACK)
