"""A precondition of a pass, with its check, its fix and its documentation."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from packaging.version import Version
from pydantic import BaseModel, Field

from fxmend.diagnostics import Effect, Target
from fxmend.diagnostics.target import Backend, Precision
from fxmend.passes.call import Call
from fxmend.passes.ops import Ops
from fxmend.passes.rewrite import Declined, Rewrite
from fxmend.passes.witness import Witness

# The releases whose source the scopes were checked against. docs/targets.md says how.
OLDEST_CHECKED, NEWEST_CHECKED = Version("1.0.0"), Version("1.6.0")


class Scope(BaseModel, frozen=True):
    """Where a rule holds. What is left out does not narrow it."""

    backend: Backend | tuple[Backend, ...] | None = None
    precisions: tuple[Precision, ...] | None = None
    since: str | None = None
    """The first ExecuTorch release with the fault."""
    until: str | None = None
    """The first release without it."""

    @property
    def backends(self) -> tuple[Backend, ...] | None:
        return (self.backend,) if isinstance(self.backend, str) else self.backend

    def covers(self, target: Target) -> bool:
        if self.backends and target.backend not in self.backends:
            return False
        if self.precisions and target.precision not in self.precisions:
            return False
        if target.executorch is None:
            return True
        version = Version(target.executorch)
        release = Version(version.base_version)
        if self.since and release < Version(self.since):
            return False
        if not self.until or release < Version(self.until):
            return True
        # A build from source lies between two releases, and may have the faults of either.
        return version.is_prerelease and release == Version(self.until)


@functools.cache
def is_checked(executorch: str | None) -> bool:
    """Whether findings are certain on this version. Elsewhere they say "may"."""
    version = Version(executorch or "0")
    released = Version(version.public)
    return not version.is_prerelease and OLDEST_CHECKED <= released <= NEWEST_CHECKED


@dataclass(frozen=True)
class Violation:
    """How a node breaks a rule."""

    message: str
    effect: Effect | None = None
    """Where it differs from the rule's usual effect."""
    quiet: bool = False
    """ExecuTorch handles the node, but only just, or not once repaired: fix it quietly."""


class Rule(BaseModel, frozen=True):
    """One precondition. A subclass's docstring is its documentation."""

    code: str = Field(pattern=r"^\S+$")
    ops: Ops = frozenset()
    """The operators that `check` is called for; all of them where it is empty."""
    effect: Effect
    scope: Scope = Scope()
    remedy: str = "rewrites it"
    """What the fix does, to follow the words "fxmend repair"."""
    exact: bool = True
    stops_lowering: bool = False
    """No way of lowering mends it, so `lower` refuses a model in which it stands."""
    help: str = "Write the operator another way, or let `fxmend lower` find a form that works."
    """What to do where there is no fix, or it declines."""

    fix: ClassVar[Any] = None
    """Plain PyTorch with the operator's own signature. Override `rewrite` for anything else."""
    witness: ClassVar[Witness | None] = None

    def check(self, call: Call) -> Violation | None:
        raise NotImplementedError

    def rewrite(self, call: Call) -> Rewrite:
        """How to mend the node. Raise `Declined` with the reason where it cannot be."""
        fix: Callable[..., Any] | None = self.fix
        if fix is None:
            raise Declined("there is no automatic fix")
        return call.rewritten(fix)

    @property
    def has_fix(self) -> bool:
        return self.fix is not None or type(self).rewrite is not Rule.rewrite

    @property
    def documentation(self) -> str:
        return inspect.cleandoc(type(self).__doc__ or type(self).__name__)


QNN = Scope(backend="qnn")
QNN_FLOAT = Scope(backend="qnn", precisions=("fp16",))
QNN_QUANTIZED = Scope(backend="qnn", precisions=("8a8w", "16a8w"))
