"""The lowest version of each dependency that pyproject.toml allows, and no ExecuTorch."""

import importlib.metadata
import importlib.util
import json

import pytest
from hypothesis import given, settings
from packaging.requirements import Requirement
from packaging.version import Version

import fxmend
from cases import founding
from fxmend.layout import LayoutTransform
from fxmend.lowering.toolchain.find import qnn_libraries, worker_environment
from fxmend.testing import check_pass, models, record_activity


def test_each_dependency_is_at_its_lower_bound_and_executorch_is_absent():
    for needed in map(Requirement, importlib.metadata.requires("fxmend")):
        if not needed.marker or needed.marker.evaluate({"extra": "testing"}):
            (bound,) = (part.version for part in needed.specifier if part.operator == ">=")
            installed = Version(importlib.metadata.version(needed.name))
            assert Version(installed.public) == Version(bound), needed
    assert importlib.util.find_spec("executorch") is None


@pytest.mark.parametrize("target", ["qnn:SM8650:8a8w", "xnnpack"])
def test_every_rule_can_be_checked_and_every_format_written(target):
    model, inputs = founding.detector_rank_drop()
    report = fxmend.diagnose(model.eval(), inputs, target)
    assert not [each for each in report.unchecked if "failed" in each.reason]
    assert all(report.render(format) for format in ("text", "json", "sarif", "html"))


def test_the_command_diagnoses_without_a_warning(command):
    done = command("diagnose cases.founding:stereo_upsampler_dilated -t qnn:SM8650 --format json")
    assert (done.returncode, done.stderr.strip()) == (1, "")
    assert "COL002" in [finding["code"] for finding in json.loads(done.stdout)["findings"]]
    assert "--target" in command("diagnose --help").stdout


def test_a_property_test_is_steered():
    @settings(max_examples=4)
    @given(models(["conv2d", "relu"], max_operators=3))
    def check(case):
        check_pass(LayoutTransform(), *case)

    with record_activity() as activities:
        check()
    assert activities["LayoutTransform"].changed


def test_diagnose_foresees_a_crash_and_repair_removes_it(mend_a_founding_case):
    before, after = mend_a_founding_case()
    assert "crash" in [finding.effect for finding in before.findings]
    assert "crash" not in [finding.effect for finding in after.findings]


def test_a_repaired_model_is_saved_and_loaded(command):
    done = command("repair cases.founding:stereo_upsampler_dilated -t qnn:SM8650 -o fixed.pt2")
    assert done.returncode == 0, done.stderr
    assert command("diagnose fixed.pt2 -t qnn:SM8650").returncode == 0


def test_doctor_and_lower_say_what_to_install(doctor, command):
    (check,) = doctor("qnn:SM8650").values()
    assert check["message"] == "ExecuTorch is not installed."
    assert "[qnn]" in check["remedy"]
    done = command("lower cases.founding:vulkan_add -t qnn:SM8650 -o model.pte")
    assert done.returncode == 2
    assert check["remedy"] in done.stderr


def test_a_worker_with_no_qnn_libraries_still_names_an_sdk_folder(tmp_path):
    # Unset or empty, the variable makes ExecuTorch up to 1.4 download an SDK.
    assert qnn_libraries() is None
    assert worker_environment(tmp_path)["QNN_SDK_ROOT"]
