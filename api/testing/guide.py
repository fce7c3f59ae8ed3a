"""Steer one property test: over all operators first, and then toward what makes its pass act."""

from __future__ import annotations

import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from random import Random

from torch import nn

from fxmend.testing.activity import Activity, IdlePassWarning, Observation
from fxmend.testing.drawing import Advice, Space
from fxmend.testing.operators import TABLE
from fxmend.testing.recipe import DrawnModel

GUIDES: weakref.WeakKeyDictionary[nn.Module, Guide] = weakref.WeakKeyDictionary()
"""The guide of the test that each drawn module belongs to."""

_STEERED_WHILE_NEW, _STEERED_LATER = 0.5, 0.8
"""The share of models that follow a lead, while some operator is yet to be drawn and after."""


class Guide:
    """Advises each draw from what `check_pass` saw on the earlier ones."""

    def __init__(self, random: Random, examples: int) -> None:
        self.random, self.examples = random, examples
        self.drawn: Counter[str] = Counter()
        self.activities: dict[str, Activity] = {}
        self.mentioned: set[str] = set()
        self.idle: dict[str, frozenset[str]] = {}
        """The rules that are yet to fire and the operators yet to change, with what they need."""
        self.makers: defaultdict[str, set[str]] = defaultdict(set)
        """For each ATen operator, the entries of the table whose lines had it."""
        self.leads: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
        """For each label at which the pass acted, the runs of entries that ended there."""
        self.followed: Counter[str] = Counter()

    def advice(self, space: Space) -> Advice:
        """The operators of the next model."""
        random, names = self.random, [operator.name for operator in space.operators]
        is_new = not all(self.drawn[name] for name in names)
        steered = random.random() < (_STEERED_WHILE_NEW if is_new else _STEERED_LATER)
        chain = self._lead(set(names))[-space.most :] if steered else []
        if chain:
            length = len(chain) + random.choice((0, 0, 1, 1, 2))
        else:
            length = space.most if is_new else random.randint(space.least, space.most)
        rank, is_lead = self._rank(chain), bool(chain)
        while len(chain) < min(max(length, space.least), space.most):
            neighbour = self._neighbour(space, chain, usual=is_lead and random.random() < 0.5)
            chain.insert(random.choice((0, len(chain))), neighbour)
        return Advice(tuple(chain), rank, returns_more=random.random() < (0.3 if is_lead else 0.12))

    def observe(self, recipe: DrawnModel, seen: Observation) -> None:
        """Learn from one check, and warn if it is the last and the pass has never acted."""
        places = {line: place for place, line in enumerate(recipe.lines)}
        self.mentioned |= seen.mentioned
        for label, line in seen.nodes:
            if line in places:
                self.makers[label].add(recipe.operators[places[line]])
        for label, line in seen.acted:
            if (place := places.get(line)) is not None:
                self.leads[label].add(recipe.operators[max(0, place - 2) : place + 1])
        activity = self.activities.setdefault(seen.name, Activity(seen.name))
        activity.add(seen)
        self.idle = {label: seen.expected.get(label, frozenset()) for label in activity.idle}
        if activity.models >= self.examples and not activity.changed:
            warnings.warn(
                f"{activity} So this test cannot fail. Draw the operators that the pass looks for,"
                " with quantized=True if it needs q/dq pairs, or check it on a model of your own.",
                IdlePassWarning,
                stacklevel=4,
            )

    def _lead(self, names: set[str]) -> list[str]:
        """Entries on which the pass acted before, a chain of those that it names, or both."""
        random = self.random
        runs = {
            label: fitting
            for label, found in self.leads.items()
            if (fitting := sorted(run for run in found if run[-1] in names))
        }
        named = {m: entries for m in sorted(self.mentioned) if (entries := self._making(m, names))}
        forms = ["run"] * bool(runs) + ["names"] * bool(named) + ["both"] * bool(runs and named)
        form, chain = random.choice(forms or [""]), []
        if form in ("run", "both"):
            run = random.choice(runs[self._least_followed(runs)])
            chain = [name for name in run[-random.choice((1, 2, 2, 3)) :] if name in names]
        if form in ("names", "both"):
            before = random.choices(list(named), k=0 if chain else random.choice((0, 1, 1, 2)))
            idle = {label: ops for label, ops in self.idle.items() if ops & named.keys()}
            lasts = named.keys() & (idle[self._least_followed(idle)] if idle else named)
            last = self._least_followed(lasts if random.random() < 0.5 else named)
            chain += [random.choice(named[label]) for label in (*before, last)]
        return chain

    def _making(self, label: str, names: set[str]) -> list[str]:
        """The entries that make an ATen operator. The one of its own name is the likeliest."""
        others = sorted(self.makers[label] & names - {label})
        return others + [label] * (label in names) * max(1, 3 * len(others))

    def _least_followed(self, labels: Collection[str]) -> str:
        label = min(sorted(labels), key=lambda name: self.followed[name] + self.random.random())
        self.followed[label] += 1
        return label

    def _neighbour(self, space: Space, chain: Sequence[str], usual: bool) -> str:
        """An entry that real graphs often have, or else the one that was drawn least."""
        names = [operator.name for operator in space.operators]
        if usual:
            return self.random.choices(names, [TABLE[name].weight ** 2 for name in names])[0]
        return min(names, key=lambda n: self.drawn[n] + chain.count(n) + self.random.random())

    def _rank(self, chain: Sequence[str]) -> int | None:
        """A rank that the whole chain takes, so that no reshape comes between its operators."""
        shared = [r for r in (1, 2, 2, 3, 3, 4, 4, 4, 5) if all(r in TABLE[n].ranks for n in chain)]
        return self.random.choice(shared) if len(chain) > 1 and shared else None
