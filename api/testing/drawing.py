"""Draw a model: a chain of table entries, with branches, from any `Chooser`."""

from __future__ import annotations

import difflib
import itertools
import random
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

import torch

from fxmend.diagnostics import InputError
from fxmend.passes.graph.compat import without_attention_fast_path
from fxmend.testing.builder import Builder
from fxmend.testing.chooser import Chooser
from fxmend.testing.fitting import conditioned, fitted, new_input
from fxmend.testing.memories import BOUNDED, LASTING
from fxmend.testing.operators import TABLE, Operator
from fxmend.testing.recipe import Case, DrawnModel, Kind
from fxmend.testing.script import Variable
from fxmend.testing.stretching import with_dimension

SEEDS = 1000
_RANK_WEIGHTS = {2: 8, 3: 12, 4: 16, 1: 2, 5: 3, 0: 1, 6: 1}
_DEEPEST = 16  # hypothesis gives up on draws that are nested much deeper
_BATCHES = (1, 1, 1, 2, 2, 3)
_CHANNELS = (3, 4, 8, 4, 6, 3, 8, 2, 1)
_SIZES = (4, 5, 6, 8, 7, 3, 9, 6, 8, 12, 2, 1)
_CALLS = {"state": (16, 32, 64), "stream": (1000, 2400, 5000)}
_DYNAMIC_DRAWS = 50


def operator_names() -> list[str]:
    """The names that `operators` arguments take."""
    return sorted(TABLE)


@dataclass(frozen=True)
class Advice:
    """What a model is to be like, if its chooser takes advice."""

    operators: tuple[str, ...] = ()
    rank: int | None = None
    """That of the first input."""
    returns_more: bool | None = None
    """Whether a tensor that a step reads is returned too."""


@dataclass(frozen=True)
class Space:
    """The models that may be drawn. With `corners`, odd ranks and sizes are as likely as any."""

    operators: tuple[Operator, ...]
    least: int
    most: int
    quantized: bool = False
    corners: bool = False
    kinds: tuple[Kind, ...] = ("static",)
    """These take turns from one index to the next."""

    @classmethod
    def of(
        cls,
        names: Iterable[str] | None,
        least: int,
        most: int,
        quantized: bool = False,
        corners: bool = False,
        kinds: Iterable[str] = ("static",),
    ) -> Space:
        chosen = (
            list(TABLE) if names is None else [names] if isinstance(names, str) else list(names)
        )
        for name in chosen:
            if name not in TABLE:
                near = difflib.get_close_matches(str(name), TABLE, n=3)
                hint = f"Did you mean {' or '.join(near)}?" if near else "See operator_names()."
                raise InputError(f"No operator is called {name!r}. {hint}")
        if not chosen:
            raise InputError("The list of operators is empty. Give None for all of them.")
        if not 1 <= least <= most:
            raise InputError(f"Need 1 <= min_operators <= max_operators, not {least} and {most}.")
        asked, known = set(kinds), get_args(Kind)
        if not asked or not asked <= set(known):
            raise InputError(f"The kinds are {', '.join(known)}, not {', '.join(sorted(asked))}.")
        operators = tuple(TABLE[name] for name in chosen)
        return cls(
            operators, least, most, quantized, corners, tuple(filter(asked.__contains__, known))
        )

    def draw(
        self, chooser: Chooser, seed: int, kind: Kind = "static", advice: Advice | None = None
    ) -> DrawnModel:
        """A model whose weights and inputs come from `seed`."""
        with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Attention's fast path gives other strides than export sees, and `view` needs those.
            with without_attention_fast_path():
                builder = Builder(chooser, seed, self.quantized)
                return _Drawing(self, builder, kind, advice or Advice()).recipe(seed)

    def nth(self, seed: int, index: int) -> DrawnModel:
        chooser = Chooser(random.Random(f"{seed}/{index}").randrange)
        if (kind := self.kinds[index % len(self.kinds)]) != "dynamic":
            return self.draw(chooser, chooser.below(SEEDS), kind)
        for _ in range(_DYNAMIC_DRAWS):
            if recipe := with_dimension(self.draw(chooser, chooser.below(SEEDS), kind), chooser):
                return recipe
        raise InputError("No model of these operators takes a dynamic size. Leave that kind out.")


def seeded_models(
    seed: int,
    count: int | None = None,
    operators: Iterable[str] | None = None,
    *,
    min_operators: int = 1,
    max_operators: int = 6,
    quantized: bool = False,
    corners: bool = False,
) -> Iterator[Case]:
    """`(module, inputs)` pairs as `models` draws them, but evenly spread and without hypothesis.

    Each depends on the seed and its place alone. Without a `count` they never end. With
    `corners`, odd ranks and sizes are as likely as in `single_operators`.
    """
    space = Space.of(operators, min_operators, max_operators, quantized, corners)
    return (space.nth(seed, i).build() for i in itertools.islice(itertools.count(), count))


class _Drawing:
    """A step makes the same choices wherever it stands, so a shrinker can delete any step."""

    def __init__(self, space: Space, g: Builder, kind: Kind, advice: Advice) -> None:
        self.space, self.g, self.kind, self.advice = space, g, kind, advice
        self.lines: list[str] = []
        self.used: list[Operator] = []
        self.weights = {operator.name: operator.weight for operator in space.operators}
        self.leading = {
            n: w for n, w in self.weights.items() if n in ("conv2d", "conv1d", "conv3d")
        }
        small = (1, 2) * 2 * space.corners
        self.sizes = [g.pick(*sizes, *small) for sizes in (_BATCHES, _CHANNELS, *[_SIZES] * 4)]
        self.calls = g.pick(*_CALLS[kind]) if kind in _CALLS else 0
        self.remembers = False

    def recipe(self, seed: int) -> DrawnModel:
        g = self.g
        g.nested(self._steps)
        if self.calls and not self.remembers:
            self._remember()
        outputs = list(g.unread)
        taken = {*outputs, *dict(g.inputs)}
        if g.chance(0.12, self.advice.returns_more) and (
            read := [v.code for v in g.values if v.code not in taken]
        ):
            outputs.append(g.pick(*read))
        return DrawnModel(
            seed,
            tuple(g.inputs),
            tuple(g.weights),
            tuple(g.steps),
            tuple(outputs),
            tuple(operator.name for operator in self.used),
            self.space.quantized,
            self.kind,
            self.calls,
            lines=tuple(self.lines),
        )

    def _steps(self) -> None:
        """Each step holds all later ones: a shrinker drops a step by moving an inner part up."""
        while len(self.used) < self.space.most and self._step():
            if len(self.used) < _DEEPEST:
                return self.g.nested(self._steps)

    def _step(self) -> bool:
        g, done = self.g, len(self.used)
        left = self.space.most - done
        # This makes every length as likely as any other.
        if (
            not g.chance(left / (left + 1), done < len(self.advice.operators))
            and done >= self.space.least
        ):
            return False
        x = self._operand()
        operator = self._operator(x)
        rank = self._rank(operator)
        x = new_input(g, operator, rank, self.sizes) if x is None else fitted(g, x, operator, rank)
        written = operator.write(g, x)
        results = [written] if isinstance(written, Variable) else g.let_all(written)
        self.lines.append(g.steps[-1])
        for result in results:
            result = conditioned(g, result)
            if g.quantized:
                self._encode(result)
        self.used.append(operator)
        if self.calls and g.chance(0.1 if self.remembers else 0.5):
            self._remember()
        return True

    def _encode(self, x: Variable) -> None:
        """Mostly one pair, as PT2E leaves it. The other forms come from edits of such a graph."""
        g = self.g
        form = g.pick(*["one"] * 16, "in a row", "in a row", "side by side", "mismatched")
        if form == "side by side":
            g.encoded(x, widen=g.pick(1, 1.25, 2), keep=True)
        x = g.encoded(x, read_as=g.pick(2, 0.5) if form == "mismatched" else 1)
        if form == "in a row":
            g.encoded(x, widen=g.pick(1, 2))

    def _remember(self) -> None:
        g = self.g
        x = next(value for value in reversed(g.values) if value.tensor.dtype is torch.float32)
        memory = g.pick(*(BOUNDED if self.kind == "state" else LASTING))
        g.let(memory(g, g.bounded(x, 8), self.calls))
        self.remembers = True

    def _operand(self) -> Variable | None:
        """Mostly the latest tensor. An earlier one starts a branch."""
        g = self.g
        back = g.pick(*[0] * 17, 1, 2, 3)
        floats = [value for value in reversed(g.values) if value.tensor.dtype is torch.float32]
        return floats[min(back, len(floats) - 1)] if floats else None

    def _operator(self, x: Variable | None) -> Operator:
        """Of three candidates, mostly the first that takes the operand's rank as it is."""
        g = self.g
        advice = next(iter(self.advice.operators[len(self.used) :]), None)
        candidates = [TABLE[g.weighted(self.weights, advice)] for _ in range(3)]
        reshapes = g.chance(0.15)
        # Layout faults need a convolution in front.
        leads, leader = g.chance(0.4, advice=False), TABLE[g.weighted(self.leading or self.weights)]
        if x is None:
            return leader if leads and self.space.most > 1 else candidates[0]
        fitting = (c for c in candidates if reshapes or x.rank in c.ranks)
        return next(fitting, candidates[0])

    def _rank(self, operator: Operator) -> int:
        corners = self.space.corners
        weights = {r: 1 if corners else w for r, w in _RANK_WEIGHTS.items() if r in operator.ranks}
        rank = self.g.weighted(weights, self.advice.rank)
        unbatched = self.g.chance(0.3 if corners else 0.08) and operator.unbatched
        return min(operator.ranks) - 1 if unbatched else rank
