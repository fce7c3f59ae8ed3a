"""Call a model several times, to find the Python attributes that its later answers depend on."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fxmend.passes.graph.attributes import Attributes, Change, values_kept
from fxmend.passes.graph.isolation import OwnRandomNumbers

Call = tuple[tuple[Any, ...], dict[str, Any]]
# Past any warm-up that a counter may wait for, and a multiple of the usual periods.
_MANY_CALLS = 2**10 * 3**3 * 5**4 * 7 * 11 * 13
_MANY_ITEMS = 2**10
# A cached value may be computed in another order. This is its share of a typical value.
_ROUNDING = 1e-5


class Replay:
    """Makes calls on the model itself, which a copy could not stand for where a closure holds it.

    `written` are the parameters that a call writes to. All is as it was after each run. A model
    that `draws` random numbers gets the same ones in each call.
    """

    def __init__(
        self, model: nn.Module, example: Call, written: Sequence[Tensor], draws: bool
    ) -> None:
        self.model, self.attributes, self.draws = model, Attributes(model), draws
        self.tensors = list(dict.fromkeys((*self.attributes.tensors, *model.buffers(), *written)))
        self.changed: dict[str, None] = {}
        for other in (_varied(example), example):
            self.calls = [example, other, other, example, other, example, other]
            try:
                self.frozen = list(self._answers(()))
                break
            except Exception:
                if other is example:
                    raise

    def deciding(self) -> list[str]:
        """The attributes whose changes make a later call answer otherwise."""
        return self._among(list(self.changed)) if self._differs(None) else []

    def _among(self, names: list[str]) -> list[str]:
        """Of names that make a difference, those that do so alone, or else all."""
        halves = (names[: len(names) // 2], names[len(names) // 2 :]) if names[1:] else ()
        return [n for half in halves if self._differs(half) for n in self._among(half)] or names

    def _differs(self, lasting: Collection[str] | None) -> bool:
        with contextlib.closing(self._answers(lasting)) as answers:
            try:
                return not all(map(_are_alike, self.frozen, answers))
            except Exception:
                return True  # a call fails that would not fail as the first

    def _answers(self, lasting: Collection[str] | None) -> Generator[list[Any]]:
        """The answers where only the `lasting` attributes keep their changes; None means all."""
        with self._undone():
            for number, call in enumerate(self.calls):
                start = Attributes(self.model) if number == 3 else None
                yield self._answer(call)
                self.changed |= dict.fromkeys(change.name for change in self.attributes.changes())
                for change in start.changes() if start else ():
                    _age(change)
                if lasting is not None:
                    self.attributes.restore(but=lasting)

    def _answer(self, call: Call) -> list[Any]:
        args, kwargs = tree_map_only(Tensor, _copy, call)
        with torch.no_grad(), OwnRandomNumbers() if self.draws else contextlib.nullcontext():
            results = self.model(*args, **kwargs)
        return tree_map_only(Tensor, _copy, tree_leaves((results, args, kwargs)))

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        try:
            with values_kept(self.tensors):
                yield
        finally:
            self.attributes.restore()
            self.attributes.restore_buffers()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _age(change: Change) -> None:
    """Make what still counts or grows in the fourth call as it would be after very many."""
    now, before = change.now, change.before
    is_count = isinstance(now, Tensor) and now.numel() == 1 and not now.is_floating_point()
    if is_count or (type(now) in (int, float) and type(before) in (int, float)):
        step = now - before if isinstance(before, Tensor | int | float) else 0
        if step:
            change.holder[change.key] = step * (_MANY_CALLS - 1)
    elif isinstance(now, list | deque) and isinstance(before, list) and len(now) > len(before):
        now.extend(list(now)[len(before) :] * _MANY_ITEMS)


def _varied(call: Call) -> Call:
    """Other values of the same kind. An integer may be an index, so it stays as small."""
    generator = torch.Generator().manual_seed(0)

    def other(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() or tensor.is_complex():
            noise = torch.rand(tensor.shape, generator=generator)
            return (tensor * noise + (1 - noise) / 2).to(tensor.dtype)
        rolled = tensor.roll(1)
        if not torch.equal(rolled, tensor):
            return rolled
        return ~tensor if tensor.dtype is torch.bool else (tensor.long() - 1).abs().to(tensor.dtype)

    varied: Call = tree_map_only(Tensor, other, call)
    return varied


def _are_alike(first: list[Any], second: list[Any]) -> bool:
    def is_alike(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return type(a) is type(b) and (not isinstance(a, int | float | str) or a == b)
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        a, b = a.to_dense(), b.to_dense()
        if torch.equal(a, b):
            return True
        if not (a.is_floating_point() or a.is_complex()):
            return False
        most = _ROUNDING * a.abs().nan_to_num(0, 0, 0).median().item()
        return torch.allclose(a, b, rtol=_ROUNDING, atol=most, equal_nan=True)

    return len(first) == len(second) and all(map(is_alike, first, second))
