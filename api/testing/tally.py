"""A campaign's totals, and its misses grouped by cause."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from pydantic import BaseModel, Field, computed_field

from fxmend.diagnostics import Effect, Target
from fxmend.diagnostics.files import write_whole
from fxmend.testing.verdict import Check, FuzzVerdict, Miss


class Group(BaseModel):
    """The misses of one cause. `miss` is that of the smallest model, which is the reproducer."""

    miss: Miss
    indices: list[int]
    file: Path
    smallest: FuzzVerdict = Field(exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reproducer(self) -> str:
        """What fxmend's commands take as their MODEL."""
        return f"{self.file}:build"

    def takes(self, miss: Miss) -> bool:
        alike = (miss.check, miss.cause) == (self.miss.check, self.miss.cause)
        return alike and set(self.miss.suspects) <= set(miss.suspects)

    def write_reproducer(self) -> None:
        model = self.smallest
        command = "lower" if self.miss.check.startswith("lower") else "diagnose"
        ending = "-o model.pte" if command == "lower" else "--deep"
        notes = [
            f"{self.miss.check}: {self.miss.detail}",
            f"Model {model.index} of seed {model.seed}. Unmodified ExecuTorch: {model.stock}.",
            f"fxmend {command} {self.file.name}:build -t {model.target} {ending}",
        ]
        heading = "".join(f"# {line}\n" for note in notes for line in note.splitlines())
        write_whole(self.file, f"{heading}\n{model.source}")


class Tally(BaseModel):
    target: str
    seed: int
    models: int
    kinds: dict[str, int]
    stock_failures: int
    foreseen: int
    stock_right: int
    false_alarms: int
    lowered: int
    """The models that `lower` was run on."""
    lower_crashed: int
    lower_wrong: int
    errors: int
    """The models on which fxmend raised before `lower`."""
    fallbacks: int
    """The models that unmodified ExecuTorch gets right, with some operator on the CPU."""
    fallbacks_foreseen: int
    fallbacks_false: int
    recovered_models: int
    recoveries: dict[str, int]
    models_with_cpu_operators: int
    cpu_operators: dict[str, int]
    groups: list[Group]

    @property
    def ok(self) -> bool:
        return not (self.lower_crashed or self.lower_wrong or self.errors)

    def __str__(self) -> str:
        on_stock = self.stock_failures + self.stock_right
        rows = {
            "stock crashes or is wrong": _rate(self.stock_failures, on_stock),
            "  diagnose foresaw it": _rate(self.foreseen, self.stock_failures),
            "stock is right": _rate(self.stock_right, on_stock),
            "  diagnose raised an alarm": _rate(self.false_alarms, self.stock_right),
            "  with a CPU fallback": _rate(self.fallbacks, self.stock_right),
            "    diagnose foresaw it": _rate(self.fallbacks_foreseen, self.fallbacks),
            "  wholly delegated": _rate(
                whole := self.stock_right - self.fallbacks, self.stock_right
            ),
            "    diagnose saw a fallback": _rate(self.fallbacks_false, whole),
        }
        if self.errors:
            rows["fxmend raised before lower"] = _rate(self.errors, self.models)
        if self.lowered:
            searched = _rate(self.recovered_models, self.lowered)
            left = _rate(self.models_with_cpu_operators, self.lowered)
            rows |= {
                "lower crashed": _rate(self.lower_crashed, self.lowered),
                "lower was wrong": _rate(self.lower_wrong, self.lowered),
                "lower had to search": searched + _commonest(self.recoveries),
                "lower left CPU operators": left + _commonest(self.cpu_operators),
            }
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.kinds.items())
        lines = [f"{self.models} models of seed {self.seed} on {self.target}: {kinds}", ""]
        lines += [f"{label:<30}{rate}" for label, rate in rows.items()]
        for group in self.groups:
            miss = group.miss
            suspects = f" [{', '.join(miss.suspects)}]" if miss.suspects else ""
            lines += ["", f"{miss.check} ({len(group.indices)}): {miss.cause}{suspects}"]
            lines += [f"  --> {group.reproducer}"]
        return "\n".join(lines)


def tally(target: Target, seed: int, verdicts: Sequence[FuzzVerdict], folder: Path) -> Tally:
    failing = [verdict for verdict in verdicts if verdict.stock_fails]
    right = [verdict for verdict in verdicts if verdict.stock_is_right]
    falling_back = [verdict for verdict in right if verdict.stock is Effect.CPU_FALLBACK]
    lowered = Counter(verdict.lower for verdict in verdicts)
    return Tally(
        target=str(target),
        seed=seed,
        models=len(verdicts),
        kinds=Counter(verdict.kind for verdict in verdicts),
        stock_failures=len(failing),
        foreseen=sum(bool(verdict.alarms) for verdict in failing),
        stock_right=len(right),
        false_alarms=sum(bool(verdict.alarms) for verdict in right),
        lowered=len(verdicts) - lowered["not-run"],
        lower_crashed=lowered["crashed"],
        lower_wrong=lowered["wrong"],
        errors=sum(miss.check == "error" for verdict in verdicts for miss in verdict.misses),
        fallbacks=len(falling_back),
        fallbacks_foreseen=sum(bool(verdict.fallbacks) for verdict in falling_back),
        fallbacks_false=sum(bool(v.fallbacks) for v in right if v.stock == "right"),
        recovered_models=sum(bool(verdict.recoveries) for verdict in verdicts),
        recoveries=_models_with([verdict.recoveries for verdict in verdicts]),
        models_with_cpu_operators=sum(bool(verdict.cpu_operators) for verdict in verdicts),
        cpu_operators=_models_with([verdict.cpu_operators for verdict in verdicts]),
        groups=_grouped(verdicts, folder),
    )


def _grouped(verdicts: Sequence[FuzzVerdict], folder: Path) -> list[Group]:
    """Fewest suspects first, so that a small model gathers the larger ones that contain it."""
    misses = [(miss, verdict) for verdict in verdicts for miss in verdict.misses]
    misses.sort(key=lambda pair: (len(pair[0].suspects), len(pair[1].forward)))
    groups: list[Group] = []
    files: Counter[str] = Counter()
    for miss, verdict in misses:
        if group := next((group for group in groups if group.takes(miss)), None):
            group.indices = sorted({*group.indices, verdict.index})
            continue
        stem = f"{miss.check}_{verdict.target}_{verdict.seed}_{verdict.index}"
        files[stem] += 1
        name = stem.replace("-", "_").replace(":", "_").lower()
        file = folder / (f"{name}.py" if files[stem] == 1 else f"{name}_{files[stem]}.py")
        groups.append(Group(miss=miss, indices=[verdict.index], file=file, smallest=verdict))
    return sorted(groups, key=lambda g: (get_args(Check).index(g.miss.check), -len(g.indices)))


def _models_with(items: list[tuple[str, ...]]) -> dict[str, int]:
    return dict(Counter(item for own in items for item in dict.fromkeys(own)).most_common())


def _rate(count: int, total: int) -> str:
    return f"{count} of {total}" + (f" ({count / total:.1%})" if total else "")


def _commonest(counts: dict[str, int]) -> str:
    named = [f"{name} ({count})" for name, count in list(counts.items())[:5]]
    return f": {', '.join(named)}" if named else ""
