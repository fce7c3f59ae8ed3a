"""The sentences and figures that every format of a report shares."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from fxmend.diagnostics.finding import Finding, Source, Status
from fxmend.diagnostics.report import Placement, Report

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


def delegation(placement: Placement) -> list[str]:
    """The shares that are delegated, and what the program's file holds."""
    shares = f"{percent(placement.operator_share)} of operators"
    if placement.multiply_add_share is not None:
        shares += f" and {percent(placement.multiply_add_share)} of multiply-adds"
    partitions = counted(sum(placement.delegate_calls.values()), "partition")
    # Of a program that was made elsewhere, only the file is known.
    is_surveyed = (
        placement.partitions
        or placement.cpu_operators
        or not any(placement.delegate_calls.values())
    )
    lines = [f"{shares} delegated, in {partitions}" if is_surveyed else partitions]
    if placement.cpu_kernels:
        lines.append(f"CPU kernels in the program: {times(placement.cpu_kernels)}")
    return lines


def layer_summary(report: Report) -> str:
    compared = f"{counted(len(report.layers), 'tensor')} compared"
    if first := report.first_departure:
        where = ", ".join(filter(None, (first.node, place(first.source, first.method))))
        return f"{compared}; the first that departs is {where}"
    return f"{compared}; none departs by itself{'' if report.ok else ', so the error builds up'}"


def of_method(name: str, method: str) -> str:
    return name if method == "forward" else f"{method}: {name}"


def times(counts: Mapping[str, int]) -> str:
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in counts.items())


def percent(share: float) -> str:
    # Rounded down, so that 100% means all.
    return f"{math.floor(share * 1000 + 1e-9) / 10:g}%"


def inert(text: str, hanging: str = "") -> str:
    """`text` with its control characters spelt out, so that it cannot steer a terminal."""
    shown = (c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
    return "".join(shown).replace("\n", "\n" + hanging)
