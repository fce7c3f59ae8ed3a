"""Reports as one HTML page that needs no network. The page's own files are in `page/`."""

from __future__ import annotations

import dataclasses
import functools
import html
import math
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from fxmend.diagnostics import headline, wording
from fxmend.diagnostics.render import tables
from fxmend.diagnostics.render.outline import outline
from fxmend.diagnostics.report import Report

_PLOT_DB = 80.0
"""The end of the plots' scale. A better result than this is as good as identical."""


def render(reports: Sequence[Report]) -> str:
    return _template().render(reports=reports)


def framed(report: Report) -> str:
    """The page in a sandboxed frame: its styles and scripts cannot touch the notebook around it."""
    return (
        '<iframe sandbox="allow-scripts" title="fxmend report" '
        'style="width: 100%; height: 720px; border: 0" '
        f'srcdoc="{html.escape(render([report]))}"></iframe>'
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(
        wording=wording,
        headline=headline,
        tables=tables,
        asset=_asset,
        drawing=_drawing,
        on_scale=_on_scale,
        positions=_positions,
        plot_db=_PLOT_DB,
    )
    return environment.from_string(_asset("report.html"))


def _asset(name: str) -> str:
    return files(__package__).joinpath(f"page/{name}").read_text(encoding="utf-8")


def _on_scale(db: float) -> float:
    """Where `db` lies on a plot, from 0 to 100."""
    return 0.0 if math.isnan(db) else round(100 * min(max(db / _PLOT_DB, 0), 1), 2)


def _positions(report: Report) -> dict[tuple[str, str], int]:
    return {(node.method, node.name): i for i, node in enumerate(report.graph)}


def _drawing(report: Report) -> dict[str, Any]:
    """What graph.js draws. Nodes and findings refer to each other by index."""
    index = _positions(report)
    findings = defaultdict(list)
    for number, finding in enumerate(report.findings):
        for name in finding.nodes:
            findings[finding.method, name].append(number)
    cpu_operators = report.placement.cpu_operators if report.placement else ()
    reasons = {(operator.method, operator.node): operator.reason for operator in cpu_operators}
    lifted = {(each.method, each.node): each for each in report.lifted}
    layers = {(layer.method, layer.node): layer for layer in report.layers}
    nodes = []
    for node in report.graph:
        key = (node.method, node.name)
        delegate = "" if node.partition is None else f"partition {node.partition}"
        facts = {
            "operator": node.op,
            "shapes": node.shapes,
            "source": wording.place(node.source, node.method),
            "line": node.source.text.strip(),
            "runs on": "the CPU" if node.on_cpu else delegate,
            "reason": reasons.get(key, ""),
            "accuracy": "" if node.db is None else wording.decibels(node.db),
        }
        if node.milliseconds:
            facts["estimated time"] = f"{node.milliseconds:g} ms"
        if lift := lifted.get(key):
            facts["lifted"] = f"its {lift.tensor}, to {lift.precision}"
        if layer := layers.get(key):
            facts["error made here"] = wording.decibels(layer.own_db)
            facts["with what it inherits"] = wording.decibels(layer.db)
        nodes.append(
            {
                "name": node.name,
                "module": node.source.module,
                "inputs": [index[k] for name in node.inputs if (k := (node.method, name)) in index],
                "place": "cpu" if node.on_cpu else node.partition,
                "lifted": key in lifted,
                "findings": findings.get(key, []),
                "facts": [fact for fact in facts.items() if fact[1]],
            }
        )
    return {"nodes": nodes, "outline": dataclasses.asdict(outline(report.graph))}
