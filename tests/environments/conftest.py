"""Each folder here tests an installed wheel beside other packages. .ci/run sets them up."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cases
import fxmend
from cases import founding


@pytest.fixture
def command(tmp_path):
    """Runs `fxmend` in a folder of its own, which holds the founding cases."""
    shutil.copytree(Path(cases.__file__).parent, tmp_path / "cases")

    def run(line):
        program = Path(sys.executable).with_name("fxmend")
        done = subprocess.run(
            [program, *line.split()], cwd=tmp_path, capture_output=True, text=True
        )
        assert "Traceback" not in done.stderr.replace("| Traceback", "")
        return done

    return run


@pytest.fixture
def doctor(command):
    """Runs the doctor, and returns the checks that failed, by name."""

    def run(target):
        done = command(f"doctor -t {target} --format json")
        failed = {
            c["name"]: c for c in json.loads(done.stdout)["checks"] if c["status"] == "failed"
        }
        assert done.returncode == (1 if failed else 0)
        return failed

    return run


@pytest.fixture(
    params=[
        ("stereo_upsampler", "qnn:SM8650:fp16"),
        ("stereo_upsampler_dilated", "qnn:SM8650:fp16"),
        ("detector_rank_drop", "qnn:QCM6490:8a8w"),
    ],
    ids=lambda param: param[0],
)
def mend_a_founding_case(request):
    """Diagnoses and repairs a case, and returns the reports from before and after."""
    name, target = request.param

    def run():
        model, inputs = getattr(founding, name)()
        program = fxmend.repair(model.eval(), inputs, target).program
        torch.testing.assert_close(program.module()(*inputs), model(*inputs))
        return fxmend.diagnose(model, inputs, target), fxmend.diagnose(program, inputs, target)

    return run
