"""What a release offered keeps working. Each folder here is one release, and is never edited."""

import json
import runpy
from pathlib import Path

import pytest

import fxmend
from released import surface
from support import code_of

HERE = Path(__file__).parent
RECORDS = [json.loads(path.read_text()) for path in sorted(HERE.glob("*/surface.json"))]
REPORTS = sorted(HERE.glob("*/*.report.json"))


def in_its_release(path):
    return path.relative_to(HERE).as_posix()


def frozen(section):
    items = [item for record in RECORDS for item in record[section].items()]
    return pytest.mark.parametrize(("name", "was"), items, ids=[name for name, _ in items])


def assert_takes_the_same_calls(was, now):
    positional = [p for p in was if p[1].startswith("POSITIONAL")]
    assert [p[0] for p in now[: len(positional)]] == [p[0] for p in positional]
    by_name = {name: (kind, default) for name, kind, default in now}
    for name, kind, default in was:
        now_kind, now_default = by_name.pop(name)
        assert now_kind == kind and default in (None, now_default), name
    required = [n for n, (kind, default) in by_name.items() if not (default or "VAR" in kind)]
    assert required == []


@frozen("names")
def test_a_public_name_keeps_its_arguments_and_members(name, was):
    now = surface.names()[name]
    assert was.get("values", {}).items() <= now.get("values", {}).items()
    assert_takes_the_same_calls(was.get("parameters", []), now.get("parameters", []))
    for member, parameters in was.get("members", {}).items():
        assert member in now["members"]
        if parameters:
            assert_takes_the_same_calls(parameters, now["members"][member])


@frozen("commands")
def test_a_command_keeps_its_flags(name, was):
    now = surface.commands()[name]
    assert {flag: now.get(flag) for flag in was} == was
    assert [flag for flag in now if flag not in was and now[flag]["required"]] == []


def test_each_code_keeps_its_effect():
    for record in RECORDS:
        assert record["codes"].items() <= surface.codes().items()


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("path", REPORTS, ids=in_its_release)
def test_a_stored_report_opens_whole(path):
    stored, report = json.loads(path.read_text()), fxmend.Report.load(path)
    assert holds(json.loads(report.to_json()), stored)
    for format in ("text", "sarif", "html"):
        assert stored["findings"][0]["code"] in report.render(format)


@pytest.mark.parametrize("path", sorted(HERE.glob("baseline-*.json")), ids=lambda path: path.name)
def test_a_stored_baseline_knows_its_findings(path, monkeypatch):
    monkeypatch.chdir(HERE.parents[1])
    model, inputs = runpy.run_path("examples/stereo.py")["upsampler"]()
    report = fxmend.diagnose(model, inputs, "qnn:SM8650:fp16")
    assert [finding.known for finding in report.against(path).findings] == [True]


@pytest.mark.parametrize("script", sorted(HERE.glob("*/manual/*.py")), ids=in_its_release)
def test_a_program_of_a_released_manual_runs(script, tmp_path, monkeypatch):
    root = HERE.parents[1]
    pages = root / "README.md", *root.glob("docs/*.md")
    # test_generated.py runs the present pages, and with them a program that one begins with.
    if not any(code_of(page).startswith(script.read_text()) for page in pages):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("path", sorted(HERE.glob("*/baseline.json")), ids=in_its_release)
def test_a_releases_baseline_knows_its_models_findings(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    (accepted,) = json.loads(path.read_text())["accepted"]
    report = fxmend.diagnose(*runpy.run_path("model.py")["build"](), accepted["target"])
    assert [f.code for f in report.against(path).findings if f.known] == [accepted["code"]]


@pytest.mark.parametrize("path", sorted(HERE.glob("*/recipe.json")), ids=in_its_release)
def test_a_releases_recipe_replays_whole(path):
    stored = json.loads(path.read_text())
    model, inputs = runpy.run_path(str(path.with_name("model.py")))["build"]()
    lowered = fxmend.lower(model, inputs, stored["target"], recipe=path)
    assert lowered.report.ok and lowered.report.verified
    assert holds(lowered.recipe, stored)


def test_there_is_something_to_hold():
    assert RECORDS
    commands = {json.loads(path.read_text())["command"] for path in REPORTS}
    assert commands == {"diagnose", "repair", "lower"}
