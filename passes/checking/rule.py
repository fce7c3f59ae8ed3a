"""A precondition of a pass, with its check, its fix and its documentation."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from packaging.version import Version
from pydantic import BaseModel, Field

from fxmend.diagnostics import Effect, Source, Target
from fxmend.diagnostics.capabilities import BackendName, Precision, PrecisionName
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.damage import Damage
from fxmend.passes.checking.toolchain import Feature
from fxmend.passes.checking.witness import Witness
from fxmend.passes.graph.ops import Ops
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

# The releases whose source the scopes were checked against. docs/targets.md says how.
OLDEST_CHECKED, NEWEST_CHECKED = Version("1.0.0"), Version("1.6.0")


class Scope(BaseModel, frozen=True):
    """Where a rule holds. What is left out does not narrow it."""

    backend: BackendName | tuple[BackendName, ...] | None = None
    precisions: tuple[PrecisionName, ...] | None = None
    quantized: bool | None = None
    activation_bits: int | None = None
    since: str | None = None
    """The first ExecuTorch release with the fault."""
    until: str | None = None
    """The first release without it."""

    @property
    def backends(self) -> tuple[BackendName, ...] | None:
        return (self.backend,) if isinstance(self.backend, str) else self.backend

    def covers(self, target: Target) -> bool:
        return self.may_hold_on(target) and self.admits(target.numbers)

    def admits(self, precision: Precision) -> bool:
        return (
            (not self.precisions or precision.name in self.precisions)
            and self.quantized in (None, precision.quantized)
            and self.activation_bits in (None, precision.activation_bits)
        )

    def holds_at(self, call: Call) -> bool:
        """The node's precision counts, and a quantized target's too: its quantizer sees all."""
        if self.precisions is self.quantized is self.activation_bits is None:
            return True
        by_target = call.target.quantized or bool(self.precisions)
        return (by_target and self.admits(call.target.numbers)) or self.admits(call.precision)

    def may_hold_on(self, target: Target) -> bool:
        """Whether the backend and the release are in scope."""
        if self.backends and target.backend not in self.backends:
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
    damage: Damage | None = None
    """Where it is known. A wrong result that hardly reaches the outputs is only a risk."""
    limit: str = ""
    """Why a fix that is exact elsewhere is not so here, to follow the words of the remedy."""
    source: Source | None = None
    """Where the fault lies, if that is not the node's line."""
    needs: Feature | None = None
    """It counts only on a toolchain with this feature."""
    handled_by: Feature | None = None
    """It does not count on a toolchain with this feature."""

    @classmethod
    def precaution(cls, message: str, needs: Feature = Feature.PRECAUTIONS) -> Violation:
        """Make a quiet violation, which is worth a fix only on a toolchain with this feature."""
        return cls(message, quiet=True, needs=needs)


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
    certain: bool = True
    """False for a fault that may be gone in the runtime that the app has."""
    handled_by: Feature | None = None
    """A toolchain with this feature deals with the fault by itself, so the rule is skipped."""
    needs: Feature | None = None
    """The rule is skipped unless the toolchain has this feature."""
    comes_first: bool = False
    """Its fix reads a pattern of several nodes, so the others wait for it."""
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
QNN_FLOAT = Scope(backend="qnn", quantized=False)
QNN_QUANTIZED = Scope(backend="qnn", quantized=True)
VULKAN = Scope(backend="vulkan")
