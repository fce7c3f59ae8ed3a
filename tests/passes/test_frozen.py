"""What export froze is refused where it changes answers, and nowhere else."""

import copy
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmend
from cases._model import Model
from support import codes, db, module

X = torch.randn(2, 4)


def counts(m, x):
    m.steps += 1
    return x * m.steps


def warms_up(m, x):
    m.steps += 1
    return x * 2 if m.steps > 500 else x + 1


def has_key_frames(m, x):
    m.clock.frame += 1
    return x * 2 if m.clock.frame % 30 == 0 else x + 1


def appends(m, x):
    m.history.append(x)
    return torch.stack(list(m.history)).mean(0)


def looks_far_back(m, x):
    m.history.append(x)
    return x - m.history[-50] if len(m.history) >= 50 else x + 1


def subtracts_the_last(m, x):
    last, m.last = getattr(m, "last", x), x
    return x - last


def smooths(m, x):
    m.seen = x
    m.state["mean"] = m.state["mean"] * 0.9 + x * 0.1
    return m.state["mean"]


def sums_in_place(m, x):
    m.total += x
    return m.total * 2


def counts_in_numpy(m, x):
    m.place[0] += 1
    return x * int(m.place[0])


@pytest.mark.parametrize(
    ("forward", "parts", "name"),
    [
        (counts, {"steps": 0}, "steps"),
        (warms_up, {"steps": 0}, "steps"),
        (has_key_frames, {"clock": SimpleNamespace(frame=0)}, "clock.frame"),
        (appends, {"history": []}, "history"),
        (appends, {"history": deque(maxlen=3)}, "history"),
        (looks_far_back, {"history": []}, "history"),
        (subtracts_the_last, {"unused": 0}, "last"),
        (smooths, {"state": {"mean": torch.zeros(2, 4)}}, "state['mean']"),
        (sums_in_place, {"total": torch.zeros(2, 4)}, "total"),
        (counts, {"steps": torch.tensor(0)}, "steps"),
        (counts_in_numpy, {"place": np.zeros(1)}, "place"),
    ],
)
def test_a_changing_attribute_is_named_and_left_as_it_was(forward, parts, name):
    model = nn.Sequential(nn.Linear(4, 4), inner := module(forward, **parts)).eval()
    before, keys = repr(parts), set(vars(inner))
    (finding,) = fxmend.diagnose(model, X, "portable", select=["PRG016"]).findings
    assert finding.code == "PRG016" and f"changes `1.{name}`, which" in finding.message
    assert finding.source.module == "1"
    assert repr(parts) == before and set(vars(inner)) == keys
    assert all(getattr(inner, key) is value for key, value in parts.items())


def test_lower_refuses_a_counter_with_the_way_out():
    with pytest.raises(fxmend.FxmendError, match=r"`steps`.*buffer"):
        fxmend.lower(module(counts, steps=0), X, "portable")


def memoizes(m, x):
    if x.shape not in m.tables:
        m.tables[x.shape] = torch.arange(4.0).cos() * torch.ones_like(x)
    m.calls += 1
    m.kept.append(y := x * m.tables[x.shape])
    m.total.add_(y)
    m.activation = y
    return y + m.total


def test_a_buffer_that_was_written_with_gradients_lowers():
    def step(m, x):
        return m.total.add_(m.fc(x)).tanh()

    model, x = module(step, fc=nn.Linear(4, 4), total=nn.Buffer(torch.zeros(4))), torch.randn(4)
    model(x)
    lowered = fxmend.lower(model, x, "xnnpack")
    assert lowered.report.ok and "in eager mode" in str(lowered.report)
    assert db(lowered.run(x), model(x).detach()) > 100


def test_a_buffer_that_an_object_holds_too_is_left_as_it_was():
    def step(m, x):
        return m.cache.total.add_(m.fc(x)).tanh()

    model = module(step, fc=nn.Linear(4, 4), total=nn.Buffer(torch.zeros(4)))
    model.cache = SimpleNamespace(total=model.total)
    lowered, x = fxmend.lower(model, torch.randn(4), "xnnpack"), torch.randn(4)
    assert model.total.is_leaf and not model.total.any()
    with lowered.session() as session, torch.no_grad():
        assert lowered.report.ok and all(db(model(x), session.run(x)) > 100 for _ in range(3))


def test_what_changes_no_answer_lowers_beside_real_state():
    model = module(memoizes, tables={}, calls=0, kept=[], total=nn.Buffer(torch.zeros(2, 4)))
    twin, lowered = copy.deepcopy(model), fxmend.lower(model, X, "portable")
    assert (model.tables, model.calls, model.kept, model.total.any()) == ({}, 0, [], False)
    with lowered.session() as session:
        assert lowered.report.ok and all(db(twin(x), session(x)) > 100 for x in (X, X * 2))


def softmax_in_eval(m, x):
    return x + 1 if m.training else (x + 1).softmax(-1)


def branch_in_cond(m, x):
    gain = lambda x: x * (2 if m.training else 3)  # noqa: E731
    return torch.cond(x.sum() > 0, gain, torch.neg, (x,))


@pytest.mark.parametrize(
    "forward",
    [
        softmax_in_eval,
        branch_in_cond,
        lambda m, x: x if m.training else x.clamp(-100, 100),
        lambda m, x: x * torch.tensor([1.0 if m.training else 2.0]),
    ],
)
def test_a_training_branch_is_found(forward):
    model = nn.Sequential(nn.Identity()).eval().append(Model(forward))
    assert codes(fxmend.diagnose(model, X, "portable")) == {"PRG015"}
    assert [each.training for each in model.modules()] == [False, False, True]
    assert fxmend.diagnose(model.eval(), X, "portable").ok


def test_lower_refuses_a_training_branch_at_its_line():
    with pytest.raises(fxmend.FxmendError, match=r"training mode.*eval\(\)") as refusal:
        fxmend.lower(Model(softmax_in_eval), X, "portable")
    assert "if m.training" in refusal.value.report.findings[0].source.text


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0)),
        nn.GRU(4, 3),
        nn.BatchNorm1d(4, track_running_stats=False),
        nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
        Model(lambda m, x: (x.sum() if m.training else None, F.relu(x))[1]),
    ],
    ids=lambda model: type(model).__name__,
)
def test_training_mode_with_the_same_graph_is_no_fault(model):
    report = fxmend.diagnose(model, X, "portable")
    assert not codes(report) & {"PRG002", "PRG015", "PRG016"} and not report.unchecked


def test_dropout_keeps_its_own_finding():
    assert codes(fxmend.diagnose(nn.Dropout(), X, "portable")) == {"PRG002"}


@pytest.mark.parametrize("training", [False, True])
def test_a_plain_model_is_called_once(training):
    calls = []
    model = Model(lambda m, x: calls.append(1) or x + 1).train(training)
    assert fxmend.diagnose(model, X, "portable").ok and len(calls) == 1
