"""What reaches standard output and standard error of a real process."""

import contextlib
import importlib.metadata
import json
import os
import pty
import re
import threading
from pathlib import Path

import pytest

COLOUR = re.compile(r"\x1b\[(\d+;)*3\dm")


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("lower --help", 0),
        ("diagnose nets.py:dilated -t qnn:SM9", 2),
        ("repair absent.pt2 -t xnnpack -o m.pt2", 2),
        ("lower nets.py:dilated -t xnnpack -o absent/m.pte", 2),
    ],
)
def test_help_and_bad_calls_do_not_wait_for_torch(fresh, line, status):
    result = fresh(line, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = re.findall(r"\| +(\S+)$", result.stderr, re.MULTILINE)
    assert result.returncode == status
    assert "typer" in imported
    assert "torch" not in imported


def test_version(cli):
    assert cli("--version").stdout == f"fxmend {importlib.metadata.version('fxmend')}\n"


@pytest.fixture
def on_terminal(fresh):
    """Runs a command line with a terminal as its standard error."""

    def run(line, no_color=""):
        screen, terminal = pty.openpty()
        shown = bytearray()

        def watch():
            # Linux ends a terminal's stream with an error.
            with contextlib.suppress(OSError):
                while chunk := os.read(screen, 4096):
                    shown.extend(chunk)

        watcher = threading.Thread(target=watch)
        watcher.start()
        result = fresh(line, env={"TERM": "xterm", "NO_COLOR": no_color}, stderr=terminal)
        os.close(terminal)
        watcher.join()
        os.close(screen)
        result.stderr = shown.decode()
        return result

    return run


def test_progress_and_what_a_model_prints_stay_out_of_the_report(on_terminal):
    Path("noisy.py").write_text(
        "import atexit, ctypes, os, nets\n"
        "print('[/importing]')\n"
        "atexit.register(print, 'leaving')\n"
        "def make():\n"
        "  ctypes.CDLL(None).puts(b'native')\n"
        "  os.system('echo child')\n"
        "  model, inputs = nets.shifted()\n"
        "  model.register_forward_pre_hook(lambda *_: print('tracing'))\n"
        "  return model, inputs"
    )
    result = on_terminal("diagnose noisy.py:make -t xnnpack --format json")
    assert result.returncode == 0
    assert json.loads(result.stdout)["command"] == "diagnose"
    for text in ("checking xnnpack", "[/importing]", "native", "child", "tracing", "leaving"):
        assert text in result.stderr


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_told_otherwise(on_terminal, no_color):
    shown = on_terminal("diagnose absent.pt2 -t xnnpack", no_color).stderr
    assert "No such file" in shown
    assert bool(COLOUR.search(shown)) == (not no_color)
