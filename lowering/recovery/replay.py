"""Whether a recipe still fits a model."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Mapping

from fxmend.diagnostics import InputError, Target
from fxmend.diagnostics.recipe import Recipe
from fxmend.diagnostics.report import GraphNode
from fxmend.diagnostics.wording import place
from fxmend.passes.checking.findings import outline
from fxmend.passes.graph.draft import Draft

_DIGITS = 4


def fingerprint(draft: Draft) -> str:
    return "".join(map(_digest, outline(draft)))


def check_fit(recipe: Recipe, drafts: Mapping[str, Draft], target: Target) -> None:
    if Target.parse(recipe.target).name != target.name:
        raise misfit(f"it is for {recipe.target}, and the target is {target.name}")
    if set(recipe.methods) != set(drafts):
        raise misfit(f"it has the methods {list(recipe.methods)}, and the model {list(drafts)}")
    for name, draft in drafts.items():
        graph = recipe.methods[name].graph
        digests = (graph[at : at + _DIGITS] for at in range(0, len(graph), _DIGITS))
        for node, digest in itertools.zip_longest(outline(draft), digests):
            if node is None:
                raise misfit(f"the model's {name} ends before the recipe's does")
            if _digest(node) != digest:
                where = place(node.source, name)
                what = f"{node.name} ({node.op}, {node.shapes}){where and ' at '}{where}"
                raise misfit(f"the first difference is {what}")


def require_known(names: Iterable[str], known: Iterable[str], what: str) -> None:
    if unknown := sorted(set(names) - set(known)):
        raise misfit(f"it has {what} for {unknown[0]}, and the graph has no such node")


def misfit(how: str) -> InputError:
    return InputError(f"The recipe does not fit: {how}. Lower without it to make a new one.")


def _digest(node: GraphNode) -> str:
    text = repr((node.name, node.op, node.inputs, node.shapes))
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGITS]
