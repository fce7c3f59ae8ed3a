"""Models and tensors in the forms that people give them."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

from fxmend.cli.model_files import ModelFiles
from fxmend.passes.graph.capture import capture

X, SHIFT = torch.arange(6.0).view(2, 3), torch.ones(2, 3)


def load(model, inputs=(), calibration=()):
    return ModelFiles.check(model, [*map(Path, inputs)], [*map(Path, calibration)]).load()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_file_imports_its_neighbours_and_sees_no_arguments(project, monkeypatch):
    Path("random.py").write_text(
        "import argparse; argparse.ArgumentParser().parse_args()\nfrom nets import shifted"
    )
    monkeypatch.chdir(project.parent)
    assert type(load(f"{project}/random.py:shifted")["model"]).__name__ == "Shifted"
    assert hasattr(__import__("random"), "seed")


def test_a_module_of_a_package():
    Path("zoo").mkdir()
    Path("zoo/__init__.py").touch()
    Path("nets.py").rename("zoo/nets.py")
    assert type(load("zoo.nets:dilated")["model"]).__name__ == "Upsampler"


def test_a_factory_may_add_keyword_inputs_and_dynamic_shapes(cli):
    Path("m.py").write_text(
        "import nets, torch\n"
        "def make():\n"
        "  model, (x, shift) = nets.shifted()\n"
        "  rows = {0: torch.export.Dim('rows', max=8)}\n"
        "  return model, x, {'kwargs': {'shift': shift}, 'dynamic_shapes': (rows, rows)}"
    )
    assert cli("repair m.py:make -t xnnpack -o m.pt2").exit_code == 0
    assert torch.export.load("m.pt2").module()(torch.ones(5, 3), shift=torch.ones(5, 3)).sum() == 0


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(
    "files", ["tuple.pt", "dict.pt", "order.npz", "names.npz", "x.npy shift.pt"]
)
def test_inputs_from_files(files, exported):
    torch.save((X, SHIFT), "tuple.pt")
    torch.save({"shift": SHIFT, "x": X}, "dict.pt")
    torch.save(SHIFT, "shift.pt")
    np.save("x.npy", X)
    np.savez("order.npz", X, SHIFT)
    np.savez("names.npz", shift=SHIFT, x=X)
    model = "nets.py:shifted"
    if exported:
        made = load(model)
        torch.export.save(torch.export.export(made["model"], made["inputs"]), model := "m.pt2")
    assert_same(load(model, files.split())["inputs"], (X, SHIFT))


@pytest.mark.parametrize(
    "files", ["list.pt", "stacked.npz", "joined.npz", "labelled.npz", "0.pt 1.pt 2.pt"]
)
def test_calibration_from_files(files):
    samples = [(X + i, SHIFT * i) for i in range(3)]
    xs, shifts = zip(*samples, strict=True)
    torch.save(samples, "list.pt")
    np.savez("stacked.npz", shift=torch.stack(shifts), x=torch.stack(xs))
    np.savez("joined.npz", torch.cat([*xs, X[:1]]), torch.cat([*shifts, X[:1]]))
    for i, sample in enumerate(samples):
        torch.save(sample, f"{i}.pt")
    np.savez("labelled.npz", x=torch.cat(xs).double(), y=np.arange(6), shift=torch.cat(shifts))
    assert_same(capture(**load("nets.py:shifted", calibration=files.split())).calibration, samples)


def test_run_takes_stacked_calls_of_float64_with_labels(cli):
    assert cli("lower nets.py:shifted -t portable -o m.pte --no-verify").exit_code == 0
    np.savez("calls.npz", x=np.ones((6, 3)), shift=np.zeros((6, 3)), label=np.arange(6))
    np.savez("call.npz", x=np.ones((2, 3)), shift=np.zeros((2, 3)))
    assert cli("run m.pte --inputs call.npz --sequence calls.npz -o y.pt").exit_code == 0
    assert_same(torch.load("y.pt"), [SHIFT] * 4)
    assert cli("diagnose nets.py:shifted -t portable --inputs call.npz").exit_code == 0


def test_several_methods_take_their_tensors_by_name(cli):
    Path("m.py").write_text(
        "import nets\n"
        "def make(): return {'up': nets.dilated()[0], 'shift': nets.shifted()[0]}, None"
    )
    torch.save({"up": (torch.ones(1, 3, 6, 10),), "shift": (X, SHIFT)}, "inputs.pt")
    torch.save({"shift": [(X, SHIFT)]}, "samples.pt")
    result = cli("diagnose m.py:make -t qnn:SM8650 --inputs inputs.pt --calibration samples.pt")
    assert result.exit_code == 1
    assert "method up" in result.stdout


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    absent: None = None


class Quantized(torch.nn.Module):
    def forward(self, x):
        ops, encoding = torch.ops.quantized_decomposed, (0.5, 0, -128, 127, torch.int8)
        return Scores(ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *encoding), *encoding))


def test_a_fresh_process_loads_qdq_operators_and_keeps_dataclass_outputs(fresh):
    import fxmend.passes.graph.qdq  # noqa: F401

    torch.export.register_dataclass(Scores, serialized_type_name="elsewhere.Scores")
    torch.export.save(torch.export.export(Quantized(), (X,)), "m.pt2")
    result = fresh("repair m.pt2 -t xnnpack:int8 -o fixed.pt2")
    assert result.returncode == 0, result.stderr
    scores = torch.export.load("fixed.pt2").module()(X)
    assert isinstance(scores, Scores)
    assert_same(scores.logits, X)
