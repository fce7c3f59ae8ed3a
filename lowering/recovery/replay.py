"""Check that a recipe still fits a model, and move fixes between a recipe and a search."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fxmend.diagnostics import InputError, Target
from fxmend.diagnostics.recipe import Recipe, RecipeFix
from fxmend.diagnostics.report import GraphNode
from fxmend.diagnostics.wording import place
from fxmend.lowering.recovery.fixes import last_resorts, rewrites_of
from fxmend.lowering.recovery.search import Recovery, Search
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.findings import outline
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import origin_of
from fxmend.passes.graph.ops import op_name

_DIGITS = 4


def fingerprint(draft: Draft) -> str:
    return "".join(map(_digest, outline(draft)))


def fixes_of(search: Search[Any]) -> tuple[RecipeFix, ...]:
    return tuple(
        RecipeFix(
            node=node.name,
            fix=recovery.fix.id,
            stage=recovery.failure.stage,
            kind=recovery.failure.kind,
            reason=recovery.failure.message,
            origin=origin_of(node),
            operator=op_name(node),
        )
        for node, recovery in search.recoveries.items()
    )


def adopt(search: Search[Any], cures: Sequence[RecipeFix], is_exact: bool = True) -> None:
    """Give the search the fixes that a recipe names, untried. Older recipes describe them."""
    by_name, engine = {unit.name: unit for unit in search.units}, search.engine
    require_known((cure.node for cure in cures), by_name, "a cure")
    for cure in cures:
        call = engine.call(by_name[cure.node], search.draft)
        fixes = (*rewrites_of(call, engine.rules), *last_resorts(search.resort))
        if fix := next((f for f in fixes if cure.fix in (f.id, f.description)), None):
            failure = Failure(cure.stage, cure.kind, cure.reason)
            search.recoveries[call.node] = Recovery(fix, failure)
        elif is_exact:
            raise misfit(f"{cure.node} has no fix {cure.fix!r}")


def check_fit(recipe: Recipe, drafts: Mapping[str, Draft], target: Target) -> None:
    if Target.parse(recipe.target).name != target.name:
        raise misfit(f"it is for {recipe.target}, and the target is {target.name}")
    if set(recipe.methods) != set(drafts):
        raise misfit(f"it has the methods {list(recipe.methods)}, and the model {list(drafts)}")


def first_difference(graph: str, draft: Draft) -> str | None:
    """Say where a draft first differs from the graph with this fingerprint."""
    digests = (graph[at : at + _DIGITS] for at in range(0, len(graph), _DIGITS))
    for node, digest in itertools.zip_longest(outline(draft), digests):
        if node is None:
            return "the model ends before the recipe's graph does"
        if _digest(node) != digest:
            where = place(node.source)
            what = f"{node.name} ({node.op}, {node.shapes}){where and ' at '}{where}"
            return f"the first difference is {what}"
    return None


def require_known(names: Iterable[str], known: Iterable[str], what: str) -> None:
    if unknown := sorted(set(names) - set(known)):
        raise misfit(f"it has {what} for {unknown[0]}, and the graph has no such node")


def misfit(how: str) -> InputError:
    return InputError(f"The recipe does not fit: {how}. Lower without it to make a new one.")


def _digest(node: GraphNode) -> str:
    text = repr((node.name, node.op, node.inputs, node.shapes))
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGITS]
