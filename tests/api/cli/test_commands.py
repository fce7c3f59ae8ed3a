"""Each command, on the real library and the real ExecuTorch."""

import json
import runpy
from pathlib import Path

import numpy as np
import torch

from fxmend import Report

QNN = "-t qnn:SM8650:fp16"


def dilated():
    return runpy.run_path("nets.py")["dilated"]()


def test_diagnose_shows_the_users_line_and_fails(cli):
    result = cli(f"diagnose nets.py:dilated {QNN}")
    assert (result.exit_code, result.stderr) == (1, "")
    assert "--> nets.py:12" in result.stdout
    assert "F.unfold(self.conv(x), 3, dilation=2, padding=2)" in result.stdout


def test_several_targets_give_a_table(cli):
    result = cli("diagnose nets.py:dilated -t QNN:sm8650 -t xnnpack -o reports.json")
    assert result.exit_code == 1
    assert [row.split()[1] for row in result.stdout.splitlines()[-2:]] == ["failed", "ok"]
    reports = json.loads(Path("reports.json").read_text())
    assert [report["target"]["backend"] for report in reports] == ["qnn", "xnnpack"]


def test_the_format_comes_from_the_flag_else_the_suffix(cli):
    cli(f"diagnose nets.py:dilated {QNN} -o report.html")
    assert Path("report.html").read_text().lstrip().startswith("<!doctype html>")
    cli(f"diagnose nets.py:dilated {QNN} -o report.json --format sarif")
    assert json.loads(Path("report.json").read_text())["runs"][0]["results"][0]["level"] == "error"


def test_flags_replace_the_projects_settings(cli, project, monkeypatch):
    Path("pyproject.toml").write_text('[tool.fxmend]\nignore = ["COL"]')
    Path("inner").mkdir()
    monkeypatch.chdir("inner")
    diagnose = f"diagnose ../nets.py:dilated {QNN}"
    assert cli(diagnose).exit_code == 0
    assert cli(f"{diagnose} --ignore ''").exit_code == 1
    assert cli(f"{diagnose} --ignore '' --select ''").exit_code == 0
    assert cli(f"{diagnose} --ignore '' --select COL").exit_code == 1


def test_repair_writes_a_program_that_is_equal_and_passes(cli):
    result = cli(f"repair nets.py:dilated {QNN} -o 'ré paré.pt2' --format json")
    assert result.exit_code == 0
    assert Report.from_json(result.stdout).findings[0].status == "repaired"
    model, inputs = dilated()
    torch.testing.assert_close(torch.export.load("ré paré.pt2").module()(*inputs), model(*inputs))
    assert cli(f"diagnose 'ré paré.pt2' {QNN}").exit_code == 0


def test_lower_then_run(cli, refused):
    result = cli(f"lower nets.py:dilated {QNN} -o m.pte --report report.json")
    assert (result.exit_code, result.stderr) == (0, "wrote: report.json\nwrote: m.pte\n")
    assert "100% of operators" in result.stdout
    assert Report.load("report.json").verification.executed

    model, (x,) = dilated()
    np.save("x.npy", x)
    result = cli("run m.pte --inputs x.npy -o y.npz")
    assert result.stdout.startswith("output 0: float32[1, 36, 60], min ")
    np.testing.assert_allclose(np.load("y.npz")["arr_0"], model(x).detach(), atol=0.02)

    np.save("short.npy", x[:, :, :2])
    assert "[1, 3, 6, 10]" in refused("run m.pte --inputs short.npy")
    np.save("wide.npy", x.long())
    assert "is int64[1, 3, 6, 10]" in refused("run m.pte --inputs wide.npy")
    assert "takes 1 input, not 0" in refused("run m.pte")
    assert "Choose from forward" in refused("run m.pte --method decode")


def test_lower_calibrates_on_a_file_and_reports_both_losses(cli):
    np.save("samples.npy", torch.randn(8, 3, 6, 10))
    result = cli("lower nets.py:dilated -t qnn:SM8650:8a8w -o m.pte --calibration samples.npy -v")
    assert result.exit_code == 0, result.output
    assert "q/dq graph vs float model" in result.stdout
    assert len(result.stderr.splitlines()) > 1, "-v shows the backend's log"


def test_a_program_without_example_inputs_needs_some_to_be_verified(cli):
    model, inputs = dilated()
    program = torch.export.export(model, inputs)
    program.example_inputs = None
    torch.export.save(program, "m.pt2")
    torch.save(inputs, "x.pt")
    assert cli(f"diagnose m.pt2 {QNN}").exit_code == 1
    result = cli("lower m.pt2 -t xnnpack -o m.pte --inputs x.pt --format json")
    assert Report.from_json(result.stdout).verification.executed


def test_fail_on_demands_a_verified_program(cli):
    lower = "lower nets.py:circular -t portable -o m.pte --fail-on unverified"
    assert cli(lower).exit_code == 0
    result = cli(f"{lower} --no-verify")
    assert result.exit_code == 1 and "unverified" in result.stderr


def test_fail_on_and_strict_refuse_a_fallback(cli):
    lower = f"lower nets.py:circular {QNN} --select '' -o m.pte"
    assert cli(lower).exit_code == 0
    result = cli(f"{lower} --fail-on cpu-fallback")
    assert result.exit_code == 1
    assert "fail-on refuses what the report shows: cpu-fallback" in result.stderr

    Path("m.pte").write_text("precious")
    result = cli(f"{lower} --strict --format json")
    assert result.exit_code == 1
    assert Report.from_json(result.stdout).placement.cpu_operators
    assert Path("m.pte").read_text() == "precious"


def test_deep_finds_a_fault_that_no_rule_is_asked_about(cli):
    assert cli(f"diagnose nets.py:dilated {QNN} --select ''").exit_code == 0
    result = cli(f"diagnose nets.py:dilated {QNN} --select '' --deep")
    assert result.exit_code == 1
    assert "nets.py:12" in result.stdout


def test_reduce_writes_a_script_only_for_a_failing_model(cli):
    result = cli("reduce nets.py:shifted -t xnnpack -o repro.py")
    assert result.exit_code != 0
    assert result.stderr.startswith("error: ")
    assert not Path("repro.py").exists()

    assert cli(f"reduce nets.py:dilated {QNN} --select '' -o repro.py").exit_code == 0
    assert "im2col" in Path("repro.py").read_text()
