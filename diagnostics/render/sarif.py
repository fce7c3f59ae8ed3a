"""Reports as SARIF 2.1.0, which code hosts show on the lines of a pull request."""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import linecache
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fxmend.diagnostics import wording
from fxmend.diagnostics.baseline import Entry
from fxmend.diagnostics.finding import Finding, Source
from fxmend.diagnostics.render import tables
from fxmend.diagnostics.report import Report

Json = dict[str, Any]
# GitHub takes 1,024 characters of a description, and escaping may double some.
_SHORT, _FULL = 200, 900


def render(reports: Sequence[Report]) -> str:
    log = {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [_run(report) for report in reports],
    }
    return json.dumps(log, indent=2) + "\n"


def _run(report: Report) -> Json:
    first = {finding.code: finding for finding in reversed(report.findings)}
    rules = [_rule(first[code]) for code in sorted(first)]
    unchecked = (f"{codes} not checked: {why}" for codes, why in tables.unchecked_rows(report))
    notices = [{"level": "note", "message": _message(n)} for n in (*unchecked, *report.notes)]
    version = importlib.metadata.version("fxmend")
    return {
        "tool": {"driver": {"name": "fxmend", "version": version, "rules": rules}},
        # Code hosts keep the runs of one tool apart by this category.
        "automationDetails": {"id": f"fxmend/{report.target.name}/"},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notices}],
        "originalUriBaseIds": {"SRCROOT": {"uri": Path.cwd().as_uri().rstrip("/") + "/"}},
        "results": list(_results(report)),
        "properties": {"command": report.command, "target": str(report.target)},
    }


def _rule(finding: Finding) -> Json:
    about = finding.about or finding.message
    return {
        "id": finding.code,
        "shortDescription": _message(textwrap.shorten(about.partition(". ")[0], _SHORT)),
        "fullDescription": _message(textwrap.shorten(about, _FULL)),
        "help": _message(f"{about}\n\nRun `fxmend explain {finding.code}` for the way out."),
        "defaultConfiguration": {"level": "error" if finding.effect.is_alarm else "warning"},
    }


def _results(report: Report) -> Iterator[Json]:
    seen: Counter[Entry] = Counter()
    home = _home(report)
    for finding in report.findings:
        seen[entry := Entry.of(finding, report)] += 1
        digest = hashlib.sha256(entry.model_dump_json().encode()).hexdigest()[:16]
        source = finding.source
        shown = source if _is_in_project(source) else home or source
        level = "error" if finding.effect.is_alarm else "warning"
        lines = [f"{wording.label(finding)}: {finding.message}"]
        lines += [wording.place(source)] * (shown is not source and bool(source.line))
        lines += [f"{heading}: {text}" for heading, text in wording.remarks(finding)]
        state = {True: "unchanged", False: "new"}.get(finding.known)  # type: ignore[arg-type]
        yield {
            "ruleId": finding.code,
            "level": level if finding.stands else "note",
            "message": _message("\n".join(lines)),
            "locations": [_location(shown, source.module)],
            "partialFingerprints": {"primaryLocationLineHash": f"{digest}:{seen[entry]}"},
            "occurrenceCount": max(1, len(finding.nodes)),
            "properties": finding.model_dump(
                mode="json", include={"effect", "status", "certain", "method"}
            ),
            **({"baselineState": state} if state else {}),
        }


def _is_in_project(source: Source) -> bool:
    path = wording.short_path(source.file)
    return bool(source.line) and not path.is_absolute() and "site-packages" not in path.parts


def _home(report: Report) -> Source | None:
    """Where to show a finding that has no line in the project, since a code host drops those."""
    if report.model_file and _is_in_project(named := Source(file=report.model_file, line=1)):
        return named
    return next((node.source for node in report.graph if _is_in_project(node.source)), None)


def _location(source: Source, module: str) -> Json:
    path, line = wording.short_path(source.file), source.line or 1
    artifact = (
        {"uri": path.as_uri()}
        if path.is_absolute()
        else {"uri": quote(path.as_posix()), "uriBaseId": "SRCROOT"}
    )
    width = len(linecache.getline(source.file, line).rstrip() or source.text) if source.text else 0
    region: Json = {"startLine": line, "startColumn": 1, "endLine": line, "endColumn": width + 1}
    region |= {"snippet": {"text": source.text}} if source.text else {}
    modules = [{"fullyQualifiedName": module, "kind": "module"}] if module else []
    physical = {"artifactLocation": artifact, "region": region}
    return {"physicalLocation": physical, "logicalLocations": modules}


def _message(text: str) -> Json:
    # SARIF reads {0} as a placeholder and [a](b) as a link.
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}
