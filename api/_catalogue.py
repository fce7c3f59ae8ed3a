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
from fxmend.passes.checking.pipeline import Pass, Pipeline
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
from fxmend.passes.rules.resizing import Resizing
from fxmend.passes.rules.truth import Truth
from fxmend.passes.rules.vulkan import Vulkan

T = TypeVar("T")
# Where a node breaks several rules, the first one's fix is applied first.
PASSES: tuple[Pass, ...] = (
    Program(),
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


class UserRules(Pass):
    """The rules that were given without a pass."""


def pipeline_for(
    target: Target, select: Iterable[str] | None, ignore: Iterable[str], rules: Any, passes: Any
) -> Pipeline:
    """The user's own rules come first, and take the place of a built-in one with the same code."""
    rules, passes = _several(rules, Rule), _several(passes, Pass)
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
        a_pass
        for a_pass in PASSES
        if type(a_pass) not in map(type, passes)
        and any(r.code in wanted and r.scope.may_hold_on(target) for r in a_pass.preconditions)
    ]
    # Those that transform go first, so that the others see what they make.
    ordered = sorted((*own, *built_in), key=lambda a_pass: not a_pass.transforms)
    return Pipeline(tuple(rule for code, rule in by_code.items() if code in wanted), tuple(ordered))


def _several(given: Any, kind: type[T]) -> tuple[T, ...]:
    """One rule or pass may stand for a list of one."""
    alone = isinstance(given, Rule | Pass) or not isinstance(given, Iterable)
    listed = (given,) if alone else tuple(given)
    for item in listed:
        if not isinstance(item, kind):
            raise InputError(f"{item!r} is not an instance of fxmend.{kind.__name__}.")
    return listed


def _matching(prefixes: Iterable[str], codes: Iterable[str]) -> set[str]:
    found: set[str] = set()
    is_list = isinstance(prefixes, Iterable) and not isinstance(prefixes, str)
    for prefix in prefixes if is_list else str(prefixes).split(","):
        wanted = str(prefix).strip().upper()
        matches = {code for code in codes if wanted == "ALL" or code.upper().startswith(wanted)}
        if not matches:
            raise unknown_code(str(prefix), codes)
        found |= matches
    return found


def unknown_code(given: str, codes: Iterable[str]) -> InputError:
    near = difflib.get_close_matches(given.upper(), list(codes), n=1)
    hint = f"Did you mean {near[0]}?" if near else "`fxmend rules` lists them."
    return InputError(f"No rule has the code {given!r}. {hint}")
