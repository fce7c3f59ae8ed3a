"""Reports for a terminal, in the manner of rustc. `Text` holds colour and parses no markup."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.text import Text

from fxmend.diagnostics import headline, wording
from fxmend.diagnostics.finding import Finding
from fxmend.diagnostics.render import tables
from fxmend.diagnostics.report import Placement, Report
from fxmend.diagnostics.wording import inert

_MARGIN, _PARTITIONS, _COSTLY_LINES = "bold blue", 8, 5


def render(reports: Sequence[Report]) -> str:
    return styled(reports).plain + "\n"


def styled(reports: Sequence[Report]) -> Text:
    """The reports in turn; several end in a table of targets against outcomes."""
    blocks: list[list[Text]] = []
    for report in reports:
        if len(reports) > 1:
            blocks.append([Text(f"== {report.target} ==", "bold")])
        blocks += filter(None, _blocks(report))
    if len(reports) > 1:
        blocks.append(_table(tables.target_rows(reports), indent=""))
    return Text("\n\n").join(Text("\n").join(block) for block in blocks)


def _blocks(report: Report) -> Iterator[list[Text]]:
    word, (evidence, *size) = headline.headline(report)
    colour = "bold green" if report.ok else "bold red"
    yield [_headed(word, evidence, colour), *(Text(f"  {line}") for line in size)]
    for finding in report.findings:
        yield list(_finding(finding))
    yield _table(tables.pass_rows(report), indent="")
    if rounding := headline.rounding(report):
        yield [_headed("rounding", ", ".join(rounding))]
    yield _table(tables.lifted_rows(report), indent="")
    yield _table(tables.coded_rows(report), indent="")
    yield _table(tables.state_rows(report), indent="")
    if report.placement is not None:
        yield list(_placement(report.placement))
    if cost := report.cost:
        how = f"measured on {cost.basis}" if cost.measured else f"an estimate {cost.basis}"
        yield [_headed("cost", how), *_table(tables.cost_rows(cost)[: 1 + _COSTLY_LINES])]
    if (verification := report.verification) is not None:
        rows = tables.output_rows(report, verification)
        against = (Text(f"  {inert(line)}") for line in headline.evidence(verification))
        yield [_headed("verification", verification.how), *against, *_table(rows)]
    if report.layers:
        yield [
            _headed("layers", wording.layer_summary(report)),
            *_table(tables.layer_rows(report)),
        ]
    if report.app is not None:
        needs = (
            _headed(f"  {heading}", text, "") for heading, text in tables.need_rows(report.app)
        )
        yield [Text("the app needs", "bold"), *needs, *_table(tables.signature_rows(report.app))]
    yield list(_assumptions(report))
    yield [
        *(
            _headed("not checked", f"{codes}: {why}")
            for codes, why in tables.unchecked_rows(report)
        ),
        *(_headed("from the cache", what) for what in report.cached),
        *(_headed("note", note) for note in report.notes),
    ]
    outcome = f"{report.command} for {report.target}: {wording.tally(report)}"
    yield [_headed(wording.verdict(report), outcome, colour)]


def _finding(finding: Finding) -> Iterator[Text]:
    colour = "red" if finding.effect.is_alarm else "yellow"
    style = f"bold {colour if finding.stands else 'green'}"
    yield _headed(wording.label(finding), finding.message, style)
    source = finding.source
    gutter = " " * len(str(source.line))
    if place := wording.place(source, finding.method):
        yield Text.assemble((f"{gutter}--> ", _MARGIN), inert(place))
    if source.line and source.text:
        yield Text(f"{gutter} |", _MARGIN)
        code = inert(source.text.strip(), f"{gutter} |     ")
        yield Text.assemble((f"{source.line} |     ", _MARGIN), code)
        yield Text(f"{gutter} |", _MARGIN)
    for heading, remark in wording.remarks(finding):
        hanging = " " * len(f"{gutter} = {heading}: ")
        yield Text.assemble(
            (f"{gutter} = ", _MARGIN), (heading, "bold"), ": ", inert(remark, hanging)
        )


def _placement(placement: Placement) -> Iterator[Text]:
    shares, *kernels = wording.delegation(placement)
    yield _headed("placement", shares)
    yield from _table(tables.partition_rows(placement)[: 1 + _PARTITIONS])
    if (more := len(placement.partitions) - _PARTITIONS) > 0:
        yield Text(f"  and {more:,} more, which the JSON and HTML reports list", "dim")
    for operator, place, reason in tables.cpu_rows(placement):
        yield Text.assemble(
            ("  on the CPU", "yellow"), ": ", inert(f"{operator}: {reason}", "    ")
        )
        if place:
            yield Text.assemble(("    --> ", _MARGIN), inert(place))
    yield from (Text(f"  {inert(line)}") for line in kernels)


def _assumptions(report: Report) -> Iterator[Text]:
    for text, place in tables.assumption_rows(report):
        yield _headed("assumes", text, "bold yellow")
        if place:
            yield Text.assemble(("  --> ", _MARGIN), inert(place))


def _headed(heading: str, text: str, style: str = "bold") -> Text:
    return Text.assemble((inert(heading), style), ": ", inert(text, "  "))


def _table(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[Text]:
    """Aligned columns under the first row. A heading alone is no table."""
    if len(rows) < 2:
        return []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return [Text(indent + inert(line), "" if i else "dim") for i, line in enumerate(lines)]
