"""The sentences and figures that every format of a report shares."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from fxmend.diagnostics.finding import Finding, Source, Status
from fxmend.diagnostics.needs import ANDROID_PACKAGE_QNN, AppNeeds, is_older
from fxmend.diagnostics.report import (
    Assumption,
    CpuOperator,
    Lifted,
    Placement,
    Report,
    StateBuffer,
    Unfit,
    Verification,
)

_WORST_LAYERS = 5
_OUTCOMES = {
    Status.REPAIRED: "repaired",
    Status.MOVED_TO_CPU: "moved to the CPU",
    Status.KEPT_IN_FLOAT: "kept in float",
    Status.NOT_REPAIRED: "not repaired",
    Status.NOT_SEEN: "not seen in the program",
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number_of_bytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if number_of_bytes >= scale:
            return f"{number_of_bytes / scale:.1f} {unit}"
    return f"{number_of_bytes} B"


def decibels(db: float) -> str:
    if math.isfinite(db):
        return f"{db:.1f} dB"
    return "identical" if db > 0 else "no match"


def short_path(file: str) -> Path:
    """`file` as seen from the working folder, if it lies within it."""
    path = Path(file)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def place(source: Source, method: str = "forward") -> str:
    """As in `stereo.py:41, in Upsampler (model.up)`. Empty where nothing is known."""
    owner = source.module_type.rpartition(".")[2]
    if source.function not in ("", "forward"):
        owner = f"{source.function} of {owner}" if owner else source.function
    if source.module:
        owner = f"{owner} (model.{source.module})".strip()
    parts = (
        f"{short_path(source.file)}:{source.line}" if source.line else "",
        f"in {owner}" if owner else "",
        "" if method == "forward" else f"method {method}",
    )
    return ", ".join(filter(None, parts))


def label(finding: Finding) -> str:
    """As in `crash[COL002]`, with what was done about it."""
    name = f"{'' if finding.certain else 'possible '}{finding.effect}[{finding.code}]"
    facts = [_OUTCOMES.get(finding.status, ""), "in the baseline" * bool(finding.known)]
    return f"{name} ({', '.join(filter(None, facts))})" if any(facts) else name


def remarks(finding: Finding) -> list[tuple[str, str]]:
    """What follows a finding's message, as (heading, text)."""
    lines = []
    name = "".join(finding.nodes[:1])
    # The first node of its kind is named after its operator.
    first = ", ".join(filter(None, (name, finding.operator.removeprefix(f"{name}, "))))
    if first:
        lines.append(("node", first))
    if len(finding.nodes) > 1:
        others = ", ".join(finding.nodes[1:4]) + (", ..." if len(finding.nodes) > 4 else "")
        lines.append(("repeats", f"{counted(len(finding.nodes), 'node')} in all ({others})"))
    if not finding.certain:
        doubt = "this may happen: the rule was not checked against this ExecuTorch version"
        lines.append(("note", doubt))
    fix = finding.fix if finding.status in (Status.FOUND, Status.REPAIRED) else None
    if fix is not None:
        cost = "exact" if fix.exact else "approximate: results change a little"
        actor = "`fxmend repair`" if finding.stands else "the rewrite"
        lines.append(("fix", f"{actor} {fix.description} ({cost})"))
    says_more = finding.help and not (fix and fix.description in finding.help)
    if says_more and not (fix and finding.status is Status.REPAIRED):
        lines.append(("help", finding.help))
    return lines


def tally(report: Report) -> str:
    """As in `1 crash, 2 cpu-fallback; 3 repaired`."""
    standing = Counter(str(finding.effect) for finding in report.findings if finding.stands)
    settled = Counter(_OUTCOMES[f.status] for f in report.findings if not f.stands)
    groups = (", ".join(f"{n} {name}" for name, n in c.items()) for c in (standing, settled))
    is_untried = settled and not (report.verification and report.verification.executed)
    known = sum(bool(finding.known) for finding in report.findings)
    parts = (*groups, f"{known} in the baseline" * bool(known))
    return "; ".join(filter(None, parts)) + " (not executed)" * bool(is_untried) or "no findings"


def verdict(report: Report) -> str:
    return "ok" if report.ok else "failed"


def headline(report: Report) -> tuple[str, list[str]]:
    """Whether it is right, and in a line or two the evidence, the delegation and the size."""
    verification, placement = report.verification, report.placement
    if verification and verification.executed:
        worst = [f"{decibels(verification.db)} at worst"] if verification.db is not None else []
        on = [f"on {counted(verification.samples, 'sample')}"] * bool(verification.samples)
        word = "right" if report.ok else "wrong"
        lines = ["; ".join(filter(None, (" ".join((*worst, *on)), verification.how)))]
        if report.command == "diagnose":
            word = "fine as it is" if report.ok else "fails as it is"
            lines = [f"as fxmend lowers it: {lines[0]}"]
    elif verification:
        word, lines = "not verified" if report.ok else "fails", [verification.how]
    elif report.command in ("lower", "verify"):
        word, lines = "no program", [tally(report)]
    else:
        word = "no failure foreseen" if report.ok else "will fail"
        lines = ["by the rules alone; nothing was executed"]
    if placement:
        lines.append(
            delegation(placement)[0] + (f"; {size(report.app.size)}" if report.app else "")
        )
    return word, lines


def target_rows(reports: Sequence[Report]) -> list[tuple[str, ...]]:
    """A table of targets against outcomes, its heading first."""
    rows = [(str(report.target), verdict(report), tally(report)) for report in reports]
    return [("target", "outcome", "findings"), *rows]


def delegation(placement: Placement) -> list[str]:
    """The shares that are delegated, and what the program's file holds."""
    shares = f"{_percent(placement.operator_share)} of operators"
    if placement.multiply_add_share is not None:
        shares += f" and {_percent(placement.multiply_add_share)} of multiply-adds"
    partitions = counted(sum(placement.delegate_calls.values()), "partition")
    # Of a program that was made elsewhere, only the file is known.
    is_surveyed = (
        placement.partitions
        or placement.cpu_operators
        or not any(placement.delegate_calls.values())
    )
    lines = [f"{shares} delegated, in {partitions}" if is_surveyed else partitions]
    if placement.cpu_kernels:
        lines.append(f"CPU kernels in the program: {_times(placement.cpu_kernels)}")
    return lines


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
            _times(Counter(op.op for op in same)),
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


def evidence(verification: Verification) -> list[str]:
    """What the program was held against, and the user's own measures."""
    lines = []
    if verification.samples:
        simulated = verification.samples - verification.executed_samples
        rest = f", of which {simulated:,} only on the simulated graph" if simulated else ""
        lines.append(
            f"against {verification.reference}, on {counted(verification.samples, 'sample')}{rest}"
        )
    lines += [_of_method(f"a call takes {ms:.4g} ms", m) for m, ms in verification.call_ms.items()]
    for metric in verification.metrics:
        name = _of_method(metric.name, metric.method)
        low = "" if metric.score >= metric.floor else " (too low)"
        lines.append(f"{name}: {metric.score:.4g}{low}, with a floor of {metric.floor:g}")
    return lines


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
            _of_method(output.name, output.method),
            decibels(output.db)
            + (" (too low)" if decides and not output.db >= output.required_db else ""),
            decibels(output.required_db) if decides else "",
            "" if output.agreement is None else _percent(output.agreement),
            *(optional(output.quantization_db), optional(output.graph_db)),
            ", ".join(filter(None, (output.where, output.sample * (verification.samples > 1)))),
        )
        for output in verification.outputs
    ]
    filled = [any(column) for column in zip(*rows, strict=True)]
    return [tuple(itertools.compress(row, filled)) for row in (heading, *rows)]


def layer_summary(report: Report) -> str:
    compared = f"{counted(len(report.layers), 'tensor')} compared"
    if first := report.first_departure:
        where = ", ".join(filter(None, (first.node, place(first.source, first.method))))
        return f"{compared}; the first that departs is {where}"
    return f"{compared}; none departs by itself{'' if report.ok else ', so the error builds up'}"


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
    heading: tuple[str, ...] = ("lifted", "to", "gain", "added", "source")
    return [heading] + [
        (
            f"{same[0].tensor} of {same[0].node}"
            + (f" and {len(same) - 1} more" * (len(same) > 1)),
            same[0].precision,
            decibels(sum(each.gain_db for each in same)),
            size(sum(each.added_bytes for each in same)),
            place(same[0].source, same[0].method),
        )
        for same in groups.values()
    ]


def coded_rows(report: Report) -> list[tuple[str, ...]]:
    """A table of the inputs and outputs that are integer codes, its heading first."""
    heading: tuple[str, ...] = ("quantized", "type", "scale", "zero point")
    return [heading] + [
        (_of_method(f"{c.role} {c.index}", c.method), c.dtype, f"{c.scale:.9g}", str(c.zero_point))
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
            _of_method(same[0].name + f" and {len(same) - 1} more" * (len(same) > 1), method),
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
        pinned = (
            f". ExecuTorch's Android package brings {ANDROID_PACKAGE_QNN}, which cannot load it"
        )
        too_old = is_older(ANDROID_PACKAGE_QNN, app.qnn_version)
        rows.append(("QNN", f"{app.qnn_version} or newer{pinned * too_old}"))
    if app.qnn_libraries:
        rows.append(("QNN libraries", ", ".join(Path(path).name for path in app.qnn_libraries)))
    return rows


def signature_rows(app: AppNeeds) -> list[tuple[str, ...]]:
    """A table of the methods, its heading first. Those that only give a constant are left out."""
    heading: tuple[str, ...] = ("method", "inputs", "outputs", "planned memory")
    return [heading] + [
        (each.name, _runs(each.inputs), _runs(each.outputs), size(each.planned_bytes))
        for each in app.methods
        if each.inputs or each.planned_bytes
    ]


def pass_rows(report: Report) -> list[tuple[str, ...]]:
    """A table of the passes that did or found something, its heading first."""

    def unfit(nodes: Sequence[Unfit]) -> str:
        return _times(Counter(node.code for node in nodes)) or "-"

    heading: tuple[str, ...] = ("pass", "checked", "transformed", "got a fallback", "only reported")
    return [heading] + [
        (
            _of_method(record.name, record.method),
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


def _of_method(name: str, method: str) -> str:
    return name if method == "forward" else f"{method}: {name}"


def _runs(items: Sequence[str]) -> str:
    return "; ".join(_times({item: len(list(run))}) for item, run in itertools.groupby(items))


def _times(counts: Mapping[str, int]) -> str:
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in counts.items())


def _percent(share: float) -> str:
    # Rounded down, so that 100% means all.
    return f"{math.floor(share * 1000 + 1e-9) / 10:g}%"
