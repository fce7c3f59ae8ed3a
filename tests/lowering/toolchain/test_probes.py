"""The toolchain follows from probes of what is installed, whatever its version string says."""

import ast
import importlib.metadata
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import fxmend
from cases.jobs import ProbeWithChanges
from fxmend import Target
from fxmend.lowering.compiler.attempt import Attempt
from fxmend.lowering.toolchain.compat.probes import PATCHES
from fxmend.lowering.toolchain.resolve import resolve_toolchain
from fxmend.lowering.worker.client import submit
from fxmend.passes.checking.toolchain import Feature
from support import FP16

ROOT = Path(__file__).parents[3]
SOURCES = (
    "api diagnostics passes layout partition cost rounding runtime lowering troubleshooting"
    " language"
)
LOWER_WITNESSES = """
import torch, fxmend
from torch.utils._pytree import tree_leaves
from fxmend._catalogue import all_rules
from support import W8, db, run, target_of

for rule in (rule for rule in all_rules() if rule.code in ("INT004", "LAY008")):
    model, inputs = rule.witness.build()
    lowered = fxmend.lower(model, inputs, target_of(rule).name, verify=False)
    is_right = db(run(model, inputs), lowered.run(*inputs)) > 40
    outcome = "right" if is_right else "wrong" if lowered.report.ok else "reported"
    print(rule.code, outcome, lowered.report.target.executorch, sorted({*lowered.report.notes}))
try:
    coded = fxmend.lower(torch.nn.Linear(4, 4), torch.randn(8, 4), W8, quantized_io=True)
    print("codes", coded.report.ok, len(coded.report.quantized_io))
except fxmend.ToolchainError as error:
    print(error)
"""
# A release in which a name that a patch needs has gone. The pass manager no longer uses it.
WITHOUT_A_NAME = """
import pkgutil
resolve = pkgutil.resolve_name
def without(name):
    if name.endswith("get_passes_dependency_for_capture_program"):
        raise AttributeError("it has moved")
    return resolve(name)
pkgutil.resolve_name = without
"""


@pytest.mark.parametrize("target", [FP16, "vulkan"])
def test_every_probe_passes_on_the_installed_executorch(target):
    toolchain = resolve_toolchain(Target.parse(target), ())
    assert (toolchain.failed_probes, toolchain.features) == ((), frozenset(Feature))


def test_each_probe_fails_where_its_name_has_gone_or_its_signature_has_changed():
    for feature, failed in submit(ProbeWithChanges(), 300):
        assert feature in failed
        followers = (other for other, patch in PATCHES.items() if patch.builds_on is feature)
        assert failed.keys() >= set(followers)


@pytest.mark.parametrize("shapes", [None, ({1: torch.export.Dim("length", max=9)},)])
def test_the_shortcuts_change_no_byte_of_a_program(shapes, monkeypatch):
    run, compilations = Attempt.run, []

    def noting(attempt, job, what, seconds):
        compilations.extend([job] * (what == "compilation"))
        return run(attempt, job, what, seconds)

    monkeypatch.setattr(Attempt, "run", noting)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8), nn.Linear(8, 8)).eval()
    options = {"dynamic_shapes": shapes, "keep_on_cpu": ["3"]}
    lowered = fxmend.lower(model, torch.randn(1, 4, 64), "xnnpack:8da4w", **options)
    job = compilations[-1]
    features = {f for f in Feature if f not in PATCHES or not PATCHES[f].is_shortcut}
    plain = replace(job.options.toolchain, features=frozenset(features))
    slowly = submit(replace(job, options=replace(job.options, toolchain=plain)), 300)
    assert lowered.report.ok and slowly.buffer == lowered.buffer


def lowered_with(folder):
    paths = os.pathsep.join([str(folder), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-c", LOWER_WITNESSES],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_executorch_labelled_as_its_next_patch_release_lowers_as_before(tmp_path):
    installed = importlib.metadata.distribution("executorch")
    major, minor, patch = map(int, re.findall(r"\d+", installed.version)[:3])
    label = f"{major}.{minor}.{patch + 1}"
    (info := tmp_path / f"executorch-{label}.dist-info").mkdir()
    metadata = re.sub(r"(?m)^Version: .*", f"Version: {label}", installed.read_text("METADATA"))
    (info / "METADATA").write_text(metadata)
    wanted = [f"INT004 right {label} []", f"LAY008 right {label} []", "codes True 2"]
    assert lowered_with(tmp_path) == wanted


def test_where_a_probe_fails_the_rules_own_fix_applies_and_the_report_says_so(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_A_NAME)
    *witnesses, codes = lowered_with(tmp_path)
    # No rewrite keeps integers beyond int32, so that finding stands.
    for line, start in zip(witnesses, ("INT004 reported", "LAY008 right"), strict=True):
        assert line.startswith(start)
        assert "does not allow fxmend's LayoutTransform and FoldQDQ" in line and "moved" in line
    assert "does not allow quantized_io" in codes


def test_private_imports_and_patches_are_only_in_compat():
    found = []
    for path in (path for folder in SOURCES.split() for path in (ROOT / folder).rglob("*.py")):
        if "compat" in (path.stem, *path.parts):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (f"{getattr(node, 'module', '')}.{each.name}" for each in node.names)
                found += [(path.name, n) for n in names if is_private(n.removeprefix("."))]
    assert found == []


def is_private(name):
    """`torch.utils._pytree` is what torch's own documentation tells users to import."""
    is_foreign = name.startswith(("torch", "executorch")) and "utils._pytree" not in name
    return (is_foreign and "._" in name) or name.startswith("unittest.mock")
