"""Reports as SARIF 2.1.0, which code hosts show on the lines of a pull request."""

from __future__ import annotations

import importlib.metadata
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fxmend.diagnostics import wording
from fxmend.diagnostics.finding import Finding, Source
from fxmend.diagnostics.report import Report

Json = dict[str, Any]


def render(reports: Sequence[Report]) -> str:
    log = {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [_run(report) for report in reports],
    }
    return json.dumps(log, indent=2) + "\n"


def _run(report: Report) -> Json:
    effects = {finding.code: finding.effect for finding in report.findings}
    rules = [
        {
            "id": code,
            "shortDescription": _message(f"{code}: {effect}"),
            "help": _message(f"Run `fxmend explain {code}`."),
        }
        for code, effect in effects.items()
    ]
    unchecked = (f"{codes} not checked: {why}" for codes, why in wording.unchecked_rows(report))
    notices = [{"level": "note", "message": _message(n)} for n in (*unchecked, *report.notes)]
    version = importlib.metadata.version("fxmend")
    return {
        "tool": {"driver": {"name": "fxmend", "version": version, "rules": rules}},
        # Code hosts keep the runs of one tool apart by this category.
        "automationDetails": {"id": f"fxmend/{report.target.name}/"},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notices}],
        "originalUriBaseIds": {"SRCROOT": {"uri": Path.cwd().as_uri().rstrip("/") + "/"}},
        "results": [_result(finding) for finding in report.findings],
        "properties": {"command": report.command, "target": str(report.target)},
    }


def _result(finding: Finding) -> Json:
    level = "error" if finding.effect.is_alarm else "warning"
    remarks = (f"{heading}: {text}" for heading, text in wording.remarks(finding))
    return {
        "ruleId": finding.code,
        "level": level if finding.stands else "note",
        "message": _message("\n".join((f"{wording.label(finding)}: {finding.message}", *remarks))),
        "locations": [_location(finding.source)],
        "occurrenceCount": max(1, len(finding.nodes)),
        "properties": finding.model_dump(
            mode="json", include={"effect", "status", "certain", "method"}
        ),
    }


def _location(source: Source) -> Json:
    path = wording.short_path(source.file)
    artifact = (
        {"uri": path.as_uri()}
        if path.is_absolute()
        else {"uri": quote(path.as_posix()), "uriBaseId": "SRCROOT"}
    )
    physical: Json = {"artifactLocation": artifact}
    if source.line:
        physical["region"] = {"startLine": source.line, "snippet": {"text": source.text}}
    modules = [{"fullyQualifiedName": source.module, "kind": "module"}] if source.module else []
    return {"physicalLocation": physical, "logicalLocations": modules}


def _message(text: str) -> Json:
    # SARIF reads {0} as a placeholder and [a](b) as a link.
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}
