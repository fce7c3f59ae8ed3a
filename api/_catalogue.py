"""Every pass and rule that fxmend brings, and choosing among them."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable
from typing import Any, TypeVar

from fxmend.diagnostics import InputError, Target
from fxmend.layout import LayoutTransform
from fxmend.partition import Delegation
from fxmend.passes import DecomposeColIm, FoldQDQ
from fxmend.passes.checking.pipeline import Pass, Pipeline, RuleSet
from fxmend.passes.checking.planning import Planner
from fxmend.passes.checking.rule import Rule
from fxmend.passes.rules.arithmetic import Arithmetic
from fxmend.passes.rules.blocks import Blocks
from fxmend.passes.rules.caches import Caches
from fxmend.passes.rules.casts import Casts
from fxmend.passes.rules.complex import Complex
from fxmend.passes.rules.constants import FoldConstants
from fxmend.passes.rules.convolutions import Convolutions
from fxmend.passes.rules.data_dependent import DataDependent
from fxmend.passes.rules.float32.rules import Float32
from fxmend.passes.rules.float_types import FloatTypes
from fxmend.passes.rules.indexing import Indexing
from fxmend.passes.rules.integers import Integers
from fxmend.passes.rules.masks import Masks
from fxmend.passes.rules.norms import Norms
from fxmend.passes.rules.observers import Observers
from fxmend.passes.rules.padding import Padding
from fxmend.passes.rules.pooling import Pooling
from fxmend.passes.rules.products import Products
from fxmend.passes.rules.program import Program
from fxmend.passes.rules.quantizer import Annotation, Quantizer
from fxmend.passes.rules.ranges import Ranges
from fxmend.passes.rules.rank import Ranks
from fxmend.passes.rules.recomposed import Recomposed
from fxmend.passes.rules.reductions import Reductions
from fxmend.passes.rules.reference import Reference
from fxmend.passes.rules.resizing import Resizing
from fxmend.passes.rules.slow_on_htp import SlowOnHtp
from fxmend.passes.rules.truth import Truth
from fxmend.passes.rules.vulkan import Vulkan

T = TypeVar("T")
# Where a node breaks several rules, the first one's fix is applied first.
PASSES: tuple[RuleSet, ...] = (
    Program(),
    Reference(),
    FloatTypes(),
    Complex(),
    DataDependent(),
    FoldConstants(),
    Integers(),
    Float32(),
    Caches(),
    Masks(),
    DecomposeColIm(),
    Convolutions(),
    Pooling(),
    Resizing(),
    Padding(),
    Norms(),
    Recomposed(),
    Ranges(),
    Arithmetic(),
    Casts(),
    Truth(),
    Products(),
    Reductions(),
    Indexing(),
    SlowOnHtp(),
    Quantizer(),
    Observers(),
    Blocks(),
    LayoutTransform(),
    Ranks(),
    Vulkan(),
    Delegation(),
    Annotation(),
    FoldQDQ(),
)


@functools.cache
def all_rules() -> tuple[Rule, ...]:
    return tuple(rule for a_pass in PASSES for rule in a_pass.preconditions)


def own_preconditions() -> tuple[Rule, ...]:
    """Those of fxmend's own LayoutTransform and FoldQDQ, which nothing switches off."""
    return tuple(rule for p in PASSES if isinstance(p, Planner) for rule in p.own_preconditions)


class UserRules(RuleSet):
    """The rules that were given without a pass."""


def pipeline_for(
    target: Target, select: Iterable[str] | None, ignore: Iterable[str], rules: Any, passes: Any
) -> Pipeline:
    """A user's rule replaces a built-in one of its code, and a user's pass one of its class."""
    rules, passes = _several(rules, Rule), _several(passes, RuleSet)
    own = (*passes, UserRules(preconditions=rules)) if rules else passes
    by_code: dict[str, Rule] = {}
    for rule in (
        *rules,
        *(rule for a_pass in passes for rule in a_pass.preconditions),
        *all_rules(),
    ):
        by_code.setdefault(rule.code, rule)
    wanted = set(by_code) if select is None else _matching(select, by_code)
    wanted -= _matching(ignore, by_code)
    built_in = [
        each
        for each in PASSES
        if not any(isinstance(given, type(each)) for given in passes)
        # LayoutTransform and FoldQDQ run in `lower` whichever rules are switched on.
        if isinstance(each, Planner)
        or any(
            rule.code in wanted and rule.scope.may_hold_on(target) for rule in each.preconditions
        )
    ]
    chosen = tuple(rule for code, rule in by_code.items() if code in wanted)
    return Pipeline(chosen, (*own, *built_in))


def _several(given: Any, kind: type[T]) -> tuple[T, ...]:
    """One rule or pass may stand for a list of one."""
    alone = isinstance(given, Rule | RuleSet) or not isinstance(given, Iterable)
    listed = (given,) if alone else tuple(given)
    for item in listed:
        if not isinstance(item, kind):
            name = Pass.__name__ if kind is RuleSet else kind.__name__
            raise InputError(f"{item!r} is not an instance of fxmend.{name}.")
    return listed


def prefixes_in(given: Any) -> tuple[str, ...]:
    """Read rule codes or their prefixes, from a list or from a text with commas."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(str(prefix).strip() for prefix in (given if is_list else str(given).split(",")))


def _matching(prefixes: Iterable[str], codes: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for prefix in prefixes_in(prefixes):
        wanted = prefix.upper()
        matches = {code for code in codes if wanted == "ALL" or code.upper().startswith(wanted)}
        if not matches:
            raise unknown_code(prefix, codes)
        found |= matches
    return found


def unknown_code(given: str, codes: Iterable[str]) -> InputError:
    near = difflib.get_close_matches(given.upper(), list(codes), n=1)
    hint = f"Did you mean {near[0]}?" if near else "`fxmend rules` lists them."
    return InputError(f"No rule has the code {given!r}. {hint}")
