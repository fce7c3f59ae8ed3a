"""Weights in a .ptd file, which adapters share with their base."""

import copy

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import fxmend
from fxmend import InputError
from fxmend.cli import app
from fxmend.runtime import read_pte
from support import FP16, module

IDS = torch.tensor([[3, 1, 7]])


def adapted():
    def forward(m, ids):
        x = m.table(ids)
        return m.base(x) + m.up(m.down(x))

    layers = {"base": nn.Linear(64, 64), "down": nn.Linear(64, 2), "up": nn.Linear(2, 64)}
    return module(forward, table=nn.Embedding(100, 64), **layers)


def cli(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def test_an_adapter_takes_the_base_from_its_file(tmp_path):
    first = adapted()
    second = copy.deepcopy(first)
    nn.init.normal_(second.up.weight)
    base, adapter, weights = (tmp_path / name for name in ("base.pte", "b.pte", "base.ptd"))
    fxmend.lower(first, IDS, "xnnpack", external_weights=True).save(base)
    lowered = fxmend.lower(second, IDS, "xnnpack", base_weights=weights)
    lowered.save(adapter)
    assert max(base.stat().st_size, adapter.stat().st_size) < 8_000 < weights.stat().st_size / 5
    assert not adapter.with_suffix(".ptd").exists()
    assert 0 < lowered.report.app.external_tensors < len(read_pte(base).external_keys)

    assert fxmend.verify(first, base, [(IDS,)]).ok
    assert fxmend.verify(second, adapter, [(IDS,)], weights=weights).ok
    with pytest.raises(InputError, match="none was given"):
        fxmend.verify(second, adapter, [(IDS,)])

    torch.save(IDS, ids := tmp_path / "ids.pt")
    cli("run", adapter, "--weights", weights, "--inputs", ids, "-o", tmp_path / "y.pt")
    torch.testing.assert_close(torch.load(tmp_path / "y.pt"), [second(IDS)])
    assert "a .ptd file with" in cli("inspect", adapter, "--weights", weights).stdout
    assert "25.6 kB" in cli("inspect", weights).stdout

    weights.write_bytes(weights.read_bytes()[:-4096])
    assert "truncated" in cli("run", base, "--inputs", ids).stderr


def test_qnn_keeps_its_weights():
    with pytest.raises(InputError, match="compiles the weights into its context"):
        fxmend.lower(adapted(), IDS, FP16, external_weights=True)
