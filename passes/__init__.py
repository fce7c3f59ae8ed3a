"""Rules, passes, and the one mechanism that rewrites a graph."""

from fxmend.passes.base import Pass, Repaired
from fxmend.passes.call import Call
from fxmend.passes.col_im import DecomposeColIm
from fxmend.passes.fold_qdq import FoldQDQ
from fxmend.passes.rewrite import Declined, Rewrite
from fxmend.passes.rule import Rule, Scope, Violation
from fxmend.passes.witness import Witness

__all__ = [
    "Call",
    "Declined",
    "DecomposeColIm",
    "FoldQDQ",
    "Pass",
    "Repaired",
    "Rewrite",
    "Rule",
    "Scope",
    "Violation",
    "Witness",
]
