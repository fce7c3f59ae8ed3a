"""Every pass and rule that fxmend brings, and choosing among them."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable
from typing import TypeVar

from fxmend.diagnostics import InputError
from fxmend.layout import LayoutTransform
from fxmend.partition import Delegation
from fxmend.passes import DecomposeColIm, FoldQDQ
from fxmend.passes.base import Pass
from fxmend.passes.rule import Rule
from fxmend.passes.rules.arithmetic import Arithmetic
from fxmend.passes.rules.casts import Casts
from fxmend.passes.rules.constants import FoldConstants
from fxmend.passes.rules.convolutions import Convolutions
from fxmend.passes.rules.indexing import Indexing
from fxmend.passes.rules.masks import Masks
from fxmend.passes.rules.norms import Norms
from fxmend.passes.rules.padding import Padding
from fxmend.passes.rules.pooling import Pooling
from fxmend.passes.rules.products import Products
from fxmend.passes.rules.program import Program
from fxmend.passes.rules.quantizer import Annotation, Quantizer
from fxmend.passes.rules.rank import Ranks
from fxmend.passes.rules.reductions import Reductions
from fxmend.passes.rules.resizing import Resizing

T = TypeVar("T")
# Where a node breaks several rules, the first one's fix is applied first.
PASSES: tuple[Pass, ...] = (
    Program(),
    FoldConstants(),
    Masks(),
    DecomposeColIm(),
    Convolutions(),
    Pooling(),
    Resizing(),
    Padding(),
    Norms(),
    Arithmetic(),
    Casts(),
    Products(),
    Reductions(),
    Indexing(),
    Quantizer(),
    LayoutTransform(),
    Ranks(),
    Delegation(),
    Annotation(),
    FoldQDQ(),
)


@functools.cache
def all_rules() -> tuple[Rule, ...]:
    return tuple(rule for a_pass in PASSES for rule in a_pass.preconditions)


def choose_rules(
    select: Iterable[str] | None,
    ignore: Iterable[str],
    rules: Iterable[Rule] = (),
    passes: Iterable[Pass] = (),
) -> tuple[Rule, ...]:
    """The user's own rules come first, and take the place of a built-in one with the same code."""
    own = [*rules, *(rule for a_pass in passes for rule in _checked(a_pass, Pass).preconditions)]
    by_code: dict[str, Rule] = {}
    for rule in (*own, *all_rules()):
        by_code.setdefault(_checked(rule, Rule).code, rule)
    wanted = set(by_code) if select is None else _matching(select, by_code)
    wanted -= _matching(ignore, by_code)
    return tuple(rule for code, rule in by_code.items() if code in wanted)


def _checked(given: T, kind: type) -> T:
    if not isinstance(given, kind):
        raise InputError(f"{given!r} is not an instance of fxmend.{kind.__name__}.")
    return given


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
