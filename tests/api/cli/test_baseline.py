"""With a baseline, `diagnose` fails on new findings only."""

import json

import pytest

from fxmend import Report

CHECK = "diagnose nets.py:dilated -t qnn:SM8650"
UNFOLD = "return F.unfold(self.conv(x), 3, dilation=2, padding=2)"


def test_only_a_new_finding_fails(cli, fresh, project):
    assert cli(f"{CHECK} --write-baseline known.json").exit_code == 0
    known = cli(f"{CHECK} --baseline known.json --format sarif")
    (result,) = json.loads(known.stdout)["runs"][0]["results"]
    assert (known.exit_code, result["baselineState"]) == (0, "unchanged")
    assert cli(f"{CHECK} -t qnn:SM8750 --baseline known.json").exit_code == 1

    moved = f"x = F.pad(x, (1, 1, 1, 1), 'replicate')\n        {UNFOLD}"
    (project / "nets.py").write_text((project / "nets.py").read_text().replace(UNFOLD, moved))
    later = fresh(f"{CHECK} --baseline known.json --format json")
    states = {finding.code: finding.known for finding in Report.from_json(later.stdout).findings}
    assert (later.returncode, states) == (1, {"COL002": True, "PAD002": False})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_that_an_editor_saved(cli, project, encoding):
    check = "diagnose nets.py:circular -t qnn:SM8650 --fail-on cpu-fallback"
    report = Report.from_json(cli(f"{check} --format json").stdout)
    report.save_baseline(file := project / "known.json")
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert all(finding.known for finding in report.against(file).findings)
    assert [cli(check + more).exit_code for more in ("", " --baseline known.json")] == [1, 0]


def test_a_bad_baseline_is_refused(refused, project):
    assert "--write-baseline" in refused(f"{CHECK} --baseline known.json")
    (project / "known.json").write_text('{"format_version": 2, "accepted": []}')
    assert "not a baseline" in refused(f"{CHECK} --baseline known.json")
