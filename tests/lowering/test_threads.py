"""Threads may share a program and a session."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxmend
from fxmend.lowering.worker.host import HostSession
from support import module


@pytest.fixture(scope="module")
def lowered():
    model = module(lambda m, x: (x * 2, m.calls.add_(1) * 1), calls=nn.Buffer(torch.zeros(1)))
    return fxmend.lower(model, torch.ones(4096), "portable")


def answers_to_many(call, count):
    """Each thread's doubled number, and the count of calls that it saw."""
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, (torch.full((4096,), float(n)) for n in range(count))))
    assert [doubled.unique().tolist() for doubled, _ in results] == [[2 * n] for n in range(count)]
    return sorted(int(calls) for _, calls in results)


def test_each_thread_gets_its_own_answer_from_one_session(lowered):
    with lowered.session() as session:
        assert answers_to_many(session, 200) == list(range(1, 201))
        answers_to_many(lambda x: session.reset() or session(x), 40)


def test_each_run_starts_anew(lowered):
    assert answers_to_many(lowered.run, 12) == [1] * 12


def test_closing_ends_the_calls_of_other_threads_cleanly(lowered):
    session, x = lowered.session(), torch.ones(4096)

    def until_closed(place):
        with pytest.raises(fxmend.InputError, match="closed"):
            while True:
                assert torch.equal(session(x)[0], x * 2)
                if place == 2:
                    session.close()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(until_closed, range(3)))
    assert torch.equal(lowered.run(x)[0], x * 2)


def test_diagnose_neither_rewinds_nor_advances_the_random_numbers():
    drawn = []

    def forward(x):
        other = threading.Thread(target=lambda: drawn.append(torch.rand(4)))
        other.start()
        other.join()
        return x + torch.rand_like(x)

    torch.manual_seed(1)
    fxmend.diagnose(module(forward), torch.ones(4), "xnnpack")
    drawn.append(torch.rand(4))
    torch.manual_seed(1)
    assert len(drawn) > 1 and all(torch.equal(each, torch.rand(4)) for each in drawn)


def test_slow_emulated_calls_are_shared_among_workers_and_keep_their_order(monkeypatch):
    model, samples = nn.Linear(16, 4).eval(), [(torch.randn(2, 16),) for _ in range(5)]
    load, workers = HostSession.__init__, set()

    def noting_the_worker(session, *arguments):
        load(session, *arguments)
        workers.add(session.worker.pid)

    monkeypatch.setattr(HostSession, "__init__", noting_the_worker)
    monkeypatch.setattr("fxmend.lowering.compiler.attempt._WORK_FOR_A_WORKER", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    report = fxmend.lower(model, samples[0], "qnn:SM8650:fp16", validation=samples).report
    assert report.ok and report.verification.db > 50 and not report.findings
    assert len(workers) == 2
