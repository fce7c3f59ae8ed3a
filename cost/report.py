"""Put an estimate, or a measured time, into a report at the user's lines."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection

from fxmend.cost.estimate import estimate
from fxmend.cost.rates import scaling_of
from fxmend.diagnostics import Effect, Report
from fxmend.diagnostics.report import Cost, CostlyLine, GraphNode
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import origin_of

_LINES = 10


def with_foreseen_cost(report: Report, draft: Draft) -> Report:
    """Add the estimate for the model as it is, with the CPU fallbacks that the rules foresee."""
    fallbacks = (f for f in report.findings if f.effect is Effect.CPU_FALLBACK and f.stands)
    origins = {name for finding in fallbacks for name in finding.nodes}
    return with_cost(report, draft, {n.name for n in draft.operations if origin_of(n) in origins})


def with_cost(
    report: Report,
    draft: Draft,
    on_cpu: Collection[str],
    measured: tuple[float, str] | None = None,
) -> Report:
    """Add the time of a call of `draft`. `measured` is a time and its place, to show instead.

    A GPU's time is not estimated.
    """
    if report.target.backend == "vulkan":
        return report.model_copy(update={"cost": _measured(*measured) if measured else None})
    found, scaling = estimate(draft, report.target, on_cpu), scaling_of(report.target)
    total = measured[0] if measured else found.milliseconds
    by_origin: dict[str, float] = defaultdict(float)
    for node, milliseconds in found.by_node.items():
        by_origin[origin_of(node)] += milliseconds * total / (found.milliseconds or 1)
    graph = tuple(
        node.model_copy(update={"milliseconds": _rounded(by_origin[node.name])})
        for node in report.graph
    )
    cost = _measured(*measured) if measured else _estimated(total, scaling.spread, scaling.basis)
    lines = _costliest(graph, total, set(map(origin_of, found.on_cpu)))
    cost = cost.model_copy(update={"lines": lines, "crossings": found.crossings})
    return report.model_copy(update={"graph": graph, "cost": cost})


def _measured(milliseconds: float, where: str) -> Cost:
    time = _rounded(milliseconds)
    return Cost(milliseconds=time, low=time, high=time, measured=True, basis=where)


def _estimated(milliseconds: float, spread: float, basis: str) -> Cost:
    low, high = _rounded(milliseconds / spread, 2), _rounded(milliseconds * spread, 2)
    return Cost(milliseconds=_rounded(milliseconds), low=low, high=high, basis=basis)


def _costliest(
    graph: tuple[GraphNode, ...], total: float, on_cpu: set[str]
) -> tuple[CostlyLine, ...]:
    groups: dict[tuple[object, ...], list[GraphNode]] = defaultdict(list)
    for node in (node for node in graph if node.milliseconds):
        groups[node.source.file, node.source.line or node.name, node.name in on_cpu].append(node)
    lines = []
    for (*_, is_on_cpu), nodes in groups.items():
        time = sum(node.milliseconds or 0 for node in nodes)
        lines.append(
            CostlyLine(
                source=max(nodes, key=lambda node: node.milliseconds or 0).source,
                operators=Counter(node.op for node in nodes),
                milliseconds=_rounded(time),
                share=round(time / total, 3),
                on_cpu=bool(is_on_cpu),
            )
        )
    return tuple(sorted(lines, key=lambda line: -line.milliseconds)[:_LINES])


def _rounded(milliseconds: float, digits: int = 3) -> float:
    return float(f"{milliseconds:.{digits}g}")
