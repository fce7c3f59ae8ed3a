"""torch 2.13 and ExecuTorch 1.4.1, with QNN libraries that are too new for it."""

import importlib.metadata

import pytest
import torch

import fxmend
from cases import founding


@pytest.fixture
def stock_decompose_col_im(tmp_path, monkeypatch):
    # Any folder keeps the import from downloading an SDK, and the pass needs none.
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    from executorch.backends.qualcomm._passes import DecomposeColIm
    from executorch.exir import EdgeCompileConfig, to_edge

    config = EdgeCompileConfig(
        _check_ir_validity=False, preserve_ops=[torch.ops.aten.im2col.default]
    )
    return lambda program: to_edge(program, compile_config=config).transform([DecomposeColIm()])


def test_installing_fxmend_changed_neither_version():
    assert torch.__version__.startswith("2.13.0")
    assert importlib.metadata.version("executorch").startswith("1.4.1")


def test_diagnose_foresees_a_crash_and_repair_removes_it(mend_a_founding_case):
    before, after = mend_a_founding_case()
    assert "crash" in [finding.effect for finding in before.findings]
    assert "crash" not in [finding.effect for finding in after.findings]


def test_the_stock_assertion_is_foreseen_and_repaired(stock_decompose_col_im):
    model, inputs = founding.stereo_upsampler()
    with pytest.raises(Exception, match="DecomposeColIm") as raised:
        stock_decompose_col_im(torch.export.export(model.eval(), inputs))
    assert isinstance(raised.value.__cause__, AssertionError)
    assert "can only be converted when stride == kernel_size" in str(raised.value.__cause__)

    report = fxmend.diagnose(model, inputs, "qnn:SM8650:fp16")
    assert ("COL001", "crash") in [(finding.code, finding.effect) for finding in report.findings]

    edge = stock_decompose_col_im(fxmend.repair(model, inputs, "qnn:SM8650:fp16").program)
    torch.testing.assert_close(edge.exported_program().module()(*inputs), model(*inputs))


def test_xnnpack_lowers_and_executes():
    model, inputs = founding.stereo_upsampler()
    lowered = fxmend.lower(model.eval(), inputs, "xnnpack")
    assert lowered.report.verification.executed
    assert lowered.report.placement.delegate_calls["XnnpackBackend"]
    torch.testing.assert_close(lowered.run(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)


def test_doctor_and_lower_say_that_qnn_is_too_new(doctor, command, tmp_path):
    failed = doctor("qnn:SM8650:fp16")
    assert list(failed) == ["QNN backend"]
    check = failed["QNN backend"]
    assert "cannot open QNN 2.47 or later" in check["message"]
    done = command("lower cases.founding:stereo_upsampler -t qnn:SM8650:fp16 -o model.pte")
    assert done.returncode == 2
    assert "cannot open QNN 2.47 or later" in done.stderr
    assert check["remedy"] in done.stderr
    assert not (tmp_path / "model.pte").exists()
