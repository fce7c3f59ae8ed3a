"""Samples and a metric from files, and `fxmend verify`."""

import json

import numpy as np
import pytest

SCORES = """\
def nearness(want, got):
    return -(want - got).abs().max()
"""


@pytest.fixture
def files(project):
    (project / "scores.py").write_text(SCORES)
    images = np.random.default_rng(0).standard_normal((5, 3, 6, 10), dtype=np.float32)
    np.save(project / "images.npy", images)
    np.save(project / "bright.npy", images[:1] * 20)


def test_lower_checks_on_both_kinds_of_samples_and_by_a_metric(cli, files):
    line = (
        "lower nets.py:dilated -t qnn:SM8650:8a8w -o m.pte --calibration images.npy --format json"
    )
    result = cli(f"{line} --metric scores.py:nearness --floor -0.5")
    verification = json.loads(result.stdout)["verification"]
    assert result.exit_code == 0 and verification["samples"] == 5
    assert -0.5 < verification["metrics"][0]["score"] < 0
    result = cli(f"{line} --validation bright.npy")
    assert result.exit_code == 1 and "validation sample 1" in result.stdout


def test_verify_takes_any_program(cli, files):
    assert cli("lower nets.py:dilated -t xnnpack -o m.pte").exit_code == 0
    result = cli("verify nets.py:dilated m.pte --samples images.npy -o report.json")
    assert result.exit_code == 0 and "on 6 samples" in result.stdout  # and the example
    assert cli("verify nets.py:dilated m.pte").exit_code == 0
    result = cli("verify nets.py:circular m.pte")
    assert result.exit_code == 1 and "wrong-result[RUN004]" in result.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--metric scores.py:nearness", "--floor"),
        ("--metric scores.py --floor 1", "names no function"),
        ("--metric scores.py:other --floor 1", "such as one of: nearness"),
        ("--validation absent.npy", "absent.npy"),
        ("--validation images.npy --no-verify", "only check"),
    ],
)
def test_a_bad_option_names_its_cause(refused, files, options, cause):
    assert cause in refused(f"lower nets.py:dilated -t xnnpack -o m.pte {options}")


def test_a_recipe_is_saved_and_replayed_and_inspect_shows_the_scales(cli, files):
    line = "lower nets.py:dilated -t xnnpack:int8 -o m.pte"
    first = cli(f"{line} --calibration images.npy --quantized-io --save-recipe recipe.json")
    assert first.exit_code == 0
    before = cli("inspect m.pte").stdout
    assert cli(f"{line} --recipe recipe.json --validation images.npy").exit_code == 0
    assert "int8[1, 3, 6, 10], scale" in before and cli("inspect m.pte").stdout == before


STREAM = """\
import torch


class Stream(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.nn.Buffer(torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x.sum(0)) * 1


def build():
    return Stream(), (torch.ones(3, 2),), {"dynamic_shapes": ({0: torch.export.Dim("n", max=8)},)}
"""


def test_buckets_share_state_and_run_takes_a_sequence(cli, project):
    (project / "stream.py").write_text(STREAM)
    np.save(project / "pairs.npy", np.ones((3, 2, 2), np.float32))
    np.save(project / "four.npy", np.ones((4, 2), np.float32))
    options = "--buckets 2,4 --padding 0 --constant get_rate=16000"
    result = cli(f"lower stream.py:build -t xnnpack -o m.pte {options}")
    assert result.exit_code == 0 and "forward_2: total" in result.stdout
    assert all(part in cli("inspect m.pte").stdout for part in ("arena 2 at 0", "get_rate"))
    result = cli("run m.pte --sequence forward_2=pairs.npy --sequence forward_4=four.npy")
    assert [line.split()[-1] for line in result.stdout.splitlines()] == ["2", "4", "6", "10"]
    assert cli("lower stream.py:build -t xnnpack -o m.pte --buckets two").exit_code == 2
