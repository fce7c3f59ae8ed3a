"""Imported before the runtime, the quantized kernels make 8-bit XNNPACK slow and change it."""

import subprocess
import sys

import torch
from torch import nn

import fxmend

# Ends the process at the first of the two, so that nothing native is loaded.
WATCH = """
import os, sys

class Watch:
    def find_spec(self, name, *_):
        if name in ("executorch.runtime", "executorch.kernels.quantized"):
            print(name, flush=True)
            os._exit(0)

sys.meta_path.insert(0, Watch())
"""


def test_the_worker_imports_the_runtime_first():
    code = WATCH + "from fxmend.lowering.compiler.jobs import warm_up; warm_up()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.split() == ["executorch.runtime"], result.stderr


def test_a_session_imports_the_runtime_first():
    program = fxmend.lower(nn.ReLU().eval(), torch.ones(2), "portable", verify=False).buffer
    code = WATCH + f"from fxmend.runtime.session import RuntimeSession; RuntimeSession({program!r})"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.split() == ["executorch.runtime"], result.stderr
