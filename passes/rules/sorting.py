"""Sorting and searching, in forms that keep PyTorch's order of ties and grow as n log n."""

from __future__ import annotations

import torch
from torch import Tensor

from fxmend.passes.forms.pieces import joined

# Up to this many edges, one comparison with all of them is cheaper than a search.
_FEW_EDGES = 32


def with_ties_in_order(values: Tensor, places: Tensor, dim: int) -> Tensor:
    """The `places` of sorted `values`, rising within each run of equal ones."""
    size = values.shape[dim] if values.dim() else 1
    if not isinstance(size, int):
        return _of_any_length(values.movedim(dim, -1), places.movedim(dim, -1)).movedim(-1, dim)
    if size < 2:
        return places
    dtype = torch.int32 if size * size < 2**31 else torch.int64
    rows, places = (t.movedim(dim, -1).reshape(-1, size) for t in (values, places.to(dtype)))
    before, after = joined([rows[:, :1], rows[:, :-1]], 1), rows
    # NaN sorts as one value.
    starts = torch.logical_and(before != after, (before == before) | (after == after))
    step, stay = (torch.tensor([[amount]], dtype=dtype) for amount in (size, 0))
    runs = torch.where(starts, step, stay).cumsum(1, dtype=dtype)
    # The clamp changes nothing, and lets the bounds of what follows be proved.
    ordered = ((runs + places).topk(size, 1, False).values - runs).clamp(0, size - 1)
    return ordered.reshape(values.movedim(dim, -1).shape).movedim(-1, dim).to(torch.int64)


def _of_any_length(values: Tensor, places: Tensor) -> Tensor:
    """The same along the last axis, with no step that asks how long it is."""
    size = values.shape[-1]
    before = values.index_select(-1, (torch.arange(size) - 1).clamp(min=0))
    starts = torch.logical_and(before != values, (before == before) | (values == values))
    runs = starts.to(torch.int64).cumsum(-1) * size
    return (runs + places).topk(size, -1, False).values - runs


def sort_by_topk(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    values, places = x.topk(x.shape[dim] if x.dim() else 1, dim, descending)
    return values, with_ties_in_order(values, places, dim)


def bucketize(x: Tensor, edges: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    def passes(values: Tensor, edge: Tensor) -> Tensor:
        # Negated, so that NaN passes every edge.
        return (values < edge if right else values <= edge).logical_not()

    count = len(edges)
    if count <= _FEW_EDGES:
        passed = passes(x.reshape(-1, 1), edges.reshape(1, -1))
        places = passed.to(torch.int32).sum(1, dtype=torch.int32)
    else:
        flat, places = x.reshape(-1), torch.zeros(1, dtype=torch.int32)
        for bit in reversed(range(count.bit_length())):
            further = (places + 2**bit).clamp(max=count)
            places = torch.where(passes(flat, edges.index_select(0, further - 1)), further, places)
    return places.reshape(x.shape).to(torch.int32 if out_int32 else torch.int64)
