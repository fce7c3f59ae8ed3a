"""Carry a recipe over to a model that has been edited or trained since, by module paths."""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fxmend.diagnostics.recipe import MethodRecipe
from fxmend.diagnostics.wording import counted
from fxmend.lowering.quantization.ranges import tensor_of
from fxmend.lowering.recovery.replay import fingerprint, first_difference, misfit, require_known
from fxmend.passes.checking.findings import outline
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.tensors import describe

_DIGITS, _VALUES_DIGESTED = 8, 64


@dataclass(frozen=True)
class Followed:
    """A recipe in the names of the model as it now is."""

    recipe: MethodRecipe
    is_exact: bool = True
    """Whether every decision holds as it was made, so that nothing is searched for."""
    note: str | None = None


def places_of(draft: Draft) -> dict[str, str]:
    """Give each node its module, operator and number there, and a digest of all that it reads.

    An edit changes the digests downstream of it, and the places in no other module.
    """
    digests: dict[Node, str] = {}
    for node in draft.graph.nodes:
        operands = map_arg((node.args, node.kwargs), digests.__getitem__)
        what = _glimpse(draft.stored.get(node)) if node.op == "placeholder" else str(node.target)
        text = repr((what, operands, describe(node.meta.get("val"))))
        digests[node] = hashlib.sha256(text.encode()).hexdigest()[:_DIGITS]
    by_name, seen, places = {n.name: d for n, d in digests.items()}, Counter[str](), {}
    for shown in outline(draft):
        seen[kind := f"{shown.source.module}:{shown.op}"] += 1
        places[shown.name] = f"{kind}#{seen[kind]} {by_name[shown.name]}"
    return places


def followed(recipe: MethodRecipe, draft: Draft) -> Followed:
    """Keep the decisions that still fit. A range fits while all that is upstream is unchanged."""
    if not recipe.nodes:
        if difference := first_difference(recipe.graph, draft):
            raise misfit(difference)
        return Followed(recipe)
    require_known(recipe.precisions, recipe.nodes, "a precision")
    require_known(map(tensor_of, recipe.ranges), recipe.nodes, "a range")
    require_known((fix.node for fix in recipe.cures), recipe.nodes, "a cure")
    places, is_same_graph = draft.analysis(places_of), recipe.graph == fingerprint(draft)
    if is_same_graph and places.items() <= recipe.nodes.items():
        return Followed(recipe)
    if is_same_graph and not draft.model.calibration:
        return Followed(recipe, note=_MAY_BE_STALE if recipe.ranges else None)
    by_place = {_place(entry): name for name, entry in places.items()}
    names = {old: by_place[_place(e)] for old, e in recipe.nodes.items() if _place(e) in by_place}
    if names.values() and set(names.values()) <= {node.name for node in draft.inputs}:
        raise misfit("the model has none of its operators, in any module")
    unchanged = {old for old, new in names.items() if places[new] == recipe.nodes[old]}
    # Without samples, an old range is better than that of the example alone.
    with_range = unchanged if draft.model.calibration else names.keys()
    # The scales of a transformed graph come from the weights, and are chosen anew.
    with_range = set() if recipe.rounding and recipe.rounding.transforms else with_range
    ranges = {
        key.replace(old, names[old], 1): bounds
        for key, bounds in recipe.ranges.items()
        if (old := tensor_of(key)) in with_range
    }
    fixes = (fix for fix in recipe.cures if fix.origin in names)
    kept = {
        "precisions": {names[old]: bits for old, bits in recipe.precisions.items() if old in names},
        "ranges": ranges,
        "cures": tuple(fix.model_copy(update={"origin": names[fix.origin]}) for fix in fixes),
    }
    return Followed(recipe.model_copy(update=kept), False, _account(recipe, kept, is_same_graph))


_MAY_BE_STALE = (
    "The weights have changed since the recipe was made, so its ranges may be stale. Give"
    " calibration data, and they are calibrated again."
)


def _account(recipe: MethodRecipe, kept: dict[str, Any], is_same_graph: bool) -> str:
    before = sum(len(getattr(recipe, kind)) for kind in kept)
    after = sum(map(len, kept.values()))
    stale = len(recipe.ranges) - len(kept["ranges"])
    again = f" {counted(stale, 'stale range')} had to be calibrated again." if stale else ""
    return (
        f"The {'weights have' if is_same_graph else 'model has'} changed since the recipe was made."
        f" Of its {counted(before, 'decision')}, {after:,} still fit and were replayed.{again}"
    )


def _place(entry: str) -> str:
    return entry.rpartition(" ")[0]


def _glimpse(stored: Any) -> Any:
    """Give evenly spaced values of a weight. Training changes nearly all of them."""
    if not isinstance(stored, Tensor):
        return None
    values = stored.detach().flatten()
    return values[:: len(values) // _VALUES_DIGESTED + 1].tolist()
