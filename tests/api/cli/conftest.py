import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from fxmend.cli import app

NETS = """\
import torch
import torch.nn.functional as F
from torch import nn


class Upsampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, x):
        return F.unfold(self.conv(x), 3, dilation=2, padding=2)


class Shifted(nn.Module):
    def forward(self, x, shift):
        return x.relu() - shift


class Circular(nn.Module):
    def forward(self, x):
        return F.pad(x.relu(), (1, 1, 1, 1), mode="circular")


def dilated():
    torch.manual_seed(0)
    return Upsampler().eval(), (torch.randn(1, 3, 6, 10),)


def shifted():
    return Shifted().eval(), (torch.randn(2, 3), torch.randn(2, 3))


def circular():
    return Circular().eval(), (torch.randn(1, 3, 6, 10),)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's working folder with `nets.py` in it. What is imported from there is forgotten."""
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    (folder / "nets.py").write_text(NETS)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield folder
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]


@pytest.fixture
def cli():
    """Runs a command line in this process. An exception that escapes fails the test."""
    return lambda line: CliRunner().invoke(app, line, catch_exceptions=False)


@pytest.fixture
def refused(cli):
    """Runs a bad command line, and returns its one message."""

    def run(line):
        result = cli(line)
        assert (result.exit_code, result.stdout) == (2, ""), result.output
        assert result.stderr.startswith("error: ")
        assert "Traceback" not in result.stderr
        return result.stderr

    return run


@pytest.fixture
def fresh():
    """Runs a command line in a new process."""

    def run(line, env=(), **streams):
        command = [sys.executable, "-m", "fxmend.cli", *line.split()]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return subprocess.run(command, text=True, env=os.environ | dict(env), **streams)

    return run
