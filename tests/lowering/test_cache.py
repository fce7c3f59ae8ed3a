"""The cache on disk: a hit is the same program, and a stale or damaged entry is a miss."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxmend
from fxmend.lowering.cache import keys
from fxmend.lowering.cache.store import Store
from support import module

ALL = ("the program and this report",)
IN_ANOTHER_PROCESS = """
import hashlib, torch, fxmend
torch.manual_seed(0)
model, x = torch.nn.Linear(4, 3).eval(), torch.randn(2, 4)
shapes = ({0: torch.export.Dim("n", max=8)},)
for target, dynamic in ("xnnpack:int8", None), ("xnnpack", shapes):
    lowered = fxmend.lower(model, x, target, dynamic_shapes=dynamic)
    print(bool(lowered.report.cached), hashlib.sha256(lowered.buffer).hexdigest())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FXMEND_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def given():
    """Its weight is large enough to travel as a file of its own."""
    model = nn.Sequential(nn.Linear(256, 256), nn.LeakyReLU()).eval()
    samples = [torch.randn(2, 256) for _ in range(3)]
    return {"model": model, "inputs": samples[0], "target": "xnnpack", "calibration": samples}


def test_a_hit_gives_the_same_program_and_says_so(given):
    first, steps = fxmend.lower(**given), []
    again = fxmend.lower(**given, progress=steps.append)
    assert (first.report.cached, again.report.cached, steps) == ((), ALL, [])
    assert (again.buffer, again.recipe) == (first.buffer, first.recipe)
    assert again.report.model_copy(update={"cached": ()}) == first.report
    assert "from the cache: the program" in str(again.report)
    assert torch.equal(again.run(given["inputs"]), first.run(given["inputs"]))
    assert again.edge_program.graph_module.code == first.edge_program.graph_module.code


def test_another_process_gets_a_hit():
    command = [sys.executable, "-c", IN_ANOTHER_PROCESS]
    first, second = (subprocess.check_output(command, text=True) for _ in range(2))
    assert first.count("False") == 2 and second == first.replace("False", "True")


def other_graph(given, _):
    given["model"][1].negative_slope = 0.02


def other_weight(given, _):
    given["model"][0].weight.data[7, 9] += 1e-3


def other_sample(given, _):
    given["calibration"][2][1, 5] += 1


def other_validation(given, _):
    given["validation"] = [torch.randn(2, 256)]


def other_option(given, _):
    given["tolerance"] = 50


def other_rules(given, _):
    given["ignore"] = ["OPS"]


def other_target(given, _):
    given["target"] = "portable"


def other_toolchain(_, patch):
    patch.setattr(keys, "_packages", lambda: "another ExecuTorch")


def other_kernels(_, patch):
    patch.setattr(torch.ops, "loaded_libraries", {__file__})


def other_fxmend(_, patch):
    patch.setattr(keys, "_own_code", lambda: "another fxmend")


@pytest.mark.parametrize(
    "change",
    [
        *(other_graph, other_weight, other_sample, other_validation, other_option, other_rules),
        *(other_target, other_toolchain, other_kernels, other_fxmend),
    ],
)
def test_each_part_of_the_key(given, change, monkeypatch):
    fxmend.lower(**given)
    change(given, monkeypatch)
    report = fxmend.lower(**given).report
    assert report.cached != ALL and report.verified
    if change in (other_graph, other_weight, other_toolchain, other_fxmend):
        assert report.cached == ()


def test_the_keys_follow_the_files_of_fxmend_and_of_executorch(tmp_path, monkeypatch):
    package = tmp_path / "package"
    package.mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(keys, "_WATCHED_PACKAGES", ["package"])
    monkeypatch.setattr(fxmend, "__path__", [str(package)])
    found = set()
    for source in ("", "a = 1"):
        (package / "__init__.py").write_text(source)
        found |= {keys._own_code.__wrapped__(), keys._packages.__wrapped__()}
    assert len(found) == 4


def test_a_module_that_now_answers_otherwise_than_its_graph_is_no_hit():
    model = module(lambda m, x: x * (2 if torch.compiler.is_exporting() else m.gain), gain=None)
    reports = []
    for model.gain in (2, 3):
        reports.append(fxmend.lower(model, torch.randn(4), "portable").report)
    assert [report.ok for report in reports] == [True, False]


def test_a_users_metric_is_called_again(given):
    for score in (1.0, 0.0):
        report = fxmend.lower(**given, metric=(lambda *_, score=score: score, 0.5)).report
        assert report.ok == bool(score)
    assert report.cached == ("1 compilation",)


def test_an_interrupted_call_goes_on_where_it_stopped(given):
    def interrupt(step):
        if step.startswith("lowering"):
            raise KeyboardInterrupt

    given["target"] = "xnnpack:int8"
    with pytest.raises(KeyboardInterrupt):
        fxmend.lower(**given, progress=interrupt)
    lowered = fxmend.lower(**given)
    assert lowered.report.ok and "calibration" in lowered.report.cached[0]


@pytest.mark.parametrize("which", ["*.val", "cache.db"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[::-1]])
def test_a_damaged_entry_is_a_miss(given, folder, which, damage):
    first = fxmend.lower(**given)
    files = list(folder.rglob(which))
    assert files
    for file in files:
        file.write_bytes(damage(file.read_bytes()))
    again = fxmend.lower(**given)
    assert again.report.cached == () and again.buffer == first.buffer
    assert fxmend.lower(**given).report.cached == ALL


def test_the_folder_is_private_and_one_that_is_not_is_never_read(given, folder):
    fxmend.lower(**given)
    assert folder.stat().st_mode & 0o077 == (folder / "store").stat().st_mode & 0o077 == 0
    (folder / "store").chmod(0o777)
    assert fxmend.lower(**given).report.cached == ()


def test_an_empty_value_switches_it_off_and_none_means_the_users_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("FXMEND_CACHE_DIR", "")
    assert Store.of_user() is None
    monkeypatch.delenv("FXMEND_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Store.of_user().folder.parent == tmp_path / "fxmend"
    monkeypatch.setenv("FXMEND_CACHE_SIZE", "large")
    with pytest.raises(fxmend.InputError, match="FXMEND_CACHE_SIZE"):
        Store.of_user()


def test_the_size_is_bounded_under_concurrent_writers(folder):
    store, values = Store(folder, 10**6), {str(key): os.urandom(50_000) for key in range(60)}

    def use(key):
        copy.copy(store).put(key, values[key])
        return all(store.get(other) in (None, values[other]) for other in (key, "0", "30"))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, values))
    assert 0 < sum(file.stat().st_size for file in folder.rglob("*.val")) <= 10**6
