"""What the report and `inspect` say that the app needs."""

import json
import struct

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import fxmend
from fxmend.cli import app
from fxmend.lowering.worker.client import submit
from fxmend.troubleshooting.doctor.checks import ReadQnnVersion
from support import FP16, W8, Specs, module

X = torch.linspace(-1, 1, 16).view(2, 8)


def inspect(lowered, tmp_path, *flags):
    lowered.save(tmp_path / "m.pte")
    return CliRunner().invoke(app, ["inspect", str(tmp_path / "m.pte"), *flags]).stdout


def test_libraries_operators_and_named_data(tmp_path):
    lowered = fxmend.lower(module(lambda m, x: m.fc(x).cumsum(1), fc=nn.Linear(8, 4)), X, "xnnpack")
    needs = lowered.report.app
    assert needs.libraries == ("xnnpack_backend", "portable_ops_lib")
    assert needs.operators == ("aten::cumsum.out",) and needs.qnn_version is None
    (method,) = needs.methods
    assert (method.inputs, method.outputs) == (("float32[2, 8]",), ("float32[2, 4]",))
    contents = json.loads(inspect(lowered, tmp_path, "--format", "json"))
    assert sorted(contents["named_data"].values()) == [4 * 4, 8 * 4 * 4]
    assert contents["app"] == needs.model_dump(mode="json")
    assert "144 B in 2 tensors" in inspect(lowered, tmp_path)
    assert all("aten::cumsum.out" in lowered.report.render(each) for each in ("text", "html"))


def test_the_app_needs_a_qnn_as_new_as_the_compiler(tmp_path):
    model = nn.Linear(8, 4)
    lowered = fxmend.lower(model, X, "qnn:SM8750", app_qnn="2.37.0")
    version = lowered.report.app.qnn_version
    assert f"v{version}." in submit(ReadQnnVersion(lowered.report.target), 60)
    assert [finding.code for finding in lowered.report.findings] == ["APP001"]
    assert not fxmend.verify(model, lowered.buffer, [(X,)], app_qnn=version).findings
    text = inspect(lowered, tmp_path)
    assert "libQnnHtpV79Skel.so" in text and "2.51.0 or newer" in text


def test_qnn_segments_are_aligned_for_the_npu():
    names = ["forward", "a", "longer_name", "the_longest_name_of_all"]
    buffer = fxmend.lower(dict.fromkeys(names, nn.ReLU()), dict.fromkeys(names, (X,)), FP16).buffer
    (start,) = struct.unpack_from("<Q", buffer, 24)
    blobs = range(start, len(buffer), 16)
    places = [at for at in blobs if buffer.startswith(buffer[start : start + 8], at)]
    assert places and all(at % 256 == 0 for at in places)


@pytest.mark.parametrize(
    ("soc", "htp", "causes"),
    [
        ("SM8650", {"use_fp16": False}, []),
        ("SM8550", {"use_fp16": True}, ["build for SM8550", "use_fp16=True"]),
        ("SM8650", {"use_fp16": False, "use_multi_contexts": True}, ["spill-fill"]),
        ("SM8650", {"use_fp16": False, "shared_buffer": True}, ["shared buffers"]),
    ],
)
def test_compiler_specs_are_held_against_the_target(soc, htp, causes):
    specs = submit(Specs(soc, htp), 60)
    findings = fxmend.lower(nn.Linear(8, 4), X, W8, compiler_specs=specs).report.findings
    messages = [finding.message for finding in findings if finding.code == "APP002"]
    assert len(messages) == len(causes) and all(map(str.__contains__, messages, causes))
