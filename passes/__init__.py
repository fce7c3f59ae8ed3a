"""Rules, passes, and the one mechanism that rewrites a graph."""

from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import Pass, Repaired, RuleSet
from fxmend.passes.checking.rule import Rule, Scope, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.col_im import DecomposeColIm
from fxmend.passes.fold_qdq.transform import FoldQDQ
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

__all__ = [
    "Call",
    "Declined",
    "DecomposeColIm",
    "FoldQDQ",
    "Pass",
    "Repaired",
    "Rewrite",
    "Rule",
    "RuleSet",
    "Scope",
    "Violation",
    "Witness",
]
