"""What can be done about a node that is at fault, least loss first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fxmend.passes.checking.call import Call
from fxmend.passes.checking.rule import Rule
from fxmend.passes.forms.alternatives import by_exponentials, is_coarse, patches_by_matmul
from fxmend.passes.forms.decompose import decomposition
from fxmend.passes.forms.folding import fold, with_own_constants
from fxmend.passes.forms.low_rank import lowered_rank
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten
from fxmend.passes.graph.tensors import rank_of
from fxmend.passes.rewriting.rewrite import Declined, Rewrite
from fxmend.passes.rewriting.splice import apply


@dataclass(frozen=True)
class Fix:
    """A rewrite, a mark, or a rewrite whose nodes all get the mark."""

    id: str
    """Its name in a recipe, which never changes."""
    description: str
    rewrite: Callable[[Call], Rewrite] | None = None
    mark: Mark | None = None

    def apply(self, call: Call, reason: str) -> None:
        nodes = [call.node]
        if self.mark:
            self.mark.set(call.node, reason)
        if self.rewrite:
            rewrite = self.rewrite(call)
            before = call.node.target, len(call.node.all_input_nodes)
            nodes = apply(call.draft, call.node, rewrite)
            if [(n.target, len(n.all_input_nodes)) for n in nodes] == [before]:
                raise Declined("it changes nothing")
            if any(getattr(node.target, "namespace", "") == "prims" for node in nodes):
                raise Declined("its decomposition is not in ATen")


FINER = Fix("exponentials", "computes it from exponentials", by_exponentials)


def rewrites_of(call: Call, rules: Sequence[Rule]) -> Iterator[Fix]:
    """List other ways to compute the same, which may stay on the accelerator."""
    if call.is_constant:
        yield Fix("fold", "computes it ahead of time", fold)
        return
    shared = any(p.is_constant and (not p.is_stored or len(p.users) > 1) for p in call.producers)
    if shared:
        yield Fix("own-constants", "gives it stored constants of its own", with_own_constants)
    if is_coarse(call):
        yield FINER
    # A rule's fix is right for its operator, whether or not its check saw this fault.
    for rule in rules:
        if rule.exact and rule.has_fix and call.op in rule.ops:
            yield Fix(rule.code, rule.remedy, rule.rewrite)
    if rank_of(call.node) > 4:
        yield Fix("merge-axes", "merges its axes", lowered_rank)
    if call.op is aten.conv2d:
        yield Fix(
            "matmul", "computes the patch convolution by a reshape and a matmul", patches_by_matmul
        )
    yield Fix("decompose", "decomposes it", _deep)


def last_resorts(mark: Mark) -> list[Fix]:
    if mark is Mark.FLOAT:
        return [Fix("float", "keeps it in float", mark=mark)]
    return [
        Fix("cpu", "runs it on the CPU", mark=mark),
        Fix("cpu-decomposed", "runs it on the CPU, decomposed", _deep, mark),
    ]


def _deep(call: Call) -> Rewrite:
    return decomposition(call, deep=True)
