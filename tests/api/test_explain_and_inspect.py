"""The commands that need no torch, run as users run them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from executorch.exir import to_edge
from typer.testing import CliRunner

from fxmend.cli import app
from fxmend.diagnostics.logs import MAX_LOG_SIZE
from fxmend.runtime import ProgramFile, read_pte

LOG = b"<E> unexpected GraphHtpSettings option 66\r\n\xff Backend QnnBackend is not registered.\r\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    program = torch.export.export(torch.nn.Tanh(), (torch.randn(2, 3),))
    buffer = to_edge(program).to_executorch().buffer
    (folder / "model.pte").write_bytes(buffer)
    (folder / "cut.pte").write_bytes(buffer[:200])
    (folder / "échec 1.log").write_bytes(LOG)
    (folder / "empty.log").touch()
    with (folder / "huge.log").open("wb") as sparse:
        sparse.truncate(8 * MAX_LOG_SIZE)
    return folder


@pytest.fixture
def fxmend(folder):
    def run(*arguments, stdin=b"", **environment):
        command = [Path(sys.executable).with_name("fxmend"), *arguments]
        done = subprocess.run(
            command, cwd=folder, input=stdin, capture_output=True, env=os.environ | environment
        )
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return run


def test_explain_reads_a_file_or_standard_input(fxmend):
    status, output, _ = fxmend("explain", "échec 1.log")
    assert status == 0
    assert output.startswith("cause[backend-not-registered]")
    assert "harmless[qnn-unknown-graph-option]" in output
    assert fxmend("explain", "-", stdin=LOG) == (0, output, "")


def test_explain_as_json(fxmend):
    found = json.loads(fxmend("explain", "-", "--format", "json", stdin=LOG)[1])
    assert [(each["line_number"], each["harmless"]) for each in found] == [(2, False), (1, True)]


def test_explain_owns_up_to_an_unknown_log(fxmend):
    status, output, _ = fxmend("explain", "-", stdin=b"ValueError: something new")
    assert status == 0
    assert output.startswith("not known")
    assert "fxmend lower" in output


def test_inspect_as_text_and_json(fxmend, folder):
    status, output, _ = fxmend("inspect", "model.pte")
    assert status == 0
    assert "float32[2, 3]" in output
    assert "aten::tanh.out" in output
    as_json = fxmend("inspect", "model.pte", "--format", "json")[1]
    assert ProgramFile.model_validate_json(as_json) == read_pte(folder / "model.pte")


@pytest.mark.parametrize(
    ("command", "file", "cause"),
    [
        ("explain", "absent.log", "No such file"),
        ("explain", ".", "directory"),
        ("explain", "empty.log", "empty"),
        ("explain", "huge.log", "limit"),
        ("inspect", "cut.pte", "truncated"),
        ("inspect", "échec 1.log", "not an ExecuTorch program"),
    ],
)
def test_bad_input_gets_its_cause_and_status_2(fxmend, command, file, cause):
    status, output, errors = fxmend(command, file)
    assert (status, output) == (2, "")
    assert cause in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    "arguments", [("--help",), ("explain", "échec 1.log"), ("inspect", "model.pte")]
)
def test_no_torch_is_imported(fxmend, arguments):
    status, _, trace = fxmend(*arguments, PYTHONPROFILEIMPORTTIME="1")
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in trace.splitlines()}
    assert status == 0
    assert "fxmend" in packages
    assert not packages & {"torch", "executorch"}


UNKNOWN = """\
Traceback (most recent call last):
  File "/app/export.py", line 9, in <module>
  File "/env/executorch/backends/qualcomm/_passes/lift_anything.py", line 31, in call
ZeroDivisionError: division by zero at aten.hypot.default

Traceback (most recent call last):
  File "/env/torch/fx/passes/infra/pass_manager.py", line 300, in __call__
Exception: An error occurred when running the 'LiftAnything' pass
"""


def test_an_unknown_error_gets_its_pass_its_operator_and_the_next_command():
    text = CliRunner().invoke(app, ["explain", "-"], input=UNKNOWN).stdout
    assert "does not know this error's cause" in text and "4 | ZeroDivisionError" in text
    assert "the pass LiftAnything" in text and "operator named: hypot" in text
    assert "fxmend reduce MODEL -t qnn:SOC:PRECISION" in text
