"""ExecuTorch 1.0.1 forced beside torch 2.13, so that the worker cannot start."""


def test_doctor_and_lower_name_the_versions(doctor, command):
    failed = doctor("xnnpack")
    assert list(failed) == ["versions", "runtime"]
    assert "torch<2.10.0,>=2.9.0 (2.13.0" in failed["versions"]["message"]
    assert "undefined symbol" in failed["runtime"]["output"]
    done = command("lower cases.founding:vulkan_add -t xnnpack -o model.pte")
    assert done.returncode == 2
    assert failed["versions"]["remedy"] in done.stderr
