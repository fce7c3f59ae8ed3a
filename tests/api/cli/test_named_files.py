"""Files are matched by name, they add up, and no output replaces one."""

import json

import numpy as np
import pytest
import torch

import fxmend
from fxmend.cli.model_files import ModelFiles

MODELS = """\
import torch
from torch import nn


class Text(nn.Module):
    def forward(self, input_ids, attention_mask, token_type_ids):
        return {"logits": input_ids * attention_mask + token_type_ids * 100}


class Pair(nn.Module):
    def forward(self, views):
        return views["left"] - views["right"].sum()


def pair():
    return Pair().eval(), ({"left": torch.rand(1, 4), "right": torch.rand(3)},)


def both():
    return {"a": nn.ReLU(), "b": nn.Tanh()}, {"a": torch.rand(2), "b": torch.rand(2)}
"""
IDS, MASK, TYPES = torch.tensor([[[5, 6, 7]], [[1, 1, 0]], [[0, 1, 1]]])


@pytest.fixture(autouse=True)
def models(project):
    (project / "models.py").write_text(MODELS)


def test_run_takes_a_tokenizers_dictionary_in_any_order(cli, refused):
    exec(MODELS, made := {})
    example = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": TYPES}
    fxmend.lower(made["Text"]().eval(), example, "portable").save("text.pte")
    tokens = {"input_ids": IDS, "token_type_ids": TYPES, "attention_mask": MASK}
    torch.save(tokens, "one.pt")
    torch.save([tokens], "listed.pt")
    np.savez("stacked.npz", **{name: value[None].numpy() for name, value in tokens.items()})
    result = cli("run text.pte --inputs one.pt --sequence listed.pt --sequence stacked.npz -o y.pt")
    assert "named logits" in result.stdout
    assert [y.tolist() for y in torch.load("y.pt")] == [[[5, 106, 100]]] * 3

    torch.save({"input_ids": IDS, "mask": MASK, "token_type_ids": TYPES}, "wrong.pt")
    message = refused("run text.pte --inputs wrong.pt")
    assert "'attention_mask' is missing and 'mask' is unknown" in " ".join(message.split())
    assert "Give each input once" in refused("run text.pte --inputs one.pt --inputs one.pt")
    (method,) = json.loads(cli("inspect text.pte --format json").stdout)["methods"]
    assert [value["name"] for value in method["inputs"]] == list(example)


def test_named_tensors_find_their_keys_in_every_command(cli):
    left, right = torch.rand(5, 4), torch.rand(5, 3)
    np.savez("one.npz", right=right[0].numpy(), left=left[:1].numpy())
    np.savez("many.npz", right=right.numpy(), left=left[:, None].numpy())
    lowered = cli(
        "lower models.py:pair -t portable -o p.pte --inputs one.npz --validation many.npz"
    )
    assert lowered.exit_code == 0, lowered.output
    checked = cli("verify models.py:pair p.pte --samples many.npz --format json")
    report = fxmend.Report.from_json(checked.stdout)
    assert report.ok and report.verification.samples == 1 + 5
    assert cli("run p.pte --inputs one.npz -o y.pt").exit_code == 0
    torch.testing.assert_close(torch.load("y.pt"), [left[:1] - right[0].sum()])


def test_the_sample_files_of_several_methods_add_up(project, refused):
    one, two, three = ((torch.full((2,), float(n)),) for n in range(3))
    torch.save({"a": [one], "b": [two]}, first := project / "first.pt")
    torch.save({"a": [three]}, second := project / "second.pt")
    loaded = ModelFiles.check("models.py:both", None, [first, second], [second, first]).load()
    torch.testing.assert_close(loaded["calibration"], {"a": [one, three], "b": [two]})
    torch.testing.assert_close(loaded["validation"], {"a": [three, one], "b": [two]})
    torch.save([one], "bare.pt")
    assert "by name" in refused("diagnose models.py:both -t xnnpack --calibration bare.pt")


@pytest.mark.parametrize(
    "line",
    [
        "lower nets.py:shifted -t portable --recipe kept.json -o kept.json",
        "lower nets.py:shifted -t portable --recipe kept.json -o m.pte --report kept.json",
        "lower nets.py:shifted -t portable --device runner:kept.json -o kept.json",
        "lower nets.py:shifted -t portable --device adb --runner kept.json -o kept.json",
        "diagnose nets.py:shifted -t portable --baseline kept.json -o kept.json",
        "repair nets:shifted -t portable -o nets.py",
    ],
)
def test_no_output_replaces_a_file_that_is_read(refused, project, line):
    (project / "kept.json").write_text("{}")
    before = {file: file.read_bytes() for file in project.iterdir()}
    assert "this call also uses it" in refused(line)
    assert all(file.read_bytes() == data for file, data in before.items())


def test_a_recipe_and_a_baseline_may_be_written_anew(cli):
    lower = "lower nets.py:shifted -t portable -o m.pte --save-recipe r.json"
    diagnose = "diagnose nets.py:shifted -t portable --write-baseline b.json"
    lines = (lower, f"{lower} --recipe r.json", diagnose, f"{diagnose} --baseline b.json")
    assert [cli(line).exit_code for line in lines] == [0] * 4
