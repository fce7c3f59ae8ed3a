"""Campaigns and `check_backend`, on real QNN."""

import itertools
import json
import re
import runpy

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from fxmend import Effect, Target
from fxmend.cli import app
from fxmend.testing import check_backend, seeded_models
from fxmend.testing.agreement import Leeway
from fxmend.testing.drawing import Space
from fxmend.testing.tally import tally
from fxmend.testing.usage import Usage
from fxmend.testing.verdict import FuzzVerdict, Miss

QNN = "qnn:SM8650:fp16"


def fuzz(folder, *arguments):
    done = CliRunner().invoke(app, ["fuzz", "-t", QNN, "-o", str(folder), *arguments])
    lines = (folder / "results.jsonl").read_text().splitlines() if done.exit_code < 2 else []
    return done, [FuzzVerdict.model_validate_json(line) for line in lines]


def test_lower_is_right_on_a_short_campaign_and_a_later_one_appends(tmp_path):
    done, verdicts = fuzz(tmp_path, "--seed=7", "--count=4", "--kinds=static", "--format=json")
    assert done.exit_code == 0, done.output
    assert [verdict.lower for verdict in verdicts] == ["right"] * 4
    assert [v.source for v in verdicts] == [repr(module) for module, _ in seeded_models(7, 4)]
    totals = json.loads(done.stdout)
    assert totals["stock_failures"] + totals["stock_right"] == totals["lowered"] == 4

    done, verdicts = fuzz(
        tmp_path, "--start", "4", "--count", "1", "--no-lower", "--operators=relu"
    )
    assert [verdict.index for verdict in verdicts] == list(range(5))
    assert (verdicts[-1].lower, verdicts[-1].stock) == ("not-run", "right")
    assert "stock is right                1 of 1" in done.stdout


def test_a_campaign_draws_dynamic_sizes_state_and_streams(tmp_path):
    options = "--count=4", "--max-operators=1", "--operators=linear,tanh", "-t", "xnnpack:int8"
    done, verdicts = fuzz(tmp_path, *options)
    assert done.exit_code == 0 and "1 static, 1 dynamic, 1 state, 1 stream" in done.stdout
    assert [verdict.lower for verdict in verdicts] == ["right"] * 4
    (tmp_path / "dynamic.py").write_text(verdicts[1].source)
    arguments = [
        "lower",
        f"{tmp_path}/dynamic.py:build",
        "-t",
        "xnnpack",
        "-o",
        f"{tmp_path}/m.pte",
    ]
    assert re.search(r"over `x1` of \[.*\] to", CliRunner().invoke(app, arguments).stdout)


@pytest.mark.parametrize("kind", ["dynamic", "state", "stream"])
def test_a_program_that_is_wrong_only_on_its_last_call_is_caught(kind):
    recipe = Space.of(["tanh"], 1, 1, kinds=[kind]).nth(0, 0)
    usage, leeway = Usage(recipe, 0), Leeway.of(Target.parse(QNN))
    model, calls = recipe.build()[0], itertools.count(1)
    last = recipe.calls or 8 * len(usage.sizes)
    assert usage.fault(recipe.build()[0], leeway) is None
    fault = usage.fault(lambda *x: model(*x) * (1 if next(calls) < last else -1), leeway)
    assert str(recipe.calls or recipe.dimension.greatest) in fault.partition(",")[0]


def test_an_unknown_operator_is_a_bad_call(tmp_path):
    done, _ = fuzz(tmp_path, "--operators", "softmx")
    assert done.exit_code == 2
    assert "Did you mean softmax" in done.stderr


def test_misses_are_grouped_under_the_smallest_model_which_is_written_out(tmp_path):
    def wrong_on_stock(index, *operators):
        count = len(operators)
        module, _ = next(
            seeded_models(index, 1, operators, min_operators=count, max_operators=count)
        )
        return FuzzVerdict(
            seed=0,
            index=index,
            target=QNN,
            operators=operators,
            stock=Effect.WRONG_RESULT,
            misses=(Miss(check="unforeseen", cause="execute: mismatch", suspects=operators),),
            forward=module.recipe.forward,
            source=repr(module),
        )

    verdicts = [
        wrong_on_stock(0, "flip", "relu"),
        wrong_on_stock(1, "flip"),
        wrong_on_stock(2, "roll"),
    ]
    totals = tally(Target.parse(QNN), 0, verdicts, tmp_path)
    assert (totals.stock_failures, totals.foreseen, totals.ok) == (3, 0, True)
    assert [(g.indices, g.smallest.index) for g in totals.groups] == [([0, 1], 1), ([2], 2)]
    totals.groups[0].write_reproducer()
    module, inputs = runpy.run_path(totals.groups[0].file)["build"]()
    assert module(*inputs).shape == inputs[0].shape
    done = CliRunner().invoke(app, ["diagnose", totals.groups[0].reproducer, "-t", "portable"])
    assert done.exit_code == 0, done.output

    verdicts[0].lower = "wrong"
    assert not tally(Target.parse(QNN), 0, verdicts, tmp_path).ok


def test_check_backend_tells_stock_from_fxmend():
    torch.manual_seed(0)
    inputs = (torch.randn(1, 2, 6, 7),)
    check_backend(nn.Conv2d(2, 3, 3).eval(), inputs, QNN, stock=True)
    dilated = nn.Unfold(2, dilation=2)
    with pytest.raises(AssertionError, match="Unmodified ExecuTorch on qnn:SM8650:fp16"):
        check_backend(dilated, inputs, QNN, stock=True)
    check_backend(dilated, inputs, QNN)
