"""The budget and Ctrl-C end the searches, and the best program so far is verified."""

import io
import sys

import pytest
import torch
import torch.nn.functional as F
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from torch import nn

import fxmend
from fxmend.diagnostics.progress import Step, progress_bar
from fxmend.lowering.recovery import clock
from support import FP16, W8, db, module, run


@pytest.fixture
def refused():
    """QNN leaves six axes to the CPU, and a search finds a form that it takes."""
    return module(lambda x: (x.view(2, 1, 2, 2, 2, 3) * 2).view(2, -1).relu()), (
        torch.randn(2, 24),
    )


def interrupting(word, times=1):
    def progress(step):
        nonlocal times
        if word in step and times:
            times -= 1
            raise KeyboardInterrupt

    return progress


def test_without_time_the_first_program_is_handed_out_and_the_rest_is_named(refused):
    report = fxmend.lower(*refused, FP16, select=[], budget=0).report
    assert report.ok and report.verified and report.placement.cpu_operators
    assert report.undone == (
        "the search for forms that are delegated, since the call used up its budget of 0 s",
    )
    assert "left undone: the search" in str(report).splitlines()[3]
    assert fxmend.lower(*refused, FP16, select=[]).report.undone == ()


def test_ctrl_c_in_a_search_hands_out_the_best_program_so_far(refused):
    lowered = fxmend.lower(*refused, FP16, select=[], progress=interrupting("probe"))
    assert lowered.report.verified and "was interrupted" in lowered.report.undone[0]
    assert db(run(*refused), lowered.run(*refused[1])) > 40


def test_ctrl_c_while_tensors_get_more_bits_still_verifies_a_program():
    def detect(m, x):
        return torch.cat([m.box(x).sigmoid() * 640, m.cls(x).sigmoid()], -1)

    model, x = module(detect, box=nn.Linear(16, 4), cls=nn.Linear(16, 3)), torch.randn(1, 32, 16)
    report = fxmend.lower(model, x, W8, progress=interrupting("more bits")).report
    assert report.verified and not report.ok and "mixed precision" in report.undone[0]


def test_a_search_for_a_fault_that_is_interrupted_says_so():
    model, x = module(lambda x: F.unfold(x, 3, dilation=2)), torch.randn(1, 2, 8, 8)
    with pytest.raises(fxmend.FxmendError) as refusal:
        fxmend.lower(model, x, FP16, select=[], progress=interrupting("probe"))
    assert "the call was interrupted" in str(refusal.value.report)


def test_a_second_ctrl_c_gives_up(refused):
    def progress(step):
        if "probe" in step or "interrupted" in step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fxmend.lower(*refused, FP16, select=[], progress=progress)


def test_all_work_counts_and_a_search_leaves_time_for_what_must_follow(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(clock.time, "monotonic", lambda: now[0])
    timer = clock.Clock(60, None)
    now[0] += 20
    with timer.running("a search"):
        now[0] += 19
        assert not timer.must_stop()
        now[0] += 2
        assert timer.must_stop()
    assert timer.undone == ("a search, since the call used up its budget of 60 s",)


def test_steps_carry_the_progress_and_the_best_score():
    def detect(m, x):
        return torch.cat([m.box(x).sigmoid() * 640, m.cls(x).sigmoid()], -1)

    model, steps = module(detect, box=nn.Linear(16, 4), cls=nn.Linear(16, 3)), []
    fxmend.lower(model, torch.randn(1, 32, 16), W8, progress=steps.append)
    shares, scores = [s.share for s in steps], [s.best_db for s in steps if s.best_db is not None]
    assert shares == sorted(shares) and shares[0] < shares[-1] <= 1
    assert scores == sorted(scores) and scores[-1] > 15


def test_a_terminal_shows_the_bar(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    with progress_bar() as show:
        show(Step("[red]quantizing", 0.5, 21.34))
    assert "best 21.3 dB; [red]quantizing" in screen.getvalue()


def test_a_notebook_shows_the_bar(monkeypatch):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    InteractiveShell.instance()
    try:
        with capture_output() as shown, progress_bar() as show:
            show(Step("quantizing", 0.5, 21.34))
    finally:
        InteractiveShell.clear_instance()
    assert any("best 21.3 dB; quantizing" in out.data.get("text/html", "") for out in shown.outputs)


@pytest.mark.parametrize(
    ("target", "tolerance", "widest"), [("qnn:QCM6490:8a8w", 55, "16a8w"), (W8, 90, "fp16")]
)
def test_no_search_begins_where_the_widest_precision_misses_the_floor(target, tolerance, widest):
    layers = [nn.Linear(16, 16, bias=False) for _ in range(12)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    model, steps = nn.Sequential(*layers).eval(), []
    with pytest.raises(fxmend.FxmendError) as refusal:
        fxmend.lower(model, torch.randn(8, 16), target, tolerance=tolerance, progress=steps.append)
    said = " ".join(finding.help for finding in refusal.value.report.findings)
    assert f"even {widest}, the widest" in said and "grows most at" in said and "(model." in said
    assert not any("more bits" in step or "probe" in step for step in steps)


def test_a_model_that_amplifies_any_rounding_is_not_bisected_for_a_fault_of_the_quantizer():
    layers = [nn.Linear(16, 16, bias=False) for _ in range(20)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, gain=3)
    model, steps = nn.Sequential(*(m for each in layers for m in (each, nn.Tanh()))).eval(), []
    options = {"progress": steps.append, "mixed_precision": False, "verify": False}
    fxmend.lower(model, torch.randn(8, 16), "xnnpack:int8", **options)
    assert not any("probe" in step for step in steps)


def test_a_model_that_overflows_fp16_is_not_given_up_where_16_bits_hold_it():
    def normed(m, x):
        loud = m.first(x) * 3000
        return m.second(loud / loud.square().mean(-1, keepdim=True).sqrt())

    gains = torch.tensor([300.0] + [1.0] * 31)
    model = module(normed, first=nn.Linear(32, 32), second=nn.Linear(32, 8))
    model.first.weight.data[:, 0] = 0
    samples, steps = [(torch.randn(16, 32) * gains,) for _ in range(8)], []
    lowered = fxmend.lower(model, samples[0], W8, calibration=samples, progress=steps.append)
    assert lowered.report.ok and lowered.report.lifted
    assert not any("no search" in step for step in steps)
