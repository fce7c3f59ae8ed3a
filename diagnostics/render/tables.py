"""The tables that the formats of a report share, as rows of text."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fxmend.diagnostics.needs import AppNeeds
from fxmend.diagnostics.report import (
    Assumption,
    Cost,
    CpuOperator,
    Lifted,
    Placement,
    Report,
    StateBuffer,
    Unfit,
    Verification,
)
from fxmend.diagnostics.wording import (
    counted,
    decibels,
    of_method,
    percent,
    place,
    size,
    tally,
    times,
    verdict,
)

_WORST_LAYERS = 5
_MOST_NAMES = 6


def target_rows(reports: Sequence[Report]) -> list[tuple[str, ...]]:
    """A table of targets against outcomes, its heading first."""
    rows = [(str(report.target), verdict(report), tally(report)) for report in reports]
    return [("target", "outcome", "findings"), *rows]


def partition_rows(placement: Placement) -> list[tuple[str, ...]]:
    """A table of the partitions, its heading first."""
    heading = ("#", "method", "backend", "operators", "multiply-adds", "in", "out", "permuted")
    return [heading] + [
        (
            *(str(index), part.method, part.backend),
            *(f"{number:,}" for number in (part.operators, part.multiply_adds)),
            *map(size, (part.bytes_in, part.bytes_out, part.bytes_permuted)),
        )
        for index, part in enumerate(placement.partitions)
    ]


def cpu_rows(placement: Placement) -> list[tuple[str, str, str]]:
    """The CPU operators as (operators, place, reason), one row for each line and reason."""
    groups: dict[tuple[object, ...], list[CpuOperator]] = {}
    for op in placement.cpu_operators:
        groups.setdefault((op.source.file, op.source.line, op.method, op.reason), []).append(op)
    return [
        (
            times(Counter(op.op for op in same)),
            place(same[0].source, same[0].method),
            same[0].reason,
        )
        for same in groups.values()
    ]


def assumption_rows(report: Report) -> list[tuple[str, str]]:
    """The assumptions as (text, place), one row for those of one line."""
    groups: dict[tuple[object, ...], list[Assumption]] = {}
    for each in report.assumptions:
        kind = re.sub(r"`.*?`|[-\d.e+]*\d", "", each.text) if each.source.line else each.text
        groups.setdefault((each.source.file, each.source.line, kind, each.method), []).append(each)
    return [
        (
            same[0].text + f" (and {len(same) - 1} more on this line)" * (len(same) > 1),
            place(same[0].source, same[0].method),
        )
        for same in groups.values()
    ]


def output_rows(report: Report, verification: Verification) -> list[tuple[str, ...]]:
    """A table of the outputs, its heading first. Columns that no output fills are left out."""
    is_by_model = verification.reference or not report.target.quantized
    decides = not verification.metrics

    def optional(db: float | None) -> str:
        return "" if db is None else decibels(db)

    heading = (
        *("output", f"program vs {'model' if is_by_model else 'q/dq graph'}", "required"),
        *("same choice", "q/dq graph vs float model", "program vs q/dq graph", "worst in"),
    )
    rows = [
        (
            of_method(output.name, output.method),
            decibels(output.db)
            + (" (too low)" if decides and not output.db >= output.required_db else ""),
            decibels(output.required_db) if decides else "",
            "" if output.agreement is None else percent(output.agreement),
            *(optional(output.quantization_db), optional(output.graph_db)),
            ", ".join(filter(None, (output.where, output.sample * (verification.samples > 1)))),
        )
        for output in verification.outputs
    ]
    filled = [any(column) for column in zip(*rows, strict=True)]
    return [tuple(itertools.compress(row, filled)) for row in (heading, *rows)]


def layer_rows(report: Report) -> list[tuple[str, ...]]:
    """A table of the layers that make the most error, in their order, and of the last."""
    by_error = sorted(report.layers, key=lambda layer: (not layer.departs, layer.own_db))
    shown = {
        *by_error[:_WORST_LAYERS],
        *filter(None, [report.first_departure]),
        *report.layers[-1:],
    }
    heading: tuple[str, ...] = ("tensor", "error made here", "with what it inherits", "source")
    return [heading] + [
        (
            layer.node,
            decibels(layer.own_db) + " (departs)" * layer.departs,
            decibels(layer.db),
            place(layer.source, layer.method),
        )
        for layer in report.layers
        if layer in shown
    ]


def lifted_rows(report: Report) -> list[tuple[str, ...]]:
    """A table of the tensors that got more bits, one row for each line and precision."""
    groups: dict[tuple[object, ...], list[Lifted]] = {}
    for each in report.lifted:
        key = each.source.file, each.source.line or each.node, each.tensor, each.precision
        groups.setdefault((*key, each.method), []).append(each)
    heading: tuple[str, ...] = ("lifted", "to", "gain", "added", "multiply-adds", "source")
    return [heading] + [
        (
            f"{same[0].tensor} of {same[0].node}"
            + (f" and {len(same) - 1} more" * (len(same) > 1)),
            same[0].precision,
            decibels(sum(each.gain_db for each in same)),
            size(sum(each.added_bytes for each in same)),
            f"{sum(each.multiply_adds for each in same):,}",
            place(same[0].source, same[0].method),
        )
        for same in groups.values()
    ]


def cost_rows(cost: Cost) -> list[tuple[str, ...]]:
    """A table of the lines that cost the most, its heading first."""
    heading: tuple[str, ...] = ("estimated", "share", "operators", "source")
    return [heading] + [
        (
            f"{line.milliseconds:,g} ms",
            f"{line.share:.0%}",
            times(line.operators) + (" on the CPU" if line.on_cpu else ""),
            place(line.source, line.method),
        )
        for line in cost.lines
    ]


def coded_rows(report: Report) -> list[tuple[str, ...]]:
    """A table of the inputs and outputs that are integer codes, its heading first."""
    heading: tuple[str, ...] = ("quantized", "type", "scale", "zero point")
    return [heading] + [
        (of_method(f"{c.role} {c.index}", c.method), c.dtype, f"{c.scale:.9g}", str(c.zero_point))
        for c in report.quantized_io
    ]


def state_rows(report: Report) -> list[tuple[str, ...]]:
    """A table of the state, one row for the buffers that a method holds alike."""
    groups: dict[tuple[str, bool, tuple[str, ...]], list[StateBuffer]] = {}
    for each in report.state:
        groups.setdefault((each.method, each.in_delegate, each.shared_with), []).append(each)
    heading: tuple[str, ...] = ("state", "size", "kept", "crosses in a call", "shared with")
    return [heading] + [
        (
            of_method(same[0].name + f" and {len(same) - 1} more" * (len(same) > 1), method),
            size(sum(each.bytes for each in same)),
            "in the delegate" if in_delegate else "on the CPU",
            size(sum(each.bytes_crossing for each in same)),
            ", ".join(others) or "-",
        )
        for (method, in_delegate, others), same in groups.items()
    ]


def need_rows(app: AppNeeds) -> list[tuple[str, str]]:
    """What the app links and ships, as (heading, text)."""
    rows = [("libraries", ", ".join(("executorch", *app.libraries)))]
    rows += [("operators", ",".join(app.operators))] * bool(app.operators)
    if app.qnn_version:
        rows.append(("QNN", f"{app.qnn_version} or newer"))
    if app.qnn_libraries:
        rows.append(("QNN libraries", ", ".join(Path(path).name for path in app.qnn_libraries)))
    if app.external_tensors:
        rows.append(("weights", f"a .ptd file with {counted(app.external_tensors, 'tensor')}"))
    if app.not_for_java:
        rows.append(("not for Java", "; ".join(app.not_for_java)))
    return rows


def signature_rows(app: AppNeeds) -> list[tuple[str, ...]]:
    """A table of the methods, its heading first. Those that only give a constant are left out."""
    heading: tuple[str, ...] = ("method", "inputs", "outputs", "planned memory")
    return [heading] + [
        (
            each.name,
            _values(each.inputs, each.input_names),
            _values(each.outputs, each.output_names),
            size(each.planned_bytes),
        )
        for each in app.methods
        if each.inputs or each.planned_bytes
    ]


def pass_rows(report: Report) -> list[tuple[str, ...]]:
    """A table of the passes that did or found something, its heading first."""

    explained = {finding.code for finding in report.findings}

    def unfit(nodes: Sequence[Unfit]) -> str:
        """A code that no finding explains comes with its first node's reason."""
        reasons = {n.code: f" ({n.reason})" for n in reversed(nodes) if n.code not in explained}
        return times(Counter(node.code + reasons.get(node.code, "") for node in nodes)) or "-"

    heading: tuple[str, ...] = ("pass", "checked", "transformed", "got a fallback", "only reported")
    return [heading] + [
        (
            of_method(record.name, record.method),
            *(f"{record.checked:,}", f"{len(record.transformed):,}"),
            *(unfit(record.fallbacks), unfit(record.reported)),
        )
        for record in report.passes
        if record.transformed or record.fallbacks or record.reported
    ]


def unchecked_rows(report: Report) -> list[tuple[str, str]]:
    """The rules that were not checked, as (codes, the reason they share)."""
    codes: dict[str, list[str]] = {}
    for rule in report.unchecked:
        codes.setdefault(rule.reason, []).append(rule.code)
    return [(", ".join(dict.fromkeys(same)), reason) for reason, same in codes.items()]


def named(description: str, name: str | None) -> str:
    return f"{description}, named {name}" if name else description


def _values(descriptions: Sequence[str], names: Sequence[str | None]) -> str:
    """Like values in a row are counted. Of many, as of caches, the first and last are named."""
    pairs, runs = itertools.zip_longest(descriptions, names[: len(descriptions)]), []
    for description, run in itertools.groupby(pairs, key=lambda pair: pair[0]):
        own = [name for _, name in run]
        known = list(filter(None, own))
        listed = ", ".join(known) if len(known) <= _MOST_NAMES else f"{known[0]} to {known[-1]}"
        runs.append(named(times({description: len(own)}), listed))
    return "; ".join(runs)
