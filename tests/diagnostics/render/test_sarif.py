import json
from pathlib import Path

import jsonschema
import pytest

from fxmend.diagnostics import Source
from fxmend.diagnostics.report import render

SCHEMA = json.loads((Path(__file__).parent / "data/sarif-2.1.0-rtm.5.json").read_bytes())


def valid_runs(*reports):
    log = json.loads(render(reports, "sarif"))
    jsonschema.validate(log, SCHEMA)
    return log["runs"]


def result_with(report, **changes):
    findings = (report.findings[0].model_copy(update=changes),)
    return valid_runs(report.model_copy(update={"findings": findings}))[0]["results"][0]


def test_each_target_is_a_run_with_its_findings_on_their_lines(diagnosed, lowered):
    first, second = valid_runs(diagnosed, lowered)
    assert first["automationDetails"] != second["automationDetails"]
    assert [(r["ruleId"], r["level"]) for r in first["results"] + second["results"]] == [
        ("COL002", "error"),
        ("COL002", "note"),
        ("CPU001", "warning"),
    ]
    location = first["results"][0]["locations"][0]["physicalLocation"]
    assert location["artifactLocation"] == {"uri": "stereo.py", "uriBaseId": "SRCROOT"}
    assert location["region"]["startLine"] == 41
    assert "NUM001, NUM002 not checked" in json.dumps(second["invocations"])


def test_a_clean_report_has_no_results(diagnosed):
    assert valid_runs(diagnosed.model_copy(update={"findings": ()}))[0]["results"] == []


@pytest.mark.parametrize(
    ("source", "uri"),
    [
        (Source(), "%3Cunknown%3E"),
        (Source(file="my nets/é.py", line=1), "my%20nets/%C3%A9.py"),
        (Source(file="/else where/net.py", line=1), "file:///else%20where/net.py"),
    ],
)
def test_paths_become_uris(diagnosed, source, uri):
    location = result_with(diagnosed, source=source)["locations"][0]["physicalLocation"]
    assert location["artifactLocation"]["uri"] == uri


def test_a_message_holds_no_placeholder_or_link(diagnosed):
    result = result_with(diagnosed, message="layers[0](x) of {0}")
    assert "layers[0] (x) of {{0}}" in result["message"]["text"]


def test_what_github_requires_is_there(lowered):
    library = Source(file=str(Path.cwd() / ".venv/lib/site-packages/timm/x.py"), line=9, text="y")
    more = [lowered.findings[0].model_copy(update={"source": s}) for s in (Source(), library)]
    report = lowered.model_copy(
        update={"findings": (*lowered.findings, *more), "model_file": "e.py"}
    )
    (run,) = valid_runs(report)
    assert run["automationDetails"]["id"] == "fxmend/qnn:QCM6490:8a8w/"
    for rule in run["tool"]["driver"]["rules"]:
        assert all(rule[key]["text"] for key in ("shortDescription", "fullDescription", "help"))
    places = [result["locations"][0]["physicalLocation"] for result in run["results"]]
    assert [place["artifactLocation"]["uri"] for place in places] == ["stereo.py"] * 2 + [
        "e.py"
    ] * 2
    assert all(
        {"startLine", "startColumn", "endLine", "endColumn"} <= p["region"].keys() for p in places
    )
    assert len({str(result["partialFingerprints"]) for result in run["results"]}) == 4


def test_a_fingerprint_outlasts_a_move_of_its_line(diagnosed, crash):
    def fingerprint(**changes):
        source = crash.source.model_copy(update=changes)
        return result_with(diagnosed, source=source, nodes=("other",))["partialFingerprints"]

    assert fingerprint() == fingerprint(line=90, module="down") != fingerprint(text="x = y")
