"""Hold a pass to the invariants, on one model."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxmend.diagnostics import InputError, Report, Status, Target
from fxmend.diagnostics.errors import summarize
from fxmend.layout import LayoutTransform
from fxmend.layout.plan import LayoutPlan
from fxmend.passes import FoldQDQ
from fxmend.passes.checking.pipeline import Pass
from fxmend.passes.checking.rule import Rule
from fxmend.passes.graph.capture import capture
from fxmend.passes.graph.functional import open_draft
from fxmend.passes.graph.isolation import undisturbed
from fxmend.passes.graph.qdq import is_qdq
from fxmend.runtime.compare import sqnr
from fxmend.testing.activity import Observation, Site, record
from fxmend.testing.agreement import Leeway, disagreement, run
from fxmend.testing.guide import GUIDES
from fxmend.testing.invariants import SourceLines, false_metadata, invalid
from fxmend.testing.observing import Snapshot, observation, reported_sites, site_of
from fxmend.testing.plans import folding_fault, layout_fault
from fxmend.testing.recipe import failure_on

_TARGETS = (
    "qnn:SM8650:fp16",
    "qnn:SM8650:8a8w",
    "qnn:SM8650:16a8w",
    "xnnpack",
    "xnnpack:int8",
    "vulkan",
    "portable",
)
# The rewrite mechanism's reasons for refusing a faulty fix, and the summary of an exception.
# Any other reason is the pass's own, and declining is its right.
_FAULTY = re.compile(
    r"(The fix was not applied|left the node as it was): "
    r"(it (computes something else|gives .* in place of|cannot be traced|failed \(|writes in place)"
    r"|\w*(Error|Exception)\b)"
)


class _Broken(Exception):
    """An invariant does not hold."""


def check_pass(
    a_pass: Pass | Rule | Callable[[GraphModule], Any],
    module: nn.Module,
    inputs: Sequence[Any],
    *,
    target: str | Target | None = None,
    tolerance: float | None = None,
) -> Report | None:
    """Raise `AssertionError` unless the pass keeps the model's outputs, metadata and source lines.

    A plain callable gets `torch.export.export(module, inputs).module()` of a copy of the module:
    ATen operators, with `meta["val"]` on each node and weights as attributes. It may change that in
    place, or return a `GraphModule` or a `PassResult`. The plans of `LayoutTransform` and
    `FoldQDQ` are executed too.

    Where the pass acts steers the next draws of `models()`. If it has acted on none when a test's
    last example is checked, an `IdlePassWarning` says so.

    Args:
        target: What a `Pass` or `Rule` is run for. By default, one that its rules' scopes cover.
        tolerance: The least signal-to-noise ratio of each output, in dB. By default 80, or 25
            for a `Pass` or `Rule` on a q/dq graph, where a fix's new tensors are quantized too.

    Returns:
        The report of a `Pass` or `Rule`, which tells whether it found anything to do.
    """
    __tracebackhide__ = True
    if isinstance(a_pass, type) or not (isinstance(a_pass, Rule) or callable(a_pass)):
        raise InputError(f"{a_pass!r} is not an instance of Pass or Rule, nor a function.")
    inputs = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    named = a_pass.func if isinstance(a_pass, functools.partial) else a_pass
    name = getattr(named, "__name__", type(named).__name__)
    if isinstance(a_pass, Rule):
        a_pass = Pass(preconditions=(a_pass,))
    with undisturbed():
        program = capture(copy.deepcopy(module), inputs).program
        lines, report = SourceLines(program.graph), None
        requantizes = isinstance(a_pass, Pass) and any(map(is_qdq, program.graph.nodes))
        least_db, nudge = (25.0, 0.02) if requantizes else (80.0, 1e-6)
        leeway = Leeway(least_db if tolerance is None else tolerance, nudge)
        try:
            if isinstance(a_pass, Pass):
                result, report = _run_fxmend_pass(a_pass, program, _target_for(a_pass, target))
                acted = reported_sites(report, program.graph) + _plan(a_pass, program, inputs)
            else:
                result, acted = _run_plain_pass(a_pass, program)
            _require(invalid(result))
            _compare(result, module, inputs, leeway)
            _require(false_metadata(result, inputs) or lines.lost_in(result.graph))
        except _Broken as broken:
            raise failure_on(module, f"{name}: {broken}") from broken.__cause__
    _tell(observation(name, a_pass, program.graph, acted), module)
    return report


def _tell(seen: Observation, module: nn.Module) -> None:
    record(seen)
    if guide := GUIDES.get(module):
        guide.observe(type(module).recipe, seen)  # type: ignore[attr-defined]


def _plan(a_pass: Pass, program: ExportedProgram, inputs: Sequence[Any]) -> list[Site]:
    """Check the plan of a pass that makes one, and return the nodes that it changes."""
    if not isinstance(a_pass, LayoutTransform | FoldQDQ):
        return []
    functional = open_draft(capture(program)).finish()
    try:
        plan = a_pass.plan(functional)
    except Exception as error:
        raise _Broken(f"its plan raised {summarize(error)}") from error
    if isinstance(plan, LayoutPlan):
        _require(layout_fault(plan, functional, inputs))
        changed = set(plan.channels_last)
    else:
        _require(folding_fault(plan, functional, inputs))
        changed = {*plan.encodings, *plan.requantizations}
    return [site_of(node) for node in functional.graph.nodes if node.name in changed]


def _require(fault: str | None) -> None:
    if fault:
        raise _Broken(fault)


def _target_for(a_pass: Pass, given: str | Target | None) -> Target:
    def covered(target: Target) -> int:
        return sum(rule.scope.covers(target) for rule in a_pass.preconditions)

    target = max(map(Target.parse, [given] if given else _TARGETS), key=covered)
    if a_pass.preconditions and not covered(target):
        raise InputError(f"No rule's scope covers {target}, so nothing would be checked.")
    return target


def _run_plain_pass(
    a_pass: Callable[[GraphModule], Any], program: ExportedProgram
) -> tuple[GraphModule, list[Site]]:
    given = program.module(check_guards=False)
    before = Snapshot(given)
    try:
        returned = a_pass(given)
    except Exception as error:
        raise _Broken(f"it raised {summarize(error)}") from error
    result = given if returned is None else getattr(returned, "graph_module", returned)
    if not isinstance(result, GraphModule):
        raise _Broken(f"it returned a {type(result).__name__}, not a GraphModule or a PassResult")
    return result, before.changed_in(result)


def _run_fxmend_pass(
    a_pass: Pass, program: ExportedProgram, target: Target
) -> tuple[GraphModule, Report]:
    graph, weights = str(program.graph), copy.deepcopy(_weights(program))
    try:
        repaired = a_pass(program, target)
        repaired.program.validate()
    except Exception as error:
        raise _Broken(f"it raised {summarize(error)}") from error
    if str(program.graph) != graph:
        raise _Broken("it changed the graph of the program that it was given")
    for name, weight in _weights(program).items():
        if not torch.allclose(weight, weights[name], rtol=0, atol=0, equal_nan=True):
            raise _Broken(f"it changed {name} in the user's module")
    _require(_hidden_fault(a_pass, repaired.report))
    return repaired.program.module(check_guards=False), repaired.report


def _weights(program: ExportedProgram) -> dict[str, Tensor]:
    held = {**program.state_dict, **program.constants}
    return {name: value.detach() for name, value in held.items() if isinstance(value, Tensor)}


def _hidden_fault(a_pass: Pass, report: Report) -> str | None:
    """fxmend shields users from a faulty rule, and leaves the graph right. Its author must know."""
    for unchecked in report.unchecked:
        if unchecked.reason.startswith("its check failed"):
            return f"{unchecked.code}: {unchecked.reason}"
    fixable = {rule.code for rule in a_pass.preconditions if rule.has_fix}
    for finding in report.findings:
        place = f"{finding.code} at `{finding.source.text.strip()}`"
        for text in (finding.help, finding.message):
            if _FAULTY.search(text):
                return f"{place}: {text.partition('. ')[0]}"
        declined = finding.help.startswith("The fix was not applied")
        if finding.status is Status.NOT_REPAIRED and finding.code in fixable and not declined:
            return f"{place}: what the fix makes still breaks the rule"
    return None


def _compare(result: GraphModule, module: nn.Module, inputs: Sequence[Any], leeway: Leeway) -> None:
    try:
        outputs, written = run(result, inputs)
    except Exception as error:
        raise _Broken(f"the graph does not run ({summarize(error)})") from error
    _require(disagreement(module, inputs, outputs, leeway))
    _, wanted = run(copy.deepcopy(module), inputs)
    for place, (want, got) in enumerate(zip(wanted, written, strict=True)):
        if sqnr(want, got) < leeway.least_db:
            raise _Broken(f"a run leaves other values in input {place} than the model does")
