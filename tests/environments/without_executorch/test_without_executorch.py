"""torch 2.13, and no ExecuTorch."""

import importlib.util

import torch

from fxmend.lowering.toolchain.find import qnn_libraries, worker_environment


def test_installing_fxmend_kept_torch_and_brought_no_executorch():
    assert torch.__version__.startswith("2.13.0")
    assert importlib.util.find_spec("executorch") is None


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
