"""Shrink a model that fails on unmodified ExecuTorch to a few operators that fail alike."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from fxmend.diagnostics import FxmendError, InputError, Target
from fxmend.diagnostics.files import write_whole
from fxmend.lowering.recovery.clock import Clock, GaveUp
from fxmend.lowering.recovery.cut import Cutter, is_unit
from fxmend.lowering.recovery.locate import near_suspect, shrink
from fxmend.lowering.scenarios.samples import Sample
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.checking.engine import Engine
from fxmend.passes.checking.rule import Rule
from fxmend.passes.graph.capture import Model
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.functional import IN_PLACE_TARGET, as_given, open_draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.ops import aten, op_name
from fxmend.passes.graph.qdq import operand_of
from fxmend.passes.graph.source import source_of
from fxmend.troubleshooting.script import Expression, made_up, script_of, spelt_out
from fxmend.troubleshooting.stock import lower_with_stock


@dataclass(frozen=True)
class Reproducer:
    """A stand-alone script that fails as the model did."""

    script: str = dataclasses.field(repr=False)
    summary: str
    operators: tuple[str, ...]
    holds_user_data: bool

    def save(self, path: str | os.PathLike[str]) -> None:
        write_whole(path, self.script)


def reduce_model(
    model: Model,
    target: Target,
    rules: Sequence[Rule],
    budget: float,
    progress: Callable[[str], None] | None,
) -> Reproducer:
    if model.inputs is None:
        raise InputError("Reducing a model needs example inputs, and there are none.")
    draft, clock = open_draft(model), Clock(budget, progress)
    Engine(rules, target).repair(draft)
    for node in draft.operations:
        Mark.NODE.set(node, node.name)
    clock.say("lowering with unmodified ExecuTorch")
    failure = _failure_of(draft, target)
    if failure is None:
        raise FxmendError(f"The model lowers for {target.name} and matches: nothing to reduce.")
    best, failure = _smallest(draft, failure, target, clock)
    expressions, holds = _without_user_data(best, failure, target)
    units = [node for node in best.operations if is_unit(node)]
    operators = tuple(map(op_name, units))
    places = ", ".join(dict.fromkeys(str(source_of(n)) for n in units[:8] if source_of(n).line))
    data = (
        f"It holds the model's own {holds}, which the fault needs."
        if holds
        else ("It holds none of the model's weights or inputs.")
    )
    shown = f"{len(units)} operators ({', '.join(operators[:8])})"
    summary = f"Reduced to {shown} from {places or 'the model'}: {failure}. {data}"
    return Reproducer(
        script_of(best, expressions, target, failure, data), summary, operators, bool(holds)
    )


def _failure_of(draft: Draft, target: Target) -> Failure | None:
    try:
        lower_with_stock(draft, target)
    except Failure as failure:
        return failure
    return None


def _smallest(
    draft: Draft, failure: Failure, target: Target, clock: Clock
) -> tuple[Draft, Failure]:
    """The smallest piece that was seen to fail, even where the budget ends the search."""
    units = [node for node in draft.operations if is_unit(node)]
    cutter = Cutter(draft, [Sample(draft.model.inputs or ())])
    whole = draft.finish() if draft.changed else as_given(draft)
    best = len(units) + 1, Draft(dataclasses.replace(draft.model, program=whole)), failure

    def probe(some: Sequence[Node]) -> Failure | None:
        nonlocal best
        clock.start_probe(f"{len(some)} of {len(units)} operators", failure)
        if (piece := cutter.cut(some)) is None:
            return None
        written = _in_place_again(piece[0])
        found = _failure_of(open_draft(written.model), target)
        if found and found.is_like(failure) and len(some) < best[0]:
            best = len(some), written, found
        return found if found and found.is_like(failure) else None

    with contextlib.suppress(GaveUp), clock.running("the reduction"):
        suspects = (unit for unit in units if unit.name in failure.suspects)
        if not any(near_suspect(suspect, units, probe) for suspect in suspects):
            shrink(units, failure, probe)
    return best[1:]


def _in_place_again(piece: Draft) -> Draft:
    """Some faults lie in the in-place spelling, which the draft has given up."""
    for node in piece.operations:
        if in_place := node.meta.pop(IN_PLACE_TARGET, None):
            with piece.graph.inserting_before(node):
                node.update_arg(0, piece.add(node, aten.clone.default, operand_of(node)))
            node.target = in_place
    return Draft(dataclasses.replace(piece.model, program=piece.finish()))


def _without_user_data(
    draft: Draft, failure: Failure, target: Target
) -> tuple[dict[Node, Expression], str]:
    """How the script makes each tensor, and what of the user's it has to spell out."""
    inputs = dict(zip(draft.inputs, draft.model.inputs or (), strict=True))
    for holds, secret in (
        ("", {**draft.stored, **inputs}),
        ("inputs", draft.stored),
        ("weights", inputs),
    ):
        expressions = {
            node: made_up(node, value, seed) if node in secret else spelt_out(value)
            for seed, (node, value) in enumerate({**draft.stored, **inputs}.items())
        }
        fork = draft.fork()
        by_name = {node.name: expression.value for node, expression in expressions.items()}
        for node, value in fork.stored.items():
            is_parameter = isinstance(value, torch.nn.Parameter)
            fork.stored[node] = (
                torch.nn.Parameter(by_name[node.name], False)
                if is_parameter
                else by_name[node.name]
            )
        model = Model(fork.finish(), tuple(by_name[node.name] for node in inputs))
        with contextlib.suppress(IndexError, RuntimeError):  # the made-up values are no valid input
            if (found := _failure_of(open_draft(model), target)) and found.is_like(failure):
                return expressions, holds
    return {
        node: spelt_out(value) for node, value in {**draft.stored, **inputs}.items()
    }, "weights and inputs"
