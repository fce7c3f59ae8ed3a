"""Each bad call gets one message that names the cause, and leaves existing files alone."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch


def saved(save, value):
    buffer = io.BytesIO()
    save(value, buffer)
    return buffer.getvalue()


def pt2():
    return saved(torch.export.save, torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))


def pt2_with(old, new):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(pt2())) as source, zipfile.ZipFile(buffer, "w") as changed:
        for name in source.namelist():
            changed.writestr(name, source.read(name).replace(old, new))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.pt2", lambda: b"", "is empty"),
        ("m.pt2", lambda: pt2()[:900], "truncated"),
        ("m.pt2", lambda: b"hello", "give a .pt2"),
        ("m.pt2", lambda: pt2_with(b"graph_module", b"other"), "Cannot load m.pt2"),
        ("m.pt2", lambda: pt2_with(b'"major": ', b'"major": 9'), "schema version"),
        ("m.pt2", lambda: pt2_with(b"aten.relu", b"mine.relu"), "operator mine.relu.default"),
        ("m.pt2", lambda: saved(torch.save, torch.nn.Linear(2, 2).state_dict()), "state dict"),
        ("m.pt", lambda: saved(torch.jit.save, torch.jit.script(torch.nn.ReLU())), "TorchScript"),
        ("m.onnx", lambda: b"\x08\x09\x12\x07pytorch", "ONNX"),
        ("m.pte", lambda: b"\x1c\0\0\0ET12", "already lowered"),
        ("m.py", lambda: b"", "names no function"),
    ],
)
def test_a_file_that_is_no_model(refused, name, content, cause):
    Path(name).write_bytes(content())
    Path("out.pt2").write_text("precious")
    assert cause in refused(f"repair {name} -t xnnpack -o out.pt2")
    assert Path("out.pt2").read_text() == "precious"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def make(:", "SyntaxError"),
        ("import absent_package", "No module named 'absent_package' at m.py:1"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("def other(): pass", "no function 'make'. Name one that returns (module, inputs), such"),
        ("import torch; make = torch.nn.ReLU()", "no function 'make'"),
        ("def make():\n  raise KeyError('[/bold]')", "KeyError: '[/bold]' at m.py:2"),
        ("def make(size): pass", "missing 1 required positional argument"),
        ("def make(): pass", "returns a NoneType"),
        ("def make(): return 1, 2, 3", "returns a tuple"),
        ("def make(): return 'net', ()", "The model is a str"),
        ("import torch\ndef make(): return torch.nn.ReLU()", "returns no inputs"),
        (
            "import torch\n"
            "class M(torch.nn.Module):\n"
            "  def forward(self, x): return x if x.sum() > 0 else -x\n"
            "def make(): return M(), torch.ones(2)",
            "torch.export refuses",
        ),
    ],
)
def test_a_factory_that_fails(refused, source, cause):
    Path("m.py").write_text(source)
    assert cause in refused("diagnose m.py:make -t xnnpack")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("diagnose absent.pt2 -t xnnpack", "No such file"),
        ("diagnose absent.py:make -t xnnpack", "No such file"),
        ("diagnose absent.module:make -t xnnpack", "No module named 'absent'"),
        ("diagnose . -t xnnpack", "Is a directory"),
        ("diagnose nets.py:shifted -t qnn:SM8651", "Did you mean SM8650"),
        ("diagnose nets.py:shifted -t xnnpack --select NOPE", "NOPE"),
        ("diagnose nets.py:shifted -t xnnpack --fail-on large", "--fail-on is 'large'"),
        ("diagnose nets.py:shifted -t xnnpack --inputs nets.py", "Save tensors with"),
        ("diagnose nets.py:shifted -t xnnpack --calibration absent.npy", "No such file"),
        ("diagnose nets.py:shifted -t xnnpack -o nets.py", "this call also uses it"),
        ("lower nets.py:shifted -t xnnpack -o same --report same", "this call also uses it"),
        ("lower nets.py:shifted -t xnnpack -o .", "a folder"),
        ("run nets.py", "not an ExecuTorch program"),
        ("inspect absent.pte", "No such file"),
    ],
)
def test_a_bad_argument(refused, line, cause):
    assert cause in refused(line)


@pytest.mark.parametrize("command", ["diagnose", "repair", "lower", "reduce"])
def test_the_output_is_checked_before_the_model_is_loaded(refused, command):
    Path("m.py").write_text("open('loaded', 'w')")
    assert "Cannot write absent/out" in refused(f"{command} m.py:make -t xnnpack -o absent/out")
    assert not Path("loaded").exists()


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_tensor_files_run_no_code(refused):
    torch.save(Touches(), "x.pt")
    np.save("x.npy", np.array([Touches()]))
    assert "other than tensors" in refused("diagnose nets.py:shifted -t xnnpack --inputs x.pt")
    assert "Object arrays" in refused("diagnose nets.py:shifted -t xnnpack --inputs x.npy")
    assert not Path("touched").exists()


def test_inputs_that_do_not_fit(refused):
    Path("m.pt2").write_bytes(pt2())
    np.save("long.npy", np.ones(5, np.float32))
    np.savez("named.npz", image=np.ones(2, np.float32))
    assert "does not fit" in refused("diagnose m.pt2 -t xnnpack --inputs long.npy")
    assert "the model needs input" in refused("diagnose m.pt2 -t xnnpack --inputs named.npz")
    assert "one way" in refused("diagnose m.pt2 -t xnnpack --inputs long.npy --inputs named.npz")


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("[tool.fxmend", "Cannot read the settings"),
        ("[tool.fxmend]\nselekt = []", "No such setting"),
        ("[tool.fxmend]\nignore = 'COL'", "ignore is 'COL': Input should be a valid list"),
    ],
)
def test_bad_settings(refused, toml, cause):
    Path("pyproject.toml").write_text(toml)
    message = refused("diagnose nets.py:shifted -t xnnpack")
    assert "pyproject.toml" in message
    assert cause in message


def test_verbose_shows_the_factorys_traceback(cli):
    Path("m.py").write_text("def make():\n  raise KeyError(1)")
    result = cli("diagnose m.py:make -t xnnpack -v")
    assert result.exit_code == 2
    assert 'm.py", line 2, in make' in result.stderr


def test_settings_may_start_with_a_byte_order_mark(cli, project):
    (project / "pyproject.toml").write_text('[tool.fxmend]\nignore = ["COL"]\n', "utf-8-sig")
    assert "COL002" not in (result := cli("diagnose nets.py:dilated -t qnn:SM8650")).stdout
    assert result.exit_code != 2


def test_an_overwritten_output_keeps_its_mode(cli, project):
    (report := project / "report.json").touch(0o600)
    cli("diagnose nets.py:dilated -t xnnpack -o report.json")
    assert report.stat().st_size and report.stat().st_mode & 0o777 == 0o600


def test_a_deleted_working_folder_is_named(cli, project, monkeypatch):
    (folder := project / "gone").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    result = cli("diagnose nets.py:dilated -t xnnpack")
    assert result.exit_code == 2 and "working folder was deleted" in result.stderr
